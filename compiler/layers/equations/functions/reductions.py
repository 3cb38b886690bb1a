"""Functions that read a whole axis: sums, extremes, softmax and the largest few."""

import string
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, joint_axes, names_of, size_of
from tomlm.compiler.layers.equations.functions.elementwise import Elementwise, apply
from tomlm.compiler.layers.equations.functions.linear import by_block
from tomlm.compiler.layers.equations.functions.weights import BareWeight
from tomlm.compiler.layers.equations.operation import AlongAxis, Operation, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, show
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.xla.linear import contract
from tomlm.core.kernels.xla.loops import differentiable

Reducer = Literal["sum", "max", "min"]
_REDUCERS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}
_OVER_DEVICES: dict[str, Callable[..., Any]] = {"sum": jax.lax.psum, "max": jax.lax.pmax, "min": jax.lax.pmin}
_SLOT, _RANK = "@slot", "@rank"
"""The axes of adapters' factors. No equation can spell them."""


def _finish(run: Run, reducer: Reducer, partial: NamedArray, cut: Axis | None) -> NamedArray:
    """Join the devices' results, if the axis that was cut is one that has been reduced."""
    if cut is None or cut.name in partial.axes:
        return NamedArray(partial.array, partial.axes, cut)
    is_shared = run.site.devices.tp > 1
    return NamedArray(_OVER_DEVICES[reducer](partial.array, "tp") if is_shared else partial.array, partial.axes)


def _working_cut(run: Run, over: tuple[str, ...], operands: tuple[NamedArray, ...]) -> Axis | None:
    """The axis that stays cut during a reduction. None does if devices hold copies, which would be counted twice."""
    sharding = run.site.sharding
    cut = sharding.cut_of(operand.cut for operand in operands if operand.cut)
    has_copies = cut is not None and cut.name in over and not sharding.divides(cut)
    return None if has_copies else cut


def _reduce_array(reducer: Reducer, array: jax.Array, axes: list[int]) -> jax.Array:
    if reducer == "sum" or not differentiable.value:
        return _REDUCERS[reducer](array, axis=axes)
    # The gradient of `max` looks for the element that equals it, and is NaN if XLA recomputes them a bit differently.
    rows = jax.lax.collapse(jnp.moveaxis(array, axes, range(len(axes))), 0, len(axes))
    place = rows.argmax(0, keepdims=True) if reducer == "max" else rows.argmin(0, keepdims=True)
    return jnp.take_along_axis(rows, place, axis=0)[0]


class Reduce(Operation):
    """The sum, the largest or the smallest along some axes."""

    shards_itself: ClassVar[bool] = True

    reducer: Reducer
    over: tuple[str, ...]

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        cut = _working_cut(run, self.over, operands)
        x = run.site.sharding.recut(operands[0], cut)
        array = x.array if x.array.dtype == jnp.int32 else x.array.astype(jnp.float32)
        reduced = _reduce_array(self.reducer, array, [x.axes.index(name) for name in self.over])
        return _finish(run, self.reducer, NamedArray(reduced, tuple(n for n in x.axes if n not in self.over)), cut)


class Contract(Operation):
    """The sum of a product, which is never built whole."""

    shards_itself: ClassVar[bool] = True
    adapts_weights: ClassVar[bool] = True

    over: tuple[str, ...]

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        cut = _working_cut(run, self.over, operands)
        left, right = (run.site.sharding.recut(operand, cut) for operand in operands)
        x, weight = sorted((left, right), key=lambda factor: TOKEN not in factor.axes)
        is_in_loop = run.site.graph.instructions[run.site.index].deferred
        if TOKEN in x.axes and TOKEN not in weight.axes and not is_in_loop:
            product = self._by_block(run, x, weight)
        else:
            product = _sum_of_product(left, right, self.over)
        for factor, other in zip(run.site.operands, (right, left), strict=True):
            if isinstance(factor.operation, BareWeight) and factor.operation.role in run.step.adapters:
                update = self._lora_update(run, other, factor.operation, cut)
                product = NamedArray(product.arranged(update.axes) + update.array, update.axes)
        return _finish(run, "sum", product, cut)

    def _lora_update(self, run: Run, x: NamedArray, weight: BareWeight, cut: Axis | None) -> NamedArray:
        """What adapters add to the product. Every adapter is applied, and each token keeps the result of its own."""
        assert run.step.adapter_slots is not None
        down, up = run.step.adapters[weight.role]
        slots, rank, _ = down.shape
        factors = (
            NamedArray.of(down, {_SLOT: slots, _RANK: rank} | dict(weight.columns)),
            NamedArray.of(up, {_SLOT: slots} | dict(weight.rows) | {_RANK: rank}),
        )
        # The factor that is summed over goes first, so that what lies between the two is as narrow as the rank.
        first, second = sorted(factors, key=lambda factor: set(self.over).isdisjoint(factor.axes))
        first, second = (run.site.sharding.recut(factor, cut) for factor in (first, second))
        low = _sum_of_product(run.for_each_token(x).as_float(), first, set(self.over) - set(second.axes))
        is_chosen = NamedArray(run.step.adapter_slots[:, None] == jnp.arange(slots)[None, :], (TOKEN, _SLOT))
        low = NamedArray(jnp.where(is_chosen.arranged(low.axes), low.array, 0), low.axes)
        return _sum_of_product(low, second, {*self.over, _SLOT, _RANK})

    def _by_block(self, run: Run, x: NamedArray, weight: NamedArray) -> NamedArray:
        """The product as a linear map with a matrix for each index of the axes that both keep."""
        rows, outputs = x.sizes_without(weight.axes), weight.sizes_without(x.axes)
        blocks = weight.sizes_without([*self.over, *outputs])
        inputs = [name for name in weight.axes if name in self.over]
        transposed = weight.axes[-1] in outputs  # So that the weight is read as it lies.
        matrices = weight.flattened(blocks, *((inputs, outputs) if transposed else (outputs, inputs)))
        matrices = matrices.astype(jnp.float32) if matrices.dtype == jnp.int32 else matrices
        product = by_block(run, x.flattened(rows, blocks, inputs), rows, matrices, transposed)
        return NamedArray.of(product, blocks | rows | outputs)


def _sum_of_product(left: NamedArray, right: NamedArray, over: Collection[str]) -> NamedArray:
    letters = dict(zip(joint_axes([left, right]), string.ascii_letters, strict=False))
    shared_first = sorted(letters, key=lambda name: not (name in left.axes and name in right.axes))
    kept = tuple(name for name in shared_first if name not in over)
    spelled = ["".join(letters[name] for name in axes) for axes in (left.axes, right.axes, kept)]
    # A weight that is kept narrow makes the product narrow, as in a linear map.
    dtype = min(jnp.dtype(jnp.float32), left.array.dtype, right.array.dtype, key=lambda each: each.itemsize)
    return NamedArray(contract("{},{}->{}".format(*spelled), left.array.astype(dtype), right.array.astype(dtype)), kept)


def _reduced_axes(x: Term, groups: tuple[Axes, ...]) -> Axes:
    """The axes that are named, which may be left out if there is only one."""
    if not groups and len(x.axes) != 1:
        raise ExpressionError(f"say which of the axes {show(x.axes)} to work along, after the tensor.")
    return x.require(*dict.fromkeys(axis for group in groups for axis in group)) if groups else x.axes


def _reduce(call: Call, reducer: Reducer, x: Term, over: Axes) -> Term:
    return call.emit(Reduce(reducer=reducer, over=names_of(over)), x, axes=x.without(*over))


@builtin("sum")
def total(call: Call, x: Term, *axes: Axes) -> Term:
    over = _reduced_axes(x, axes)
    if x.operation == Elementwise(function="multiply"):
        is_shared = all(set(over) <= set(factor.axes) for factor in x.operands)
        # A product that is no larger than one factor is fused into its sum anyway.
        is_outer = not any(_covers(factor, x) for factor in x.operands)
        if is_shared and is_outer:
            return call.emit(Contract(over=names_of(over)), *x.operands, axes=x.without(*over))
    return _reduce(call, "sum", x, over)


def _covers(factor: Term, product: Term) -> bool:
    """Whether a factor is as large as the whole product."""
    return (factor.axes, factor.per_token) == (product.axes, product.per_token) and product.loop != "keys"


@builtin("mean")
def _mean(call: Call, x: Term, *axes: Axes) -> Term:
    over = _reduced_axes(x, axes)
    return apply(call, "true_divide", total(call, x, over), size_of(over))


@builtin("amax")
def _amax(call: Call, x: Term, *axes: Axes) -> Term:
    return _reduce(call, "max", x, _reduced_axes(x, axes))


@builtin("amin")
def _amin(call: Call, x: Term, *axes: Axes) -> Term:
    return _reduce(call, "min", x, _reduced_axes(x, axes))


@builtin("softmax")
def _softmax(call: Call, x: Term, *axes: Axes) -> Term:
    over = _reduced_axes(x, axes)
    powers = apply(call, "exp", apply(call, "subtract", x, _amax(call, x, over)))
    return apply(call, "true_divide", powers, total(call, powers, over))


@builtin("logsumexp")
def _logsumexp(call: Call, x: Term, *axes: Axes) -> Term:
    over = _reduced_axes(x, axes)
    largest = _amax(call, x, over)
    powers = apply(call, "exp", apply(call, "subtract", x, largest))
    return apply(call, "add", largest, apply(call, "log", total(call, powers, over)))


class Top(AlongAxis):
    """The index of the largest element, or with `best` those of the largest few."""

    best: Axis | None

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        others = tuple(operands[0].sizes_without([self.over]))
        scores = operands[0].as_float().arranged([*others, self.over])
        if self.best is None:
            return NamedArray(jnp.argmax(scores, axis=-1).astype(jnp.int32), others)
        return NamedArray(jax.lax.top_k(scores, self.best.size)[1], (*others, self.best.name))


@builtin("top")
def _top(call: Call, x: Term, axis: Axis, best: Axis | None = None) -> Term:
    (axis,) = x.require(axis)
    if best and best.size > axis.size:
        raise ExpressionError(f"top cannot choose {best} out of {axis}. The axis to choose from comes first.")
    return call.emit(Top(over=axis.name, best=best), x, axes=(*x.without(axis), *([best] if best else [])))


class RunningSum(AlongAxis):
    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,) = operands
        return NamedArray(jnp.cumsum(x.array, axis=x.axes.index(self.over)), x.axes)


@builtin("cumsum")
def _cumsum(call: Call, x: Term, axis: Axis) -> Term:
    x.require(axis)
    return call.emit(RunningSum(over=axis.name), x, axes=x.axes)
