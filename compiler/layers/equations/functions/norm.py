"""Norms over named axes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tomlm.compiler.layers.branch import BRANCH_ROLES
from tomlm.compiler.layers.equations.arrays import NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.sharding import units_of
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, show
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.plan.base import Norm, Size
from tomlm.compiler.plan.graph import Axes
from tomlm.core.expressions import ExpressionError


class Normalize(Operation):
    """An RMS norm or a layer norm, with any gain and bias."""

    shards_itself: ClassVar[bool] = True

    role: str | None
    """None if it has neither gain nor bias."""
    norm: Norm
    gain_axes: Axes
    span: Size
    """How many neighbouring elements of `gain_axes` are normalised together."""

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,) if self.role else ()

    def weights(self, site: OperationSite) -> NormModule:
        units = units_of(site.sharding.row_cut(self.gain_axes, site.axes))
        return NormModule(self.norm, self.role or "", size_of(self.gain_axes), span=self.span, units=units)

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,), names = operands, names_of(self.gain_axes)
        if x.cut in self.gain_axes[1:]:
            x = run.site.sharding.recut(x, None)
        others = x.sizes_without(names)
        module = run.weights or self.weights(run.site)
        is_by_head = len(others) > 1 and not run.site.graph.instructions[run.site.index].deferred
        normed = (module.once if is_by_head else module)(x.as_float().flattened(others, names), run.step)
        return NamedArray.of(normed, others | {name: x.sizes[name] for name in names}, x.cut)


def _normalize(call: Call, x: Term, role: str, gain_axes: Axes, span: int, keys: Mapping[str, Any]) -> Term:
    norm = Norm.model_validate({**call.definitions.norm, **keys})
    has_weights = norm.gain != "none" or norm.bias
    return call.emit(
        Normalize(role=role if has_weights else None, norm=norm, gain_axes=gain_axes, span=span), x, axes=x.axes
    )


@builtin("norm")
def _norm(
    call: Call, x: Term, *axes: Axes, per: Axes = (), groups: Size = 1, role: str | None = None, **keys: Any
) -> Term:
    if not axes and len(x.without(*per)) != 1:
        raise ExpressionError(f"say which of the axes {show(x.axes)} to normalise over, after the tensor.")
    over = x.require(*(axis for group in axes for axis in group)) if axes else x.without(*per)
    gain_axes = (*x.require(*per), *over)
    if size_of(over) % groups or len(set(gain_axes)) < len(gain_axes):
        raise ExpressionError(f"norm needs distinct axes, which {groups} groups divide, but has {show(gain_axes)}.")
    term = _normalize(call, x, call.role(role, "_norm"), gain_axes, size_of(over) // groups, keys)
    if not role and any(each.rpartition(".")[2] in BRANCH_ROLES for each in term.operation.roles):
        raise ExpressionError(f"the role {call.role(role, '_norm')} is a branch's own. Name this one with role='...'.")
    return term


def branch_norm(call: Call, x: Term, which: str, branch_keys: Mapping[str, Any]) -> Term:
    """Apply a called block's `pre_norm` or `post_norm`, if it has one."""
    if not (stated := branch_keys.get(which)):
        return x
    hidden = tuple(axis for axis in x.axes if axis.name == "hidden")
    if not hidden:
        raise ExpressionError(f"{which} works on the axis hidden, but the tensor has {show(x.axes)}. Use norm(...).")
    return _normalize(call, x, call.role(which), hidden, hidden[0].size, stated if isinstance(stated, dict) else {})
