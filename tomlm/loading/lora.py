"""Fit a PEFT adapter to a model. The manifest's adapter sites say where each saved module's update goes."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from tomlm.core.contract.manifest import AdapterSite, Manifest, Rows
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.loading.peft import CONFIG_FILE, MERGE_ADVICE, Pair, read_config, read_pairs
from tomlm.runtime.request import Adapter

Places = dict[str, dict[str, tuple[AdapterSite, Rows]]]
"""For each module's name, the sites that it holds, with their rows in it."""

_ONE_EXPERT = re.compile(r"(.+)\.(\d{1,9})\.(\w+)")
_ONE_PIECE = re.compile(r"(.+)\.\d{1,3}")
_OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|projector|connector")
"""Words in the names of the modules that a multimodal model has besides its decoder."""


def read_adapter(folder: Path, manifest: Manifest) -> Adapter:
    """Read a PEFT folder, and check that it fits this model."""
    config = read_config(folder)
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
    for saved_as, (down, up) in read_pairs(folder).items():
        module, expert = _find_module(saved_as, down.shape, places)
        if module not in places and _OTHER_MODALITY.search(module):
            unapplied.append(module)
            continue
        if module not in places:
            repair = did_you_mean(module, places) or f" {MERGE_ADVICE}"
            raise TomlmError(f"{folder} adapts '{saved_as}', where this model takes no adapter.{repair}")
        in_peft = module if expert is None else saved_as
        rank, scale = config.rank(in_peft), np.float32(config.scale(in_peft))
        if manifest.adapter_slots and rank > manifest.adapter_rank:
            raise TomlmError(
                f"{folder} has rank {rank}, and this model's slots hold rank {manifest.adapter_rank}. "
                f"Load the model with adapter_rank={config.highest_rank}."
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
        raise TomlmError(f"{folder} adapts only '{unapplied[0]}' and its like, which read no text. {MERGE_ADVICE}")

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
