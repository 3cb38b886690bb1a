"""Elementwise formulas: expressions that are traced into the graph, such as `x * sigmoid(1.702 * x)`."""

import ast
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tomlm.compiler.expr.expressions import Evaluator, ExpressionError, free_names, parse
from tomlm.core.errors import did_you_mean

_gelu_tanh = functools.partial(jax.nn.gelu, approximate=True)
UNARY: dict[str, Callable[..., Any]] = {
    "abs": jnp.abs,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "floor": jnp.floor,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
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
"""What configs call activations."""


def close(text: str, variables: Collection[str], evaluate: Callable[[ast.expr], Any]) -> str:
    """The formula with each part that reads no variable replaced by its number. A function's name stands for a call."""
    if "x" in variables:
        text = f"{text}(x)" if text in UNARY else SPELLINGS.get(text, text)
    tree = parse(text)
    if not free_names(tree) & set(variables) and isinstance(tree, ast.Name):
        hint = did_you_mean(text, [*UNARY, *SPELLINGS])
        raise ExpressionError(f"'{text}' is not a known function.{hint} Or write a formula of {', '.join(variables)}.")

    def fold(node: ast.expr) -> ast.expr:
        if not free_names(node) & set(variables):
            value = evaluate(node)
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ExpressionError(f"`{ast.unparse(node)}` must be a finite number, but is {value!r}.")
            number = ast.Constant(abs(value) * 1)
            return ast.UnaryOp(ast.USub(), number) if value < 0 else number
        match node:
            case ast.Name():
                return node
            case ast.IfExp(test, then, otherwise) if not free_names(test) & set(variables):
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


@functools.lru_cache(maxsize=1024)
def _check_traces(formula: str, variables: tuple[str, ...]) -> None:
    values = dict.fromkeys(variables, jax.ShapeDtypeStruct((1,), jnp.float32))
    jax.eval_shape(lambda traced: apply(formula, **traced), values)


def apply(formula: str, **variables: Array) -> Array:
    """Evaluate a closed formula in float32."""
    values = {name: value.astype(jnp.float32) for name, value in variables.items()}
    shape = jnp.broadcast_shapes(*(value.shape for value in values.values()))
    return jnp.broadcast_to(Evaluator(FUNCTIONS)(parse(formula), values.__getitem__), shape).astype(jnp.float32)
