"""Operators, and the functions that work on each element alone. Operands broadcast by name."""

import ast
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from pydantic import AfterValidator

from tomlm.compiler.expr import formulas
from tomlm.compiler.layers.equations.arrays import NamedArray, joint_axes
from tomlm.compiler.layers.equations.operation import Operation, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint
from tomlm.core.expressions import ExpressionError

OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: function for name, function in formulas.UNARY.items() if name not in ("softmax", "abs")},
    "ceil": jnp.ceil,
    "cos": jnp.cos,
    "erf": jax.lax.erf,
    "log2": jnp.log2,
    "logsigmoid": jax.nn.log_sigmoid,
    "round": jnp.round,
    "rsqrt": jax.lax.rsqrt,
    "sin": jnp.sin,
}
"""Functions of one argument, which is first made a float."""
OF_NUMBERS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: jnp.abs(x),
    "clip": lambda x, low, high: jnp.clip(x, low, high),
    "float": lambda x: x.astype(jnp.float32),
    "int": lambda x: x.astype(jnp.int32),
    "logaddexp": lambda a, b: jnp.logaddexp(a, b),
    "max": lambda a, b: jnp.maximum(a, b),
    "min": lambda a, b: jnp.minimum(a, b),
    "sign": lambda x: jnp.sign(x),
    "square": lambda x: x * x,
    "where": lambda test, a, b: jnp.where(test != 0, a, b),
}
"""Functions under which whole numbers stay whole. Equations see these names of their arguments."""
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: jnp.add,
    ast.Sub: jnp.subtract,
    ast.Mult: jnp.multiply,
    ast.Div: jnp.true_divide,
    ast.FloorDiv: jnp.floor_divide,
    ast.Mod: jnp.remainder,
    ast.Pow: jnp.float_power,
    ast.USub: jnp.negative,
    ast.Not: jnp.logical_not,
    ast.And: jnp.logical_and,
    ast.Or: jnp.logical_or,
    ast.Eq: jnp.equal,
    ast.NotEq: jnp.not_equal,
    ast.Lt: jnp.less,
    ast.LtE: jnp.less_equal,
    ast.Gt: jnp.greater,
    ast.GtE: jnp.greater_equal,
}
_ALL = OF_FLOATS | OF_NUMBERS | {function.__name__: function for function in OPERATORS.values()}


def _known(function: str) -> str:
    if function not in _ALL:
        raise ValueError(f"there is no function '{function}'")
    return function


class Elementwise(Operation):
    """A function or an operator, applied to each element."""

    function: Annotated[str, AfterValidator(_known)]

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        axes = joint_axes(operands)
        arrays = [operand.arranged(axes) for operand in operands]
        arrays = [x if x.dtype == jnp.int32 and self.function not in OF_FLOATS else x.astype("float32") for x in arrays]
        result = _ALL[self.function](*arrays)
        return NamedArray(result.astype(jnp.int32) if result.dtype == bool else result, axes)  # True counts as 1.


def apply(call: Call, function: str, *operands: Any) -> Term:
    terms = [call.as_term(operand) for operand in operands]
    return call.emit(Elementwise(function=function), *terms, axes=joint(*(term.axes for term in terms)))


def operate(call: Call, op: ast.AST, *operands: Any) -> Term:
    if type(op) not in OPERATORS:
        raise ExpressionError("`in` takes constants. For a tensor, join comparisons with `or`.")
    if isinstance(op, ast.Pow) and not isinstance(operands[1], Term) and operands[1] == 2:
        return apply(call, "square", operands[0])
    return apply(call, OPERATORS[type(op)].__name__, *operands)


def _register(name: str, arguments: list[str]) -> None:
    def function(call: Call, *operands: Term) -> Term:
        return apply(call, name, *operands)

    kind = inspect.Parameter.POSITIONAL_ONLY
    parameters = [inspect.Parameter(argument, kind, annotation=Term) for argument in ["call", *arguments]]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    builtin(name)(function)


for _name in OF_FLOATS:
    _register(_name, ["x"])
for _name, _function in OF_NUMBERS.items():
    _register(_name, list(inspect.signature(_function).parameters))

Narrow = Literal["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


class RoundTo(Operation):
    """Each element rounded to the nearest value of a narrow float type. The result is still float32."""

    dtype: Narrow

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        # The arithmetic is written out, since XLA may drop a cast there and back, and not every card has each type.
        info, x = jnp.finfo(self.dtype), operands[0].array.astype(jnp.float32)  # type: ignore[no-untyped-call]
        _, exponent = jnp.frexp(x)
        spacing = jnp.maximum(exponent - 1, info.minexp) - info.nmant
        rounded = jnp.ldexp(jnp.round(jnp.ldexp(x, -spacing)), spacing)
        return NamedArray(jnp.clip(rounded, float(info.min), float(info.max)), operands[0].axes)


@builtin("cast")
def _cast(call: Call, x: Term, dtype: Narrow) -> Term:
    return call.emit(RoundTo(dtype=dtype), x, axes=x.axes)
