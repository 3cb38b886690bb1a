"""Find a drafter's spec, and bind it to its config and to its target."""

import dataclasses
import functools
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tomlm.compiler.layers.equations.arrays import size_of
from tomlm.compiler.plan.drafter import CONFIDENCE, FEATURES, MEMORY, DrafterPlan, DrafterSettings
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.spec.bind import Bound, bind_in
from tomlm.compiler.spec.blame import blame
from tomlm.compiler.spec.block_checks import block_names
from tomlm.compiler.spec.blocks import BlockBinder
from tomlm.compiler.spec.document import Document, Entry
from tomlm.compiler.spec.lookup import architectures
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.reader import SHIPPED, TARGET, read_drafter, shipped_drafters
from tomlm.compiler.spec.scope import Scope
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.expressions import Evaluator, parse
from tomlm.core.files import LOCAL_SPEC, member

PUBLISHED_DRAFTERS = SHIPPED / "published" / "drafters.toml"


@dataclasses.dataclass(frozen=True)
class BoundDrafter:
    plan: DrafterPlan
    body: Bound
    """The layers, with the scope in which the weights' names are evaluated."""


@functools.cache
def published_drafters() -> dict[str, Any]:
    """How each kind of `checkpoints` is told by its config, and which spec reads each family's `mtp` layers."""
    return tomllib.loads(PUBLISHED_DRAFTERS.read_text("utf-8"))


def published_kind(config: dict[str, Any]) -> dict[str, str] | None:
    """The first kind of drafter that this config shows. It has a `spec`, or else says why not under `because`."""
    known = {"config": config, "names": " ".join(architectures(config))}
    kinds = published_drafters()["checkpoints"]
    return next((kind for kind in kinds if Evaluator()(parse(kind["when"][1:]), known.__getitem__)), None)


def describes_drafter(spec_file: Path) -> bool:
    """Whether a spec file has a `[drafter]` table, or extends a shipped drafter's spec or its target's."""
    data = Document(spec_file).data
    return "drafter" in data or data.get("extends") in (TARGET, *shipped_drafters())


def local_drafter_file(folder: Path | None) -> Path | None:
    """The spec file that lies beside a checkpoint, if it is a drafter's."""
    if folder is None or not (folder / LOCAL_SPEC).exists():
        return None
    return path if describes_drafter(path := member(folder, LOCAL_SPEC)) else None


def spec_of_checkpoint(config: dict[str, Any], folder: Path | None) -> Spec:
    """The spec for a drafter that is a checkpoint of its own."""
    if path := local_drafter_file(folder):
        return read_drafter(path, within=folder)
    kind = published_kind(config) or {"because": "its config is not that of a drafter that reads hidden states"}
    if "spec" not in kind:
        raise TomlmError(
            f"No shipped spec serves this drafter, as {kind['because']}. "
            f"Choose another, or put a drafter's spec beside its weights as {LOCAL_SPEC}."
        )
    return read_drafter(shipped_drafters()[kind["spec"]])


def spec_of_mtp(target: Spec) -> Spec:
    """The spec for a family's multi-token prediction layers. A spec has those of the nearest one that it extends."""
    by_family = published_drafters()["mtp"]
    entry = next((by_family[link.name] for link in reversed(target.chain) if link.name in by_family), None)
    if not isinstance(entry, str):
        reason = entry["because"] if entry else "its family has no multi-token prediction layers that tomlm knows"
        raise TomlmError(
            f"--draft mtp does not serve the spec '{target.name}', as {reason}. "
            "Use --draft ngram, or name a drafter that was trained for this model."
        )
    return read_drafter(shipped_drafters()[entry], target=target)


def bind_drafter(spec: Spec, config: dict[str, Any], target: Plan) -> BoundDrafter:
    """Work out a drafter's plan, or raise `SpecError`."""
    if not spec.drafter:
        raise SpecError([Problem(str(spec.path), "a drafter's spec needs a [drafter] table.")])
    # A drafter follows its target as far as that goes, and whether it shares a head is decided by its tensors.
    origin = Origin(str(spec.path), 1, "model")
    fixed = {("model", "context"): Entry(target.model.context, origin), ("model", "tied_head"): Entry(False, origin)}
    scope = Scope(dataclasses.replace(spec, settings=spec.settings | fixed), config, {"target": dict(target.model)})
    settings = _settings(scope)
    hidden, vocab = (_model_size(scope, key) for key in ("hidden", "vocab"))
    if misfits := list(_misfits_with_target(settings, vocab, target)):
        raise TomlmError(f"The drafter is for another target: {'; '.join(misfits)}. Choose one made for this model.")

    tapped = _tapped_axes(settings, target)
    axes = {**dict(tapped), "hidden": hidden, "vocab": vocab, "drafted": settings.vocab or vocab}
    fuse = _graph(scope, "fuse", settings.fuse, axes, {"x": tapped}) if settings.fuse else None
    features = fuse.out_axes if fuse else (Axis("hidden", size_of(tapped)),)
    body = bind_in(scope, {} if settings.block else {FEATURES: features}, settings.first_layer)
    memory: Axes = ()
    adjust = None
    if settings.adjust:
        memory = _memory_axes(scope, settings)
        inputs = {"x": (Axis("drafted", axes["drafted"]),), "h": (Axis("hidden", hidden),)}
        adjust = _graph(scope, "adjust", settings.adjust, axes, inputs, {MEMORY: memory} if memory else {})
    plan = DrafterPlan(
        name=spec.name,
        settings=settings,
        body=body.plan,
        features=size_of(features),
        fuse=fuse,
        adjust=adjust,
        memory=size_of(memory) if memory else 0,
    )
    if problems := [Problem(str(spec.path), fault) for fault in _misfits_within(plan)]:
        raise SpecError(problems)
    return BoundDrafter(plan, body)


def _settings(scope: Scope) -> DrafterSettings:
    written = {("drafter", *key): entry for key, entry in scope.spec.drafter.items()}
    try:
        return DrafterSettings.model_validate(scope.table(written, None, ("drafter",)))
    except ValidationError as error:
        raise SpecError(blame(each, scope.spec, written, ("drafter",)) for each in error.errors()) from None


def _model_size(scope: Scope, key: str) -> int:
    """One of the sizes of `[model]`, which the blocks that come before the layers need."""
    entry = scope.spec.settings.get(("model", key))
    size = scope.value(entry, None) if entry else None
    if type(size) is not int or size < 1:
        where = entry.origin if entry else f"{scope.spec.path}: model.{key}"
        raise SpecError([Problem(where, f"expected a whole number above 0, not {size!r}.")])
    return size


def _misfits_with_target(settings: DrafterSettings, vocab: int, target: Plan) -> Iterator[str]:
    model, expected = target.model, settings.target
    if expected.hidden not in (None, model.hidden):
        yield f"it reads hidden states of size {expected.hidden}, and the model's have the size {model.hidden}"
    if vocab != model.vocab:
        yield f"its target's vocabulary has {vocab:,} tokens, and the model's has {model.vocab:,}"
    if expected.layers not in (None, model.layers):
        yield f"its target has {expected.layers} layers, and the model has {model.layers}"
    elif (deepest := max(0 if tap == "final_norm" else tap for tap in settings.taps)) > model.layers:
        yield f"it taps the hidden state after {deepest} layers, and the model has only {model.layers}"


def _tapped_axes(settings: DrafterSettings, target: Plan) -> Axes:
    head_width = target.model.embedding_width or target.model.hidden
    widths = {head_width if tap == "final_norm" else target.stream_width for tap in settings.taps}
    if len(widths) > 1:
        raise TomlmError(
            "The drafter taps both the model's residual stream and its final norm, which differ in width. "
            "Choose a drafter made for this model."
        )
    return Axis("tap", len(settings.taps)), Axis("tapped", widths.pop())


def _memory_axes(scope: Scope, settings: DrafterSettings) -> Axes:
    if settings.memory is None:
        return ()
    entry = scope.spec.settings.get(("axes", settings.memory))
    size = scope.value(entry, None) if entry else None
    if type(size) is not int or size < 1:
        raise SpecError([Problem(scope.spec.drafter[MEMORY,].origin, "expected the name of an axis from [axes].")])
    return (Axis(settings.memory, size),)


def _graph(
    scope: Scope,
    key: str,
    block: str,
    axes: Mapping[str, int],
    inputs: Mapping[str, Axes],
    carries: Mapping[str, Axes] | None = None,
) -> Graph:
    """Bind the block that `drafter.KEY` names."""
    if block not in (known := block_names(scope.spec)):
        message = f"there is no [block.{block}].{did_you_mean(block, known)}"
        raise SpecError([Problem(scope.spec.drafter[key,].origin, message)])
    return BlockBinder(scope, scope.spec.settings, None, axes, carries).graph(block, inputs)


def _misfits_within(plan: DrafterPlan) -> Iterator[str]:
    body, settings = plan.body, plan.settings
    if plan.vocab > body.model.vocab:
        yield f"drafter.vocab is {plan.vocab:,}, which is more than the target's {body.model.vocab:,} tokens."
    if body.logits and plan.has_reduced_vocab:
        yield "model.logits works on the whole vocabulary, so it cannot go with a smaller drafter.vocab."
    if "full" in body.masks:
        yield 'a drafter reads its cache, so no mask can be "full". To see a whole block, use mask = "spans".'
    if settings.block is None:
        fed_back = body.stream_width if settings.feeds_back == "stream" else body.model.hidden
        if body.enter is None:
            yield f"a drafter that steps needs a model.enter, which reads carry.{FEATURES}."
    else:
        fed_back = body.model.hidden
        if settings.block.mask_id >= body.model.vocab:
            yield f"the mask token {settings.block.mask_id} is past the vocabulary of {body.model.vocab:,} tokens."
        if any(layer.layer.body for layer in body.layers):
            yield "a drafter of blocks hands its features to each layer's attention, so no layer can have a body."
    if plan.features != fed_back:
        yield f"the features have {plan.features} numbers, and {fed_back} are needed. Check drafter.fuse."
    if plan.adjust is not None:
        widths = {key: size_of(plan.adjust.instructions[at].axes) for key, at in plan.adjust.outputs}
        needed = {"out": plan.vocab} | ({f"next.{MEMORY}": plan.memory} if plan.memory else {})
        needed |= {f"next.{CONFIDENCE}": 1} if plan.has_confidence else {}
        if widths != needed:
            yield f"block.{settings.adjust} gives {widths}, by how many numbers each has, and {needed} is needed."
