"""Read the two files of a LoRA adapter that PEFT saved: its config and its low-rank factors."""

import functools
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

from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json
from tomlm.core.formats.safetensors import SafetensorsStore

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 16 * 2**30
MAX_RANK = 1024

Pair = tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]
"""A down factor and an up factor."""


_Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_DTYPES = ("float64", "float32", "float16", "bfloat16")

# These only steered training, or chose the modules, which the stored tensors already name.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    "target_parameters",
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
MERGE_ADVICE = "Merge the adapter into its base with PEFT's merge_and_unload(), and run the merged checkpoint."


class PeftConfig(BaseModel):
    """The settings of adapter_config.json that tomlm applies. Any other must change nothing, or be switched off."""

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

    @property
    def highest_rank(self) -> int:
        """The rank that a slot needs to hold this adapter."""
        return max([self.r, *(self.rank_pattern or {}).values()])

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(folder: Path) -> PeftConfig:
    if not (folder / CONFIG_FILE).is_file():
        raise TomlmError(f"{folder} has no {CONFIG_FILE}. Give the folder that PEFT's save_pretrained() wrote.")
    path = member(folder, CONFIG_FILE)
    try:
        config = PeftConfig.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise _unsupported(path, str(first["loc"][0]), first["input"]) from None
    for option, value in (config.model_extra or {}).items():
        if value and option not in _INERT:
            raise _unsupported(path, option, value)
    return config


def _unsupported(path: Path, option: str, value: object) -> TomlmError:
    return TomlmError(f"{path}: {option} = {json.dumps(value)} is not supported. {MERGE_ADVICE}")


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


def read_pairs(folder: Path) -> dict[str, Pair]:
    """The down and up factor of each adapted module."""
    path = member(folder, TENSOR_FILE)
    sides: defaultdict[str, dict[str, np.ndarray]] = defaultdict(dict)
    store = _open_tensors(path)
    for name, header in sorted(store.headers.items()):
        if not (factor := _FACTOR.fullmatch(name)):
            raise TomlmError(f"{path} holds '{name}', which is not a low-rank factor of a linear map. {MERGE_ADVICE}")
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
        raise TomlmError(f"{path} is larger than the limit of {MAX_ADAPTER_BYTES:,} bytes. {MERGE_ADVICE}")
    return SafetensorsStore([path])
