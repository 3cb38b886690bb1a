"""Calls from a shorthand's equations back to the Python module that runs them, such as to its router."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of
from tomlm.compiler.layers.equations.operation import Operation, Pick, Run
from tomlm.compiler.layers.equations.terms import Call, Term
from tomlm.compiler.plan.graph import Axes


class Callback(Operation):
    """A call of one of `Surroundings.callbacks`."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    name: str
    results: tuple[Axes, ...]

    def evaluate(self, run: Run, *operands: NamedArray) -> tuple[NamedArray, ...]:
        arrays = (
            run.site.sharding.recut(operand, None).flattened([TOKEN], names_of(site.axes))
            for operand, site in zip(operands, run.site.operands, strict=True)
        )
        given = run.surroundings.callbacks[self.name](*arrays)
        return tuple(
            NamedArray.of(array, {TOKEN: -1} | dict(axes))
            for array, axes in zip(given if len(self.results) > 1 else [given], self.results, strict=True)
        )


def call_back(call: Call, name: str, operands: Sequence[Term], results: Mapping[str, Axes]) -> Term | dict[str, Term]:
    """Return the one result, or else a table of them."""
    whole = call.emit(Callback(name=name, results=tuple(results.values())), *operands, axes=())
    picks = {key: call.emit(Pick(result=place), whole, axes=axes) for place, (key, axes) in enumerate(results.items())}
    return picks if len(picks) > 1 else picks["out"]
