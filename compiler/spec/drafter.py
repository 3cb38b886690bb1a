"""Bind a drafter's spec to its config and to its target."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tomlm.compiler.layers.equations.arrays import size_of
from tomlm.compiler.plan.drafter import CONFIDENCE, FEATURES, MEMORY, DrafterPlan, DrafterSettings
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.spec.bind import Bound, bind_in
from tomlm.compiler.spec.blame import blaming
from tomlm.compiler.spec.block_checks import block_names
from tomlm.compiler.spec.blocks import BlockBinder
from tomlm.compiler.spec.document import Entry
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.scope import Scope
from tomlm.core.errors import TomlmError, did_you_mean


@dataclasses.dataclass(frozen=True)
class BoundDrafter:
    plan: DrafterPlan
    body: Bound
    """The layers, with the scope in which the weights' names are evaluated."""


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
    with blaming(scope.spec, written, ("drafter",)):
        return DrafterSettings.model_validate(scope.table(written, None, ("drafter",)))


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
    widths = {target.model.head_width if tap == "final_norm" else target.stream_width for tap in settings.taps}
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
