"""Add a drafter to its target's compiled result: its arrays in the cache, the taps, and its three programs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import chex

from tomlm.compiler.layers.cache_layout import CacheLayout, CachePlace
from tomlm.compiler.layers.drafter import DrafterNetwork
from tomlm.compiler.layers.network import EMBEDDING, HEAD
from tomlm.compiler.plan.layer import KvLayout
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Function, Weights
from tomlm.core.contract.drafter import (
    DRAFT_BEGIN,
    DRAFT_EXTEND,
    DRAFT_STEP,
    TAPS,
    DraftCost,
    DrafterInfo,
    drafter_programs,
)
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.contract.programs import Port, Program
from tomlm.core.errors import TomlmError

USUAL_STEPS = 3
"""How many tokens a drafter that steps is taken to be made for, unless its spec says."""


@dataclasses.dataclass(frozen=True)
class LoweredDrafter:
    """What a drafter adds to a manifest, and its functions."""

    info: DrafterInfo
    taps: Port
    programs: dict[str, Program]
    functions: dict[str, Function]

    def with_taps(self, step: Program) -> Program:
        """One of the target's steps, with the output that the drafter reads."""
        return step.model_copy(update={"outputs": step.outputs | {TAPS: self.taps}})


def join_caches(
    target: CacheLayout, drafter: DrafterNetwork, forced: KvLayout | None, max_context: int, max_step_tokens: int
) -> tuple[CacheLayout, CacheLayout]:
    """The layouts of the target and of the drafter, over one set of groups. A page then holds a slot for both."""
    # A draft writes past the end of its sequence, where a ring would have keys that are still needed.
    own = drafter.body.cache_layout("contiguous" if forced == "contiguous" else "paged", max_context, max_step_tokens)
    if len(own.groups) != 1 or own.groups[0].is_bounded:
        raise TomlmError(
            f"The drafter '{drafter.plan.name}' must keep keys and values, and no recurrent state. "
            "Give its layers attention, and no conv, past, recur or scan."
        )
    (added,) = own.groups
    groups, layouts = list(target.groups), [group.layout for group in target.groups]
    index = layouts.index(added.layout) if added.layout in layouts else len(groups)
    before = groups[index].arrays if index < len(groups) else ()
    groups[index : index + 1] = [added.model_copy(update={"arrays": before + added.arrays})]

    def moved(place: CachePlace) -> CachePlace:
        return CachePlace(index, slice(len(before) + place.arrays.start, len(before) + place.arrays.stop))

    places = tuple({name: tuple(map(moved, each)) for name, each in layer.items()} for layer in own.places)
    joined = dataclasses.replace(target, groups=tuple(groups))
    return joined, dataclasses.replace(own, groups=joined.groups, places=places)


def lower_drafter(
    drafter: DrafterNetwork, layout: CacheLayout, target: Plan, weights: Mapping[str, WeightInfo]
) -> LoweredDrafter:
    plan, block = drafter.plan, drafter.plan.settings.block
    width = sum(target.model.head_width if name == "hidden" else target.stream_width for name in plan.tapped_states)
    dtype = drafter.devices.profile.activation_dtype(drafter.devices.kernels.dtype)
    taps = Port(per="token", shape=(width,), dtype=dtype)
    table_widths = [group.table_width for group in layout.groups]
    programs = drafter_programs(
        table_widths, taps, plan.features, drafter.state_width, target.model.vocab, plan.has_confidence
    )
    usual_tokens = plan.settings.tokens or (block.drafts if block else USUAL_STEPS)
    info = DrafterInfo(
        name=plan.name,
        identity=plan.identity,
        is_from_target=plan.is_from_target,
        taps=plan.tapped_states,
        usual_tokens=min(usual_tokens, block.drafts) if block else usual_tokens,
        max_tokens=block.drafts if block else None,
        block_slots=block.size if block else 0,
        reads_next_token=block is None,
        costs={name: _cost(drafter, name, weights) for name in programs},
    )
    passes = {DRAFT_EXTEND: drafter.extend, DRAFT_BEGIN: drafter.begin, DRAFT_STEP: drafter.step}
    functions: dict[str, Function] = {
        name: functools.partial(_run, functools.partial(passes[name], layout), drafter.manifest_names(), program)
        for name, program in programs.items()
    }
    return LoweredDrafter(info, taps, programs, functions)


def _run(
    one_pass: Callable[[Weights, Cache, Arrays], tuple[Arrays, Cache]],
    names: Mapping[str, str],
    program: Program,
    weights: Weights,
    adapters: Adapters,
    cache: Cache,
    inputs: Arrays,
) -> tuple[Arrays, Cache]:
    own_weights = {own: weights[name] for own, name in names.items()}
    outputs, updated = one_pass(own_weights, cache, {name: inputs[name] for name in program.inputs})
    chex.assert_trees_all_equal_shapes_and_dtypes(cache, updated)
    return {name: outputs[name] for name in program.outputs}, updated


def _cost(drafter: DrafterNetwork, program: str, weights: Mapping[str, WeightInfo]) -> DraftCost:
    names, weight_bytes, multiply_adds = drafter.manifest_names(), 0.0, 0.0
    for use in drafter.weight_uses():
        if rows := drafter.rows_read(use).get(program):
            # A tied embedding is read whole as the head, and only looked up as the embedding.
            share = {EMBEDDING: 0, HEAD: 1}.get(use.name, weights[names[use.name]].active_share)
            weight_bytes += share * weights[names[use.name]].nbytes
            multiply_adds += share * rows * math.prod(use.slot.shape)
    return DraftCost(weight_bytes=round(weight_bytes), multiply_adds=round(multiply_adds))
