"""Linear maps: plain, with a matrix for each index of some axes, or with one for each chosen expert."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.dispatch import Dispatch
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.functions.weights import part_of
from tomlm.compiler.layers.equations.operation import Fusable, Operation, OperationSite, Output, Run
from tomlm.compiler.layers.equations.sharding import units_of
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint, show
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError


def fused_parts(outputs: Sequence[Output], cuts: Sequence[Axis | None]) -> tuple[Part, ...]:
    """The parts of a fused weight. If some are cut, each of the others is one unit, which every device holds."""
    whole = 1 if any(cuts) else 0
    return tuple(part_of(role, axes, units_of(cut) or whole) for (role, axes), cut in zip(outputs, cuts, strict=True))


class Projection(Fusable):
    """One product, for every plain map that reads the same input."""

    over: Axes
    bias: bool
    exact: bool

    def fusion_key(self, operand: Hashable, operands_key: Hashable | None) -> Hashable:
        return operand, self.over, self.bias, self.exact

    def _cuts(self, site: OperationSite) -> tuple[Axis | None, list[Axis | None]]:
        """How the input is cut, and how each output's rows are. Only one side of a product can be."""
        sharding, given = site.sharding, site.operands[0].cut
        if given and (given not in self.over or (given == self.over[0] and sharding.divides(given))):
            return given, [None] * len(self.outputs)
        return None, [sharding.row_cut(output.axes) for output in self.outputs]

    def weights(self, site: OperationSite) -> Linear:
        input_cut, row_cuts = self._cuts(site)
        input_units = units_of(input_cut) if input_cut in self.over else 0
        parts = fused_parts(self.outputs, row_cuts)
        return Linear(size_of(self.over), *parts, bias=self.bias, input_units=input_units, exact=self.exact)

    def evaluate(self, run: Run, *operands: NamedArray) -> tuple[NamedArray, ...]:
        sharding, (input_cut, row_cuts) = run.site.sharding, self._cuts(run.site)
        x = run.for_each_token(sharding.recut(operands[0], input_cut)).as_float()
        others = x.sizes_without(names_of(self.over))
        step = _with_more_rows(run.step, math.prod(others.values()) // others[TOKEN])
        results = run.weights.by_part(x.flattened(others, names_of(self.over)), step)
        passed_on = None if input_cut in self.over else input_cut
        return tuple(
            NamedArray.of(y, others | sharding.sizes_here(output.axes, cut), cut or passed_on)
            for y, output, cut in zip(results, self.outputs, row_cuts, strict=True)
        )


def _with_more_rows(step: StepContext, times: int) -> StepContext:
    """The step as a linear map must see it, if each token gives it several rows."""
    if times == 1:
        return step
    slots = None if step.adapter_slots is None else jnp.repeat(step.adapter_slots, times)
    batch = dataclasses.replace(step.batch, offsets=step.batch.offsets * times)
    return StepContext(step.devices, batch, step.adapters, slots)


class MapWeights(nnx.Module):
    """A matrix, and any bias with the same rows."""

    def __init__(self, slot: Slot, bias: bool):
        self.matrix = Weight(slot)
        self.bias = Weight(dataclasses.replace(slot, kind="bias", inputs=0)) if bias else None


def by_block(
    run: Run,
    x: Float[Array, "rows blocks inputs"],
    row_axes: dict[str, int],
    matrices: Float[Array, "blocks _first _second"],
    transposed: bool = False,
) -> Float[Array, "blocks rows outputs"]:
    """`Kernels.block_linear`, for rows that have these axes. Any token's axis comes first among them."""
    rows = len(x)
    live = run.step.batch.live * (rows // row_axes[TOKEN]) if TOKEN in row_axes else jnp.asarray(rows)
    operand = x.astype(jnp.float32) if matrices.dtype == jnp.float32 else run.step.as_operand(x)
    return run.step.devices.kernels.block_linear(operand, matrices, live, transposed)


class BlockDiagonal(Operation):
    """A map with a matrix for each index of `per`."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    output: Output
    per: Axes
    over: Axes
    bias: bool
    exact: bool

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.output.role,)

    def weights(self, site: OperationSite) -> MapWeights:
        units = units_of(site.sharding.row_cut(self.per, site.axes))
        part = part_of(self.output.role, (*self.per, *self.output.axes), units)
        return MapWeights(Slot("array" if self.exact else "operand", (part,), size_of(self.over)), self.bias)

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        sharding = run.site.sharding
        cut = sharding.row_cut(self.per, run.site.axes)
        per = sharding.sizes_here(self.per, cut)
        x = sharding.recut(operands[0], cut).expanded(per)
        others = x.sizes_without([*per, *names_of(self.over)])
        matrices = run.weights.matrix.get_value().reshape(math.prod(per.values()), -1, size_of(self.over))
        y = by_block(run, x.flattened(others, per, names_of(self.over)), others, matrices)
        if self.bias:
            y += run.weights.bias.get_value().reshape(len(matrices), 1, -1)
        return NamedArray.of(y, per | others | dict(self.output.axes), cut)


class ExpertMap(Operation):
    """A map with a matrix for each expert, of which only the chosen ones are read."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    output: Output
    experts: Axis
    over: Axes
    bias: bool

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.output.role,)

    def weights(self, site: OperationSite) -> MapWeights:
        part = part_of(self.output.role, self.output.axes, units_of(site.sharding.row_cut(self.output.axes, site.axes)))
        active = min(size_of(site.operands[1].axes), self.experts.size)
        slot = Slot("linear", (part,), size_of(self.over), experts=self.experts.size, active_experts=active)
        return MapWeights(slot, self.bias)

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        sharding, over = run.site.sharding, names_of(self.over)
        x, chosen = (run.for_each_token(sharding.recut(operand, None)) for operand in operands)
        rows = x.sizes_without(over) | chosen.sizes
        choices = chosen.expanded(rows).flattened([TOKEN], list(rows)[1:]).astype(jnp.int32)
        dispatch = Dispatch(choices, self.experts.size, run.step)
        inputs = x.as_float().expanded(rows).flattened(rows, over)[dispatch.order]
        results = dispatch.unsort(dispatch.product(inputs, run.weights.matrix, run.weights.bias))
        cut = sharding.row_cut(self.output.axes, run.site.axes)
        return NamedArray.of(
            run.step.devices.sum(results, "ep"), rows | sharding.sizes_here(self.output.axes, cut), cut
        )


@builtin("linear")
def _linear(
    call: Call,
    x: Term,
    *axes: Axes,
    over: Axes | None = None,
    per: Axes = (),
    expert: Term | None = None,
    bias: bool = False,
    exact: bool = False,
    role: str | None = None,
) -> Term:
    output = Output(call.role(role), tuple(axis for group in axes for axis in group))
    over = x.without(*per, *(expert.axes if expert is not None else ())) if over is None else x.require(*over)
    if not over or len(set(over)) < len(over) or set(over) & set(per):
        raise ExpressionError(f"linear needs distinct axes to contract, and its input has {show(x.axes)}. Set over=...")
    kept = x.without(*over)
    if expert is not None:
        if len(per) != 1 or exact or per[0] in x.axes or set(over) & set(expert.axes):
            raise ExpressionError("with expert=..., linear needs per=AXIS, which counts all experts, and is not exact.")
        operation = ExpertMap(output=output, experts=per[0], over=over, bias=bias)
        return call.emit(operation, x, expert, axes=(*joint(kept, expert.axes), *output.axes), per_token=True)
    if per:
        diagonal = BlockDiagonal(output=output, per=per, over=over, bias=bias, exact=exact)
        return call.emit(diagonal, x, axes=(*joint(kept, per), *output.axes))
    projection = Projection(outputs=(output,), over=over, bias=bias, exact=exact)
    return call.emit(projection, x, axes=(*kept, *output.axes), per_token=True)
