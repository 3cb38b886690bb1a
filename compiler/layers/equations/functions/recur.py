"""Linear recurrences that a kernel runs in chunks: linear attention with a decay, and the delta rule."""

import math
from typing import ClassVar

from tomlm.compiler.expr.expressions import ExpressionError
from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run, state_need
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint, show
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.kernels.interface import Kernels


class Recur(Operation):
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
        return (state_need((heads, self.key.size, size_of(self.value))),)

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        prefill, decode = (
            kernels.recurrence_verdict(self.key.size, size_of(self.value), decoding) for decoding in (False, True)
        )
        return {"recurrence in prefill": kernels.describe(prefill), "recurrence in decode": kernels.describe(decode)}

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        sharding, cut, cache = run.site.sharding, self._cut(run.site), run.caches[0]
        heads = sharding.sizes_here(self.heads, cut)
        q, k, v, *by_head = (run.for_each_token(sharding.recut(x, cut)).as_float().expanded(heads) for x in operands)
        log_decay, *strength = (x.flattened([TOKEN], heads) for x in by_head)
        mixed, states = run.step.devices.kernels.linear_recurrence(
            q.flattened([TOKEN], heads, [self.key.name]),
            k.flattened([TOKEN], heads, [self.key.name]),
            v.flattened([TOKEN], heads, names_of(self.value)),
            log_decay,
            strength[0] if strength else None,
            cache.pool[0],
            cache.block_table[:, 0],
            run.step.batch,
        )
        run.pools = ((states,),)
        return NamedArray.of(mixed, {TOKEN: -1} | heads | dict(self.value), cut)


@builtin("recur")
def _recur(call: Call, q: Term, k: Term, v: Term, axis: Axis, log_decay: Term, strength: Term | None = None) -> Term:
    (key,) = joint(q.require(axis), k.require(axis))
    by_head = [log_decay] if strength is None else [log_decay, strength]
    if any(key in each.axes for each in by_head):
        raise ExpressionError(f"recur takes one decay and one strength for each head, not {show(log_decay.axes)}.")
    heads = joint(q.without(key), k.without(key), *(each.axes for each in by_head))
    value = v.without(*heads)
    return call.emit(Recur(heads=heads, key=key, value=value), q, k, v, *by_head, axes=(*heads, *value), per_token=True)
