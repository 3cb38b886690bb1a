"""Recurrences that a kernel runs: linear attention with a decay, the delta rule, and the selective scan."""

import math
from typing import ClassVar

from jaxtyping import Array

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.functions.elementwise import Elementwise
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.rollback import Rows, recurrent_need, run_recurrence
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch, Pool


class Recur(Operation):
    """Linear attention with a decay, or with a strength the delta rule.

    Its operands are the queries, the keys, the values, the log of the decay, and any strength.
    """

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    heads: Axes
    key: Axis
    value: Axes

    def _cut(self, site: OperationSite) -> Axis | None:
        return site.sharding.cut_of(self.heads)

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        heads = math.prod(site.sharding.sizes_here(self.heads, self._cut(site)).values())
        _, _, _, log_decay, *strength = site.operands
        decays = self.key.size if self.key in log_decay.axes else 1
        key, value = self.key.size, size_of(self.value)
        return (recurrent_need([(heads, key, value)], heads * (key + value + decays + len(strength))),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        prefill, decode = (
            kernels.recurrence_verdict(self.key.size, size_of(self.value), decoding) for decoding in (False, True)
        )
        return {"recurrence in prefill": kernels.describe(prefill), "recurrence in decode": kernels.describe(decode)}

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        sharding, cut, kernels = run.site.sharding, self._cut(run.site), run.step.devices.kernels
        heads = sharding.sizes_here(self.heads, cut)
        q, k, v, *by_head = (run.for_each_token(sharding.recut(x, cut)).as_float().expanded(heads) for x in operands)
        log_decay, *strength = by_head
        channels = [[self.key.name]] if self.key.name in log_decay.axes else []
        inputs = [
            k.flattened([TOKEN], heads, [self.key.name]),
            v.flattened([TOKEN], heads, names_of(self.value)),
            log_decay.flattened([TOKEN], heads, *channels),
            *(each.flattened([TOKEN], heads) for each in strength),
        ]

        def advance(rows: Rows, pool: Pool, pages: Array, batch: Batch) -> tuple[Rows, Pool]:
            q, k, v, log_decay = rows[:4]
            mixed, states = kernels.linear_recurrence(
                q, k, v, log_decay, rows[4] if strength else None, pool[0], pages, batch
            )
            return [mixed], (states,)

        (mixed,) = run_recurrence(run, advance, inputs, [q.flattened([TOKEN], heads, [self.key.name])])
        return NamedArray.of(mixed, {TOKEN: -1} | heads | dict(self.value), cut)


class SelectiveScan(Operation):
    """Mamba's selective scan, in which each element of the state decays at its own rate.

    Its operands are the queries, the keys, the values, and the two factors of the decay's log: steps and rates.
    """

    is_local: ClassVar[bool] = False
    keeps_cache: ClassVar[bool] = True
    shards_itself: ClassVar[bool] = True

    heads: Axes
    key: Axis
    value: Axes

    def _sizes(self, site: OperationSite) -> tuple[dict[str, int], ...]:
        """The axes of the state on one device. A state's columns never mix, so it may be cut along them too."""
        return tuple(site.sharding.sizes_here(axes, site.cut) for axes in (self.heads, (self.key,), self.value))

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        heads, key, value = (math.prod(sizes.values()) for sizes in self._sizes(site))
        return (recurrent_need([(heads, key, value)], heads * (key + 2 * value)),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        return {"selective scan": kernels.describe(kernels.selective_scan_verdict())}

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        site = run.site
        (heads, key, value), tokens = self._sizes(site), {TOKEN: run.step.batch.slots.size}

        def arranged(x: NamedArray, outer: dict[str, int], middle: dict[str, int], inner: dict[str, int]) -> Array:
            whole = site.sharding.recut(x, site.cut).as_float().expanded(outer | middle | inner)
            return whole.flattened(outer, middle, inner)

        q, k, v, steps, rates = operands
        inputs = [arranged(k, tokens, heads, key), *(arranged(x, tokens, heads, value) for x in (v, steps))]
        flat_rates = arranged(rates, heads, key, value)

        def advance(rows: Rows, pool: Pool, pages: Array, batch: Batch) -> tuple[Rows, Pool]:
            q, k, v, steps = rows
            mixed, states = site.devices.kernels.selective_scan(q, k, v, steps, flat_rates, pool[0], pages, batch)
            return [mixed], (states,)

        (mixed,) = run_recurrence(run, advance, inputs, [arranged(q, tokens, heads, key)])
        return NamedArray.of(mixed, tokens | heads | value, site.cut)


def _steps_and_rates(log_decay: Term, key: Axis) -> tuple[Term, Term] | None:
    """The factors of a product in which only the one that is the same for every token has the key's axis."""
    if log_decay.operation != Elementwise(function="multiply"):
        return None
    rates, steps = sorted(log_decay.operands, key=lambda factor: factor.per_token)
    return (steps, rates) if key in rates.axes and key not in steps.axes and not rates.per_token else None


@builtin("recur")
def _recur(call: Call, q: Term, k: Term, v: Term, axis: Axis, log_decay: Term, strength: Term | None = None) -> Term:
    (key,) = joint(q.require(axis), k.require(axis))
    if strength is not None and key in strength.axes:
        raise ExpressionError(f"recur takes one strength for each head, so it cannot have the axis {key}.")
    heads = joint(q.without(key), k.without(key))
    differs_by_column = key not in v.axes and log_decay.without(key, *heads)
    if strength is None and differs_by_column and (factors := _steps_and_rates(log_decay, key)):
        value = joint(v.without(*heads), log_decay.without(key, *heads))
        scan = SelectiveScan(heads=heads, key=key, value=value)
        return call.emit(scan, q, k, v, *factors, axes=(*heads, *value), per_token=True)
    by_head = [log_decay] if strength is None else [log_decay, strength]
    heads = joint(heads, *(each.without(key) for each in by_head))
    value = v.without(*heads)
    return call.emit(Recur(heads=heads, key=key, value=value), q, k, v, *by_head, axes=(*heads, *value), per_token=True)
