"""Weights that equations read as values: bare arrays, and rows of tables."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp

from tomlm.compiler.layers.embedding import VocabTable
from tomlm.compiler.layers.equations.arrays import NamedArray, size_of
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.sharding import units_of
from tomlm.compiler.layers.equations.terms import Call, Term, builtin
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.base import Size
from tomlm.compiler.plan.graph import Axes
from tomlm.core.expressions import ExpressionError


def part_of(role: str, rows: Axes, units: int) -> Part:
    """The rows of a weight. A checkpoint may hold a tensor for each index of their first axis."""
    return Part(role, size_of(rows), units, pieces=rows[0].size if rows else 1)


class BareWeight(Operation):
    """A whole weight, as a value."""

    shards_itself: ClassVar[bool] = True

    role: str
    rows: Axes
    columns: Axes
    exact: bool

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,)

    def weights(self, site: OperationSite) -> Weight:
        part = part_of(self.role, self.rows, units_of(site.sharding.row_cut(self.rows, site.axes)))
        slot = Slot("array" if self.exact else "operand", (part,), size_of(self.columns) if self.columns else 0)
        return Weight(dataclasses.replace(slot, is_adapted_operand=self._takes_adapters(site)))

    def _takes_adapters(self, site: OperationSite) -> bool:
        """Whether it is a matrix, and all that read it are products that can add its update."""
        return not self.exact and bool(self.columns) and all(map(_adds_update, site.readers))

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        cut = run.site.sharding.row_cut(self.rows, run.site.axes)
        sizes = run.site.sharding.sizes_here((*self.rows, *self.columns), cut)
        return NamedArray.of(run.weights.get_value(), sizes, cut)


def _adds_update(reader: OperationSite) -> bool:
    weights = sum(isinstance(operand.operation, BareWeight) for operand in reader.operands)
    return reader.operation.adapts_weights and weights == 1 and not reader.graph.instructions[reader.index].deferred


@builtin("weight")
def _weight(call: Call, role: str, *axes: Axes, exact: bool = True) -> Term:
    columns = axes[-1] if len(axes) > 1 else ()
    rows = tuple(axis for group in (axes[:-1] if len(axes) > 1 else axes) for axis in group)
    return call.emit(BareWeight(role=call.role(role), rows=rows, columns=columns, exact=exact), axes=(*rows, *columns))


class TableRows(Operation):
    """The rows of a stored table at the ids that its operand holds."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    role: str
    rows: Size
    pieces: Size = 1
    columns: Axes
    exact: bool

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,)

    def weights(self, site: OperationSite) -> Weight | VocabTable:
        if self.exact:
            return Weight(Slot("array", (Part(self.role, self.rows, pieces=self.pieces),), size_of(self.columns)))
        return VocabTable(self.role, self.rows, size_of(self.columns), site.devices, self.pieces)

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        ids = run.site.sharding.recut(operands[0], None)
        places = jnp.clip(ids.array.astype(jnp.int32).ravel(), 0, self.rows - 1)
        rows = run.weights.get_value()[places] if self.exact else run.weights.embed(places, run.step.devices)
        return NamedArray.of(rows, ids.sizes | dict(self.columns))


@builtin("lookup")
def _lookup(
    call: Call, role: str, ids: Term, *axes: Axes, rows: Size | None = None, pieces: Size = 1, exact: bool = False
) -> Term:
    columns = tuple(axis for group in axes for axis in group)
    if rows is None and "vocab" not in call.definitions.axes:
        raise ExpressionError("lookup needs rows=..., the number of rows in its table.")
    rows = rows or call.definitions.value(call.definitions.axes["vocab"].value)
    if rows % pieces:
        raise ExpressionError(
            f"a table's pieces must be equal in size, and {rows:,} rows do not divide into {pieces}. If the checkpoint "
            "has unequal ones, save the table as one tensor, and set the number of pieces to 1."
        )
    operation = TableRows(role=call.role(role), rows=rows, pieces=pieces, columns=columns, exact=exact)
    return call.emit(operation, ids, axes=(*ids.axes, *columns))
