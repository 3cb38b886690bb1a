"""Read a PEFT folder as an `Adapter`. The manifest's adapter sites say where each stored module's update goes."""

import functools
import hashlib
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError
from pydantic_core import SchemaError, SchemaValidator, core_schema

from tomlm.core.contract.manifest import AdapterSite, Manifest, Rows
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import member, read_json
from tomlm.core.formats.safetensors import SafetensorsStore
from tomlm.runtime.request import Adapter

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 16 * 2**30
MAX_RANK = 1024

Pair = tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]
"""A down factor and an up factor."""
Places = dict[str, dict[str, tuple[AdapterSite, Rows]]]
"""For each module's name, the sites that it holds, with their rows in it."""

_Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_ONE_EXPERT = re.compile(r"(.+)\.(\d{1,9})\.(\w+)")
_ONE_PIECE = re.compile(r"(.+)\.\d{1,3}")
_OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|projector|connector")
"""Words in the names of the modules that a multimodal model has besides its decoder."""
_DTYPES = ("float64", "float32", "float16", "bfloat16")

# These only steered training, or chose the modules, which the stored tensors already name.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    "target_parameters",
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_MERGE = "Merge the adapter into its base with PEFT's merge_and_unload(), and run the merged checkpoint."


class _Config(BaseModel):
    """The options that are applied. Any other must be inert or switched off."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM"] | None = None
    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    bias: Literal["none"] = "none"
    # The other initialisations, such as PiSSA and LoftQ, also rewrite the base's weights.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal", "mica", "nora"] = True
    base_model_identity: str | None = None

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def adapter_rank(folder: Path) -> int:
    """The rank that a slot needs to hold this adapter."""
    config = _read_config(folder)
    return max([config.r, *(config.rank_pattern or {}).values()])


def read_adapter(folder: Path, manifest: Manifest) -> Adapter:
    """Read a PEFT folder, and check that it fits this model."""
    config = _read_config(folder)
    if config.base_model_identity not in (None, manifest.identity.weights):
        raise TomlmError(
            f"{folder} was made for the base with identity {config.base_model_identity}, and this model's is "
            f"{manifest.identity.weights}. Load that base, or remove base_model_identity from {CONFIG_FILE}."
        )
    places: Places = defaultdict(dict)
    for name, site in manifest.adapter_sites.items():
        for module, rows in (dict.fromkeys(site.modules, site.rows) | site.other_modules).items():
            places[module][name] = (site, rows)

    # Each site's factors, by expert. A dense map counts as expert 0.
    found: defaultdict[str, dict[int, Pair]] = defaultdict(dict)
    unapplied = []
    for saved_as, (down, up) in _read_pairs(folder).items():
        module, expert = _find_module(saved_as, down.shape, places)
        if module not in places and _OTHER_MODALITY.search(module):
            unapplied.append(module)
            continue
        if module not in places:
            repair = did_you_mean(module, places) or f" {_MERGE}"
            raise TomlmError(f"{folder} adapts '{saved_as}', where this model takes no adapter.{repair}")
        in_peft = module if expert is None else saved_as
        rank, scale = config.rank(in_peft), np.float32(config.scale(in_peft))
        if manifest.adapter_slots and rank > manifest.adapter_rank:
            raise TomlmError(
                f"{folder} has rank {rank}, and this model's slots hold rank {manifest.adapter_rank}. "
                f"Load the model with adapter_rank={adapter_rank(folder)}."
            )
        sites, is_piece = list(places[module].values()), module.endswith("{index}")
        if is_piece:
            up = _among_pieces(up, int(saved_as.rpartition(".")[2]), sites[0][0].outputs)
        pairs = _by_expert(f"{folder}: '{saved_as}'", (down, up), rank, expert, sites)
        for name, (_, rows) in places[module].items():
            scaled = {index: (each[0], each[1][rows.indices()] * scale) for index, each in pairs.items()}
            if is_piece and found[name]:  # The pieces' updates add up to one whose rank is the sum of theirs.
                downs, ups = zip(found[name][0], scaled[0], strict=True)
                scaled = {0: (np.vstack(downs), np.hstack(ups))}
            elif not found[name].keys().isdisjoint(pairs):
                raise TomlmError(f"{folder} adapts the same weights twice, once as '{saved_as}'. Keep one of the two.")
            found[name] |= scaled
    if not found:
        raise TomlmError(f"{folder} adapts only '{unapplied[0]}' and its like, which read no text. {_MERGE}")

    factors = {name: _joined(pairs, manifest.adapter_sites[name]) for name, pairs in found.items()}
    digest = hashlib.sha256()
    for name, (down, up) in sorted(factors.items()):
        digest.update(f"{name} {down.shape} {up.shape}".encode() + down.tobytes() + up.tobytes())
    return Adapter(digest.hexdigest(), factors, tuple(unapplied))


def _find_module(saved_as: str, down: tuple[int, ...], places: Places) -> tuple[str, int | None]:
    """The name that a site knows a saved module by, and its number if it is one expert of several."""
    if saved_as in places:
        return saved_as, None
    if (one := _ONE_EXPERT.fullmatch(saved_as)) and (module := f"{one[1]}.{{expert}}.{one[3]}") in places:
        return module, int(one[2])
    if (piece := _ONE_PIECE.fullmatch(saved_as)) and (module := f"{piece[1]}.{{index}}") in places:
        return module, None
    # The factors of a stack of experts are saved under the module that holds it, so only their shape tells which.
    holder = saved_as.replace(".base_layer", "")
    stacks = [
        module
        for module, sites in places.items()
        if module.rpartition(".")[0] == holder
        and all(site.experts and site.inputs // site.experts in down[-1:] for site, _ in sites.values())
    ]
    if len(stacks) > 1:  # PEFT wraps the map up first, and so innermost.
        stacks = stacks[:1] if saved_as != holder else stacks[-1:]
    return stacks[0] if stacks else saved_as, None


def _among_pieces(up: np.ndarray, index: int, outputs: int) -> np.ndarray:
    """The up factor of one of several modules that make up a map, with zeros for the rows of the others."""
    before = index * len(up)
    if up.ndim != 2 or before + len(up) > outputs:
        return up  # Its shape is then refused.
    return np.pad(up, ((before, outputs - before - len(up)), (0, 0)))


def _by_expert(
    what: str, pair: Pair, rank: int, expert: int | None, sites: list[tuple[AdapterSite, Rows]]
) -> dict[int, Pair]:
    """Check a module's factors against its sites, and cut those of a stack into a pair for each expert."""
    (down, up), experts = pair, max(sites[0][0].experts, 1)
    inputs, outputs = sites[0][0].inputs // experts, max(max(rows.indices()) for _, rows in sites) + 1
    count = experts if expert is None else 1
    needed = (count * rank, inputs), (outputs, count * rank)
    if (down.shape, up.shape) != needed or (expert or 0) >= experts:
        raise TomlmError(
            f"{what} has factors of shapes {down.shape} and {up.shape}, where rank {rank} on this model needs "
            f"{needed[0]} and {needed[1]}. Load the base that the adapter was trained on."
        )
    downs, ups = down.reshape(count, rank, inputs), up.reshape(outputs, rank, count)
    return {(expert or 0) + index: (downs[index], ups[..., index]) for index in range(count)}


def _joined(pairs: dict[int, Pair], site: AdapterSite) -> Pair:
    """A site's factors, with its experts' end to end. An expert that the adapter leaves alone gets zeros."""
    experts, rank = max(site.experts, 1), max(len(down) for down, _ in pairs.values())
    downs = np.zeros((rank, experts, site.inputs // experts), np.float32)
    ups = np.zeros((experts, site.outputs // experts, rank), np.float32)
    for index, (down, up) in pairs.items():
        downs[: len(down), index], ups[index, :, : len(down)] = down, up
    return downs.reshape(rank, -1), ups.reshape(-1, rank)


def _read_config(folder: Path) -> _Config:
    if not (folder / CONFIG_FILE).is_file():
        raise TomlmError(f"{folder} has no {CONFIG_FILE}. Give the folder that PEFT's save_pretrained() wrote.")
    path = member(folder, CONFIG_FILE)
    try:
        config = _Config.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise _unsupported(path, str(first["loc"][0]), first["input"]) from None
    for option, value in (config.model_extra or {}).items():
        if value and option not in _INERT:
            raise _unsupported(path, option, value)
    return config


def _unsupported(path: Path, option: str, value: object) -> TomlmError:
    return TomlmError(f"{path}: {option} = {json.dumps(value)} is not supported. {_MERGE}")


def _for_module(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """Look a module up. As in PEFT, a key is a regular expression for its name's end, and the first match wins."""
    for pattern, value in (patterns or {}).items():
        if _compile(pattern).isinstance_python(module):
            return float(value)
    return default


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str) -> SchemaValidator:
    """Compile a pattern with Pydantic's engine, which takes linear time where `re` could stall."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=rf"^(.*\.)?({pattern})$"))
    except SchemaError:
        raise TomlmError(f"{CONFIG_FILE}: the pattern {pattern!r} is not supported. Use the module's name.") from None


def _read_pairs(folder: Path) -> dict[str, Pair]:
    """The down and up factor of each adapted module."""
    path = member(folder, TENSOR_FILE)
    sides: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    store = _open_tensors(path)
    for name, header in sorted(store.headers.items()):
        if not (factor := _FACTOR.fullmatch(name)):
            raise TomlmError(f"{path} holds '{name}', which is not a low-rank factor of a linear map. {_MERGE}")
        if header.dtype.name not in _DTYPES:
            raise TomlmError(f"{path}: '{name}' is stored as {header.dtype.name}. Save the adapter in float32.")
        values = store.read(name).astype(np.float32)
        if not np.isfinite(values).all():
            raise TomlmError(f"{path}: '{name}' holds NaN or infinity. Use a checkpoint from before training diverged.")
        sides[factor["module"]][factor["side"]] = values
    if not sides:
        raise TomlmError(f"{path} adapts no module. Check target_modules, then train and save the adapter again.")
    for module, pair in sides.items():
        if len(pair) != 2:
            raise TomlmError(f"{path} holds only one of lora_A and lora_B for '{module}'. Save the adapter again.")
    return {module: (pair["A"], pair["B"]) for module, pair in sides.items()}


def _open_tensors(path: Path) -> SafetensorsStore:
    if not path.is_file():
        raise TomlmError(
            f"{path} is missing. Pickled adapter_model.bin files are not read, since they can run code: "
            "load the adapter in PEFT and save it again."
        )
    if path.stat().st_size > MAX_ADAPTER_BYTES:
        raise TomlmError(f"{path} is larger than the limit of {MAX_ADAPTER_BYTES:,} bytes. {_MERGE}")
    return SafetensorsStore([path])
