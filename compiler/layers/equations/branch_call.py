"""Calls of the built-in branches, such as `attention(x)` and `moe(x, chosen, weights)`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of, size_of
from tomlm.compiler.layers.equations.builder import Builder
from tomlm.compiler.layers.equations.definitions import Instance
from tomlm.compiler.layers.equations.operation import Operation, Run
from tomlm.compiler.layers.equations.terms import Argument, Call, Term, show
from tomlm.core.expressions import ExpressionError


class BranchCall(Operation):
    """A call of one of the layer's other branches, by the name of its instance."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    name: str

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        x, *given = (
            run.for_each_token(run.site.sharding.recut(operand, None)).flattened([TOKEN], names_of(site.axes))
            for operand, site in zip(operands, run.site.operands, strict=True)
        )
        assert run.surroundings.call is not None
        return NamedArray.of(run.surroundings.call(self.name, x, tuple(given)), {TOKEN: -1} | dict(run.site.axes))


def call_branch(
    call: Call, builder: Builder, instance: Instance, positional: Sequence[Argument], keywords: Mapping[str, Argument]
) -> Term:
    """Keyword arguments override keys of the branch's table."""
    table = instance.table
    if not call.definitions.in_layer:
        raise ExpressionError(f"'{table}' is a branch, and only the blocks of a layer can call one.")
    if not positional:
        raise ExpressionError(f"{table} needs its input: write {table}(x).")
    x, *given = (argument.term() for argument in positional)
    if x.names != ("hidden",):
        raise ExpressionError(
            f"{table} takes a tensor with the one axis hidden, but is given {show(x.axes)}. Reduce or take the others."
        )
    plan = call.definitions.branches[table]({key: each.value() for key, each in keywords.items()}, bool(given))
    refuse_residual_keys(table, dict(plan))
    widths = plan.operand_widths
    if [size_of(term.axes) for term in given] != list(widths.values()):
        wanted = "".join(f", {name} of {width} elements" for name, width in widths.items())
        found = "".join(f", {show(term.axes)}" for term in given)
        raise ExpressionError(f"{table} takes x{wanted}, but is given x{found}.")
    name = builder.name(instance)
    builder.branches[name] = plan
    return call.emit(BranchCall(name=name), x, *given, axes=x.axes, per_token=True)


def refuse_residual_keys(table: str, keys: Mapping[str, Any]) -> None:
    """Refuse the keys of a branch that act only where a layer adds it to the residual stream."""
    for key in ("add_norm", "normed_residual"):
        if keys.get(key):
            raise ExpressionError(
                f"'{table}' has {key}, which acts only on an entry of layer.blocks, and would do nothing here. "
                f"Set {key} = false, and write the residual in an equation."
            )
