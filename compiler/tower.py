"""The compiler for a model's image tower, end to end. It runs when the first image comes, and not before."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.layers.tower import TowerNetwork
from tomlm.compiler.lower.tower import lower_tower
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.spec.tower import BoundTower, bind_tower, read_tower, tower_named
from tomlm.compiler.weights.match import Matcher, Matching
from tomlm.compiler.weights.sources import at_random, from_store
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Identity
from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_CONFIG_BYTES, PROCESSOR_FILES, member, read_json
from tomlm.core.formats.published import Packing
from tomlm.core.formats.stores import Header

log = logging.getLogger(__name__)


def compile_tower(source: Source, decoder: Bound, devices: Devices, random_weights: bool = False) -> CompiledSpec:
    """Compile the tower that the decoder's spec names. Its weights are read only later."""
    if source.weight_map is not None:
        raise TomlmError("A GGUF file holds no image tower that tomlm reads. Use the original checkpoint for images.")
    processor = read_processor(source)
    if processor is None and not random_weights:
        raise TomlmError(
            f"The checkpoint has no {PROCESSOR_FILES[0]}, which says how its images are prepared. "
            "Put the published one beside its config.json or its tokenizer."
        )
    bound = bind_tower_of(source, decoder, processor or {})
    if bound.unread_keys:
        log.warning(
            "The tower's spec '%s' does not read these keys: %s. If one changes what the model sees, the output will "
            "be wrong; if none does, list them under `inert`.",
            bound.body.scope.spec.name,
            ", ".join(bound.unread_keys),
        )
    requests = TowerNetwork(bound.plan, Devices(devices.kernels)).weight_requests()
    if random_weights:
        sources, fingerprint = {each.name: at_random(each) for each in requests}, "random"
    else:
        store = source.open()
        matching = match_tower(bound, requests, store.headers, Packing.of(source.config))
        if not matching.parts:
            raise TomlmError("The checkpoint holds none of its image tower's weights. Use one that does, for images.")
        if matching.problems:
            raise SpecError(matching.problems)
        sources = {each.name: from_store(store, matching.parts[each.name], each.slot) for each in requests}
        fingerprint = store.fingerprint()
    identity = Identity(spec=bound.body.scope.spec.digest, weights=fingerprint, tokenizer=None)
    return lower_tower(bound.plan, sources, identity, devices)


def tower_spec_of(source: Source, decoder: Bound) -> Spec:
    name = tower_named(decoder.scope.spec, source.config)
    if name is None:
        raise TomlmError(f"The spec '{decoder.scope.spec.name}' names no image tower for this model type.")
    return read_tower(name, source.folder)


def bind_tower_of(source: Source, decoder: Bound, processor: Mapping[str, Any]) -> BoundTower:
    return bind_tower(tower_spec_of(source, decoder), source.config, processor, decoder.plan.model)


def match_tower(
    bound: BoundTower, requests: Sequence[WeightRequest], headers: Mapping[str, Header], packing: Packing
) -> Matching:
    """Match the tower's weights among the tensors under its prefixes. All others are left to the decoder."""
    prefixes = bound.body.scope.spec.weights.prefixes
    own = {name: header for name, header in headers.items() if name.startswith(prefixes or "")}
    return Matcher(bound.body, requests).match(own, packing)


def read_processor(source: Source) -> dict[str, Any] | None:
    """The processor's settings and the tokenizer's named tokens, or None if there is no image processor."""
    folders = [folder for folder in (source.folder, source.tokenizer) if folder is not None]

    def read(name: str, among: list[Path]) -> dict[str, Any] | None:
        return next((read_json(member(each, name), MAX_CONFIG_BYTES) for each in among if (each / name).exists()), None)

    apart, together = (read(name, folders) for name in PROCESSOR_FILES)
    settings = dict(together or {})
    for_images = settings.pop("image_processor", apart)  # Newer checkpoints keep these inside the processor's.
    if not isinstance(for_images, dict):
        return None
    tokenizer = read("tokenizer_config.json", folders[::-1]) or {}
    extra = tokenizer.get("extra_special_tokens")
    named = tokenizer | (extra if isinstance(extra, dict) else {})
    tokens = {key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str)}
    return tokens | settings | for_images
