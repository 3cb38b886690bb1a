"""Elementwise formulas: expressions that are traced into the graph, such as `x * sigmoid(1.702 * x)`."""

import ast
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.expressions import Evaluator, ExpressionError, free_names, parse

_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
UNARY: dict[str, Callable[..., Any]] = {
    "abs": jnp.abs,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "floor": jnp.floor,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # jax.nn.gelu uses erfc, which is much slower.
    "gelu_tanh": _gelu_tanh,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softmax": lambda x: jax.nn.softmax(x, axis=-1),
    "softplus": jax.nn.softplus,
    "sqrt": jnp.sqrt,
    "tanh": jnp.tanh,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **UNARY,
    "clip": jnp.clip,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "where": jnp.where,
}
SPELLINGS = {
    "gelu_fast": "gelu_tanh(x)",
    "gelu_new": "gelu_tanh(x)",
    "gelu_python": "gelu(x)",
    "gelu_pytorch_tanh": "gelu_tanh(x)",
    "linear": "x",
    "mish": "x * tanh(softplus(x))",
    "quick_gelu": "x * sigmoid(1.702 * x)",
    "swish": "silu(x)",
}
"""Other names that configs give activations, and the formula for each."""


def close(text: str, variables: Collection[str], evaluate: Callable[[ast.expr], Any]) -> str:
    """Return the formula with each piece that reads no variable replaced by its number.

    A function's bare name stands for its call on `x`.
    """
    if "x" in variables:
        text = f"{text}(x)" if text in UNARY else SPELLINGS.get(text, text)
    tree = parse(text)

    def is_constant(node: ast.expr) -> bool:
        return free_names(node).isdisjoint(variables)

    if isinstance(tree, ast.Name) and is_constant(tree):
        hint = did_you_mean(text, [*UNARY, *SPELLINGS])
        raise ExpressionError(f"'{text}' is not a known function.{hint} Or write a formula of {', '.join(variables)}.")

    def fold(node: ast.expr) -> ast.expr:
        if is_constant(node):
            value = evaluate(node)
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ExpressionError(f"`{ast.unparse(node)}` must be a finite number, but is {value!r}.")
            return _literal(value)
        match node:
            case ast.Name():
                return node
            case ast.IfExp(test, then, otherwise) if is_constant(test):
                return fold(then if evaluate(test) else otherwise)
            case ast.UnaryOp(ast.USub() as op, operand):
                return ast.UnaryOp(op, fold(operand))
            case ast.BinOp(left, op, right):
                return ast.BinOp(fold(left), op, fold(right))
            case ast.Compare(left, [op], [right]):
                return ast.Compare(fold(left), [op], [fold(right)])
            case ast.Call(ast.Name() as function, arguments):
                return ast.Call(function, [fold(argument) for argument in arguments], [])
        raise ExpressionError(f"`{ast.unparse(node)}` is not elementwise. To choose by value, use where(test, a, b).")

    closed = ast.unparse(fold(tree))
    _check_traces(closed, tuple(variables))
    return closed


def _literal(number: float) -> ast.expr:
    """Write a number as the parser would read it back: true is 1, and a minus sign is an operator."""
    magnitude = ast.Constant(abs(number))
    return ast.UnaryOp(ast.USub(), magnitude) if number < 0 else magnitude


@functools.lru_cache(maxsize=1024)
def _check_traces(formula: str, variables: tuple[str, ...]) -> None:
    """Trace the formula once, so that a fault in it shows while its place in the spec is still known."""
    values = dict.fromkeys(variables, jax.ShapeDtypeStruct((1,), jnp.float32))
    jax.eval_shape(lambda traced: apply(formula, **traced), values)


def check_can_be_shared(formula: str, tp: int) -> None:
    """Refuse a formula that reads a whole row, where each of `tp` devices would hold only a part of the row."""
    if tp > 1 and "softmax(" in formula:
        raise TomlmError(
            f"--tp {tp} would share out the channels that `{formula}` reads together. "
            "Leave out --tp, or write this layer as a block of equations."
        )


def apply(formula: str, **variables: Array) -> Array:
    """Evaluate a closed formula in float32."""
    shape = jnp.broadcast_shapes(*(value.shape for value in variables.values()))
    values = {
        name: jax.lax.broadcast_to_rank(value.astype(jnp.float32), len(shape)) for name, value in variables.items()
    }
    # The language lets a comparison count as 0 or 1, and a constant too large for float32 is infinite.
    with jax.numpy_dtype_promotion("standard"), np.errstate(over="ignore"):
        result = Evaluator(FUNCTIONS)(parse(formula), values.__getitem__)
        return jnp.broadcast_to(result, shape).astype(jnp.float32)
