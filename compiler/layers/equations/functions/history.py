"""The last few tokens' values, and convolutions over them. Each sequence keeps those values as state."""

import math
from collections.abc import Hashable, Sequence
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of
from tomlm.compiler.layers.equations.functions.linear import MapWeights, fused_parts
from tomlm.compiler.layers.equations.operation import ExtendedFloat, Fusable, Operation, OperationSite, Output, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin
from tomlm.compiler.layers.linear import split
from tomlm.compiler.layers.weight import Part, Slot
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.xla.history import look_back

MAX_REACH = 1024
Gap = Annotated[int, Field(gt=0, le=MAX_REACH)]


def history_need(lags: Sequence[int], channels: int) -> CacheNeed:
    """A ring of each sequence's latest values, with slot `p` in row `p % rows`. To roll back, it only grows longer."""

    def ring(rollback: int) -> tuple[jax.ShapeDtypeStruct]:
        return (jax.ShapeDtypeStruct((max(*lags, 1) + rollback, channels), jnp.float32),)

    return CacheNeed("state", ring(0), with_rollback=ring)


class Past(Operation):
    """Its operand as it was `lags` tokens earlier, or `fill` before the sequence's start."""

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    channels: Axes
    new: Axis | None
    lags: tuple[int, ...]
    fill: ExtendedFloat

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        sizes = site.sharding.sizes_here(self.channels, site.operands[0].cut)
        return (history_need(self.lags, math.prod(sizes.values())),)

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        x, names = run.for_each_token(operands[0]), names_of(self.channels)
        flat, (cache,) = x.as_float().flattened([TOKEN], names), run.caches
        earlier, tails = look_back(flat, self.lags, self.fill, cache.pool[0], cache.block_table[:, 0], run.step.batch)
        run.pools = ((tails,),)
        is_whole = x.array.dtype == jnp.int32 and self.fill.is_integer()
        sizes = {TOKEN: -1} | dict([self.new] if self.new else []) | {name: x.sizes[name] for name in names}
        return NamedArray.of(earlier.astype(jnp.int32) if is_whole else earlier, sizes, x.cut)


def _lags(count: int, gap: int) -> tuple[int, ...]:
    """Oldest first, and ending with the token itself."""
    if (count - 1) * gap > MAX_REACH:
        raise ExpressionError(f"this reaches {(count - 1) * gap:,} tokens back, past {MAX_REACH:,}. Use attend.")
    return tuple(range((count - 1) * gap, -1, -gap))


@builtin("past")
def _past(call: Call, x: Term, axis: Axis | None = None, fill: float = 0.0, gap: Gap = 1) -> Term:
    operation = Past(channels=x.axes, new=axis, lags=_lags(axis.size, gap) if axis else (gap,), fill=fill)
    return call.emit(operation, x, axes=(*x.axes, *([axis] if axis else [])), per_token=True)


class Convolution(Fusable):
    """One depthwise convolution, for all the results of a fused map that are convolved alike."""

    keeps_cache: ClassVar[bool] = True

    lags: tuple[int, ...]
    bias: bool

    def fusion_key(self, operand: Hashable, operands_key: Hashable | None) -> Hashable:
        return operands_key or operand, self.lags, self.bias

    def _parts(self, site: OperationSite) -> tuple[Part, ...]:
        return fused_parts(self.outputs, [site.sharding.row_cut(output.axes) for output in self.outputs])

    def weights(self, site: OperationSite) -> MapWeights:
        return MapWeights(Slot("array", self._parts(site), len(self.lags)), self.bias)

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        channels = sum(site.devices.size_here(part) for part in self._parts(site))
        return (history_need(self.lags, channels),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {"convolution": kernels.describe(kernels.convolution_verdict())}

    def evaluate(self, run: Run, *operands: NamedArray) -> tuple[NamedArray, ...]:
        sharding = run.site.sharding
        cuts = [sharding.row_cut(output.axes) for output in self.outputs]
        columns = [
            run.for_each_token(sharding.recut(operand, cut)).as_float().flattened([TOKEN], names_of(output.axes))
            for operand, output, cut in zip(operands, self.outputs, cuts, strict=True)
        ]
        (cache,) = run.caches
        gap = self.lags[-2] if len(self.lags) > 1 else 1  # The lags end with the gap and then 0.
        y, tails = run.step.devices.kernels.convolve(
            jnp.concatenate(columns, axis=-1),
            run.weights.matrix.get_value(),
            gap,
            cache.pool[0],
            cache.block_table[:, 0],
            run.step.batch,
        )
        run.pools = ((tails,),)
        if self.bias:
            y += run.weights.bias.get_value()[None]
        return tuple(
            NamedArray.of(part, {TOKEN: -1} | sharding.sizes_here(output.axes, cut), cut)
            for part, output, cut in zip(split(y, self._parts(run.site), run.step), self.outputs, cuts, strict=True)
        )


@builtin("conv")
def _conv(call: Call, x: Term, taps: Gap, *, gap: Gap = 1, bias: bool = False, role: str | None = None) -> Term:
    operation = Convolution(outputs=(Output(call.role(role), x.axes),), lags=_lags(taps, gap), bias=bias)
    return call.emit(operation, x, axes=x.axes, per_token=True)
