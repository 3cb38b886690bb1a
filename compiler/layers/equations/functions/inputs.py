"""Where values come from, other than weights: a block's inputs, carried values, the token, and numbers."""

import math
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np

from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray
from tomlm.compiler.layers.equations.operation import ExtendedFloat, Operation, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError


class BlockInput(Operation):
    """One of the block's inputs, whose elements lie in this `order` of axes."""

    is_local: ClassVar[bool] = False

    name: str
    order: Axes

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        return NamedArray.of(run.inputs[self.name], {TOKEN: -1} | dict(self.order))


def block_input(call: Call, name: str, axes: Axes) -> Term:
    return call.emit(BlockInput(name=name, order=axes), axes=axes, per_token=True)


class Carried(Operation):
    """A value that an earlier block handed on with `next.NAME`."""

    is_local: ClassVar[bool] = False

    name: str

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        return NamedArray.of(run.surroundings.carry[self.name], {TOKEN: -1} | dict(run.site.axes))


class TokenFact(Operation):
    """Each token's id, or its position."""

    is_local: ClassVar[bool] = False

    fact: Literal["token", "position"]

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        values = run.step.tokens if self.fact == "token" else run.step.batch.positions
        assert values is not None
        return NamedArray(values, (TOKEN,))


def _token_fact(call: Call, fact: Literal["token", "position"]) -> Term:
    if not call.definitions.has_tokens:
        raise ExpressionError(f"`{fact}` is not known after the head. Read it in model.leave.")
    return call.emit(TokenFact(fact=fact), axes=(), per_token=True)


@builtin("token")
def _token(call: Call) -> Term:
    return _token_fact(call, "token")


@builtin("position")
def _position(call: Call) -> Term:
    return _token_fact(call, "position")


@builtin("inf")
def _infinity(call: Call) -> float:
    return math.inf


class Numbers(Operation):
    """A number, or with an axis a list of them."""

    values: tuple[ExtendedFloat, ...]
    whole: bool

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        with np.errstate(over="ignore"):
            values = np.array(self.values, np.float64).astype(np.int32 if self.whole else np.float32)
        return NamedArray.of(jnp.asarray(values), dict(run.site.axes))


def _numbers(call: Call, values: list[Any], axes: Axes) -> Term:
    call.definitions.evaluator.spend(len(values))
    for value in values:
        if not isinstance(value, int | float):
            hint = " For a list of numbers, write vector(list, axis)." if isinstance(value, list) else ""
            shown = "null" if value is None else repr(value)[:80]
            raise ExpressionError(f"expected a tensor or a number, not {shown}.{hint}")
    whole = all(isinstance(value, int) and abs(value) < 2**31 for value in values)
    return call.emit(Numbers(values=tuple(map(float, values)), whole=whole), axes=axes)


def number(call: Call, value: Any) -> Term:
    return _numbers(call, [value], ())


@builtin("vector")
def _vector(call: Call, numbers: list[Any], axis: Axis) -> Term:
    if len(numbers) != axis.size:
        raise ExpressionError(f"vector is given {len(numbers)} numbers for the axis {axis}.")
    return _numbers(call, numbers, (axis,))


class Count(Operation):
    """The numbers from 0 up, along one axis."""

    def evaluate(self, run: Run, *operands: Any) -> NamedArray:
        (axis,) = run.site.axes
        return NamedArray(jnp.arange(axis.size, dtype=jnp.int32), (axis.name,))


@builtin("index")
def index(call: Call, axis: Axis) -> Term:
    return call.emit(Count(), axes=(axis,))


@builtin("size")
def _size(call: Call, *axes: Axes) -> int:
    return math.prod(axis.size for group in axes for axis in group)
