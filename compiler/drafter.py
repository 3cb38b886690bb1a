"""The compiler for a drafter: find its spec, check that it is for this target, and match its weights."""

import dataclasses
import hashlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tomlm.compiler.drafter_identity import check_same_target
from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.drafter import DRAFT_IDS, DrafterNetwork
from tomlm.compiler.layers.network import EMBEDDING, HEAD, Network
from tomlm.compiler.plan.drafter import DrafterPlan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.drafter import BoundDrafter, bind_drafter
from tomlm.compiler.spec.drafter_lookup import (
    describes_drafter,
    local_drafter_file,
    published_kind,
    spec_of_checkpoint,
    spec_of_mtp,
)
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.spec.reader import read_drafter
from tomlm.compiler.weights.match import Matcher
from tomlm.compiler.weights.sources import WeightSource, at_random, from_store, unpacked
from tomlm.core.contract.drafter import DRAFTER_PREFIX
from tomlm.core.errors import TomlmError
from tomlm.core.formats.published import Packing

log = logging.getLogger(__name__)

_NO_MTP_LAYERS = (
    "This checkpoint was saved without multi-token prediction (MTP) layers. Use one that has them, or --draft ngram."
)

DrafterSource = Literal["mtp"] | Source | Path
"""The target's own layers, a drafter's checkpoint or its folder, or a spec file for layers in the target's."""


@dataclasses.dataclass(frozen=True)
class DraftTarget:
    """The model that a drafter is compiled for. An artifact has neither a `source` nor a `spec`."""

    network: Network
    sources: Mapping[str, WeightSource]
    tokenizer: str | None
    source: Source | None = None
    spec: Spec | None = None


class MatchedDrafter(NamedTuple):
    """A drafter's plan, and the sources of its own weights by their names in the manifest."""

    plan: DrafterPlan
    sources: dict[str, WeightSource]


def is_drafter(source: Source | Path) -> bool:
    """Whether a checkpoint or a spec file reads a target's hidden states, and so is no model by itself."""
    if isinstance(source, Path):
        if source.suffix == ".toml":
            return describes_drafter(source)
        if not (source / "config.json").exists():
            return False
        source = Source.of(source)
    return published_kind(source.config) is not None or local_drafter_file(source.folder) is not None


def match_drafter(given: DrafterSource, target: DraftTarget, random_weights: bool) -> MatchedDrafter:
    source, bound, uses = _bind(given, target)
    if bound.body.unread_keys:
        log.warning(
            "The drafter's spec '%s' does not read these config keys: %s. If one changes the drafter, fewer of its "
            "drafts will be accepted.",
            bound.body.scope.spec.name,
            ", ".join(bound.body.unread_keys),
        )
    lendable = _lendable(uses, target.network)
    if random_weights:
        sources, fingerprint = _at_random(bound, [use for use in uses if use.name not in lendable], source), "random"
    else:
        sources, fingerprint = _from_checkpoint(bound, uses, source, lendable, target)
    identity = hashlib.sha256((bound.body.scope.spec.digest + fingerprint).encode()).hexdigest()
    borrowed = tuple((name, lender) for name, lender in lendable.items() if name not in sources)
    found = {"identity": identity, "is_from_target": source is target.source, "borrowed": borrowed}
    plan = bound.plan.model_copy(update=found)
    return MatchedDrafter(plan, {DRAFTER_PREFIX + name: each for name, each in sources.items()})


def check_drafter(given: DrafterSource, target: DraftTarget, tensor_names: Collection[str] | None) -> None:
    """Refuse a drafter that cannot serve this target, judging only by configs and the target's tensors' names."""
    source, bound, uses = _bind(given, target)
    if source is target.source and tensor_names is not None:
        in_layers = [use for use in uses if use.layer is not None]
        if not Matcher(source.as_stored(bound.body), in_layers).finds_any(tensor_names):
            raise TomlmError(_NO_MTP_LAYERS)


def _bind(given: DrafterSource, target: DraftTarget) -> tuple[Source, BoundDrafter, list[WeightRequest]]:
    """The checkpoint that holds the drafter's weights, its bound spec, and the weights that it uses."""
    if target.network.plan.pooler is not None:
        raise TomlmError("This model embeds or scores, so nothing can draft for it. Leave --draft out.")
    if isinstance(given, Path) and given.suffix != ".toml":
        given = Source.of(given)
    if isinstance(given, Source):
        source, bound = given, _bind_checkpoint(given, target)
    else:
        source, bound = _bind_own_layers(given, target)
    first_layer = bound.plan.settings.first_layer
    uses = [
        dataclasses.replace(use, layer=None if use.layer is None else first_layer + use.layer)
        for use in DrafterNetwork.of(bound.plan, target.network).weight_uses()
    ]
    return source, bound, uses


def _bind_checkpoint(source: Source, target: DraftTarget) -> BoundDrafter:
    if source.weight_map is not None:
        raise TomlmError("A GGUF file holds no drafter that tomlm reads. Name the drafter's original checkpoint.")
    spec, config = spec_of_checkpoint(source.config, source.folder), source.config
    if spec.wraps and isinstance(inner := config.get(spec.wraps), dict):
        # Unlike a multimodal wrapper's, the outer keys here are the drafter's too.
        config = inner | {key: value for key, value in config.items() if key not in (spec.wraps, "model_type")}
    bound = bind_drafter(spec, config, target.network.plan)
    check_same_target(bound.plan.settings.target, source, target.source, target.tokenizer)
    return bound


def _bind_own_layers(given: Literal["mtp"] | Path, target: DraftTarget) -> tuple[Source, BoundDrafter]:
    if target.source is None or target.spec is None:
        raise TomlmError("This artifact was compiled without its drafting layers. Compile it again, with --draft.")
    if target.source.weight_map is not None:
        raise TomlmError("tomlm reads no drafting layers from a GGUF file. Use the original checkpoint for those.")
    spec = read_drafter(given, target=target.spec) if isinstance(given, Path) else spec_of_mtp(target.spec)
    return target.source, bind_drafter(spec, target.source.config, target.network.plan)


def _lendable(uses: list[WeightRequest], target: Network) -> dict[str, str]:
    """The embedding and the head, where the target's have the form that the drafter needs, with its names for them."""
    theirs = {request.name: request.slot.shape for request in target.weight_requests()}
    lenders = {EMBEDDING: EMBEDDING, HEAD: HEAD if HEAD in theirs else EMBEDDING}
    return {use.name: lenders[use.name] for use in uses if theirs.get(lenders.get(use.name, "")) == use.slot.shape}


def _at_random(bound: BoundDrafter, requests: list[WeightRequest], source: Source) -> dict[str, WeightSource]:
    matcher, packing = Matcher(bound.body, requests), Packing.of(source.config)
    sources = {
        each.name: at_random(
            dataclasses.replace(each, name=DRAFTER_PREFIX + each.name), *matcher.usual_form(each, packing)
        )
        for each in requests
    }
    if DRAFT_IDS in sources:  # Random offsets would lead out of the vocabulary.
        sources[DRAFT_IDS] = WeightSource(lambda: np.zeros((bound.plan.vocab, 2), np.uint32))
    return sources


def _from_checkpoint(
    bound: BoundDrafter, uses: list[WeightRequest], source: Source, lendable: Mapping[str, str], target: DraftTarget
) -> tuple[dict[str, WeightSource], str]:
    """Match the drafter's tensors. An embedding or a head that it lacks, or that copies its target's, is left out."""
    store, packing, named = source.open(), Packing.of(source.config), source.as_stored(bound.body)
    is_in_target = source is target.source
    tables = [use for use in uses if use.name in lendable]
    if is_in_target and target.spec is not None:  # There, a name that the spec leaves alone is the target's own table.
        own, theirs = bound.body.scope.spec.weights.names, target.spec.weights.names
        tables = [use for use in tables if own.get(use.slot.parts[0].role) != theirs.get(use.slot.parts[0].role)]
    stored = Matcher(named, tables).match(store.headers, packing)
    requests = [use for use in uses if use.name not in lendable or use.name in stored.parts]
    matching = Matcher(named, requests).match(store.headers, packing)
    if is_in_target and not any(use.name in matching.parts for use in requests if use.layer is not None):
        raise TomlmError(_NO_MTP_LAYERS)
    if is_in_target:
        matching.unused.clear()  # The target's own matching has checked those.
    if problems := stored.misshapen or matching.problems:
        raise SpecError(problems)
    sources = {use.name: from_store(store, matching.parts[use.name], use.slot) for use in requests}
    if DRAFT_IDS in sources:
        _check_draft_ids(np.asarray(sources[DRAFT_IDS].read()), bound.plan.body.model.vocab)
    copies = [name for name in stored.parts if _are_equal(sources[name], target.sources[lendable[name]])]
    fingerprint = "the target's" if is_in_target else store.fingerprint()
    return {name: each for name, each in sources.items() if name not in copies}, fingerprint


def _are_equal(first: WeightSource, second: WeightSource) -> bool:
    if not first.encoding == second.encoding == "plain":
        return False
    return np.array_equal(unpacked(first.read()), unpacked(second.read()))


def _check_draft_ids(halves: np.ndarray, vocab: int) -> None:
    offsets = np.ascontiguousarray(halves).view("<i8")[:, 0]
    ids = np.arange(len(offsets)) + offsets
    if ids.min() < 0 or ids.max() >= vocab or len(np.unique(ids)) < len(ids):
        raise TomlmError(
            f"The drafter's map to its target's vocabulary must give distinct ids from 0 to {vocab - 1}, and does not. "
            "Choose a drafter made for this model, or download it again."
        )
