"""The expression language: a small, bounded part of Python's syntax, interpreted here and never run by Python."""

import ast
import functools
import math
import operator
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tomlm.core.errors import did_you_mean

MAX_LENGTH = 2_000
MAX_DEPTH = 40
MAX_ITEMS = 100_000
MAX_STEPS = 3_000_000
MAX_INTEGER = 2**63

Lookup = Callable[[str], Any]
"""A function from a name to its value."""


class ExpressionError(ValueError):
    """An expression cannot be parsed or evaluated. The caller adds the place where it is written."""


def _get(container: Any, key: Any, default: Any = None) -> Any:
    if isinstance(container, list) and isinstance(key, int):
        return container[key] if -len(container) <= key < len(container) else default
    return container.get(key, default) if isinstance(container, dict) else default


def _every(period: int, index: int) -> bool:
    """Tell whether `index`, counted from 0, ends a period: with a period of 4, layers 3, 7, 11 and so on do."""
    return (index + 1) % period == 0


def _cycle(period: int, usual: Any, last: Any) -> list[Any]:
    """Return one period of a layer pattern: `period` items, all `usual` but for the `last`."""
    _limit_items(period)
    return [usual] * (period - 1) + [last]


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _is_prime(number: int) -> bool:
    """The Miller-Rabin test, with bases that make it exact below 2**32."""
    if number >= 2**32:
        raise OverflowError("is_prime takes numbers below 2**32")
    if number < 3 or number % 2 == 0:
        return number == 2
    twos = ((number - 1) & (1 - number)).bit_length() - 1
    for base in (2, 7, 61):
        powers = [pow(base, (number - 1) >> halvings, number) for halvings in range(1, twos + 1)]
        if base != number and powers[-1] != 1 and number - 1 not in powers:
            return False
    return True


def _range(*bounds: int) -> list[int]:
    _limit_items(len(range(*bounds)))
    return list(range(*bounds))


# These two hide the second argument of Python's own, with which a call could do unbounded work.
def _round(number: float) -> int:
    return round(number)


def _sum(numbers: list[float]) -> float:
    return sum(numbers)


CONSTANTS = {"true": True, "false": False, "null": None, "pi": math.pi}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "all": all,
    "any": any,
    "bool": bool,
    "ceil": math.ceil,
    "cycle": _cycle,
    "every": _every,
    "exp": math.exp,
    "float": float,
    "floor": math.floor,
    "get": _get,
    "int": int,
    "is_list": lambda value: isinstance(value, list),
    "is_prime": _is_prime,
    "len": len,
    "log": math.log,
    "max": max,
    "min": min,
    "normal_quantile": statistics.NormalDist().inv_cdf,
    "range": _range,
    "round": _round,
    "round_up": _round_up,
    "sqrt": math.sqrt,
    "sum": _sum,
}
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_SYNTAX = (
    *OPERATORS,
    *(ast.And, ast.Attribute, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.IfExp, ast.List),
    *(ast.ListComp, ast.Load, ast.Name, ast.Or, ast.Store, ast.Subscript, ast.UnaryOp, ast.comprehension),
)


@functools.lru_cache(maxsize=4096)
def parse(text: str, keywords: bool = False) -> ast.expr:
    """Parse an expression, and refuse any syntax that is not part of the language. Equations have `keywords`."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"it is longer than {MAX_LENGTH:,} characters. Name parts of it in [let].")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(f"({text}\n)", mode="eval").body  # In brackets, it may span lines.
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ExpressionError(f"`{text}` is not a valid expression ({getattr(error, 'msg', error)}).") from None
    _check_syntax(tree, text, MAX_DEPTH, keywords)
    return tree


def _check_syntax(node: ast.AST, text: str, depth: int, keywords: bool) -> None:
    if depth == 0:
        raise ExpressionError(f"it is nested more than {MAX_DEPTH} deep. Name parts of it in [let].")
    if keywords and isinstance(node, ast.MatMult):
        raise ExpressionError(
            f"equations have no `@`, as in `{text}`, since axes have no order. Write sum(a * b, axis)."
        )
    is_odd_literal = isinstance(node, ast.Constant) and type(node.value) not in (int, float, str)
    is_keyword = keywords and isinstance(node, ast.keyword) and node.arg is not None
    if is_odd_literal or not (is_keyword or isinstance(node, _SYNTAX)):
        what = ast.unparse(node) or type(node).__name__
        repair = f"Write {_PYTHON_CONSTANTS[what]}." if what in _PYTHON_CONSTANTS else "See the spec reference."
        raise ExpressionError(f"`{what}` in `{text}` is not part of the expression language. {repair}")
    for child in ast.iter_child_nodes(node):
        _check_syntax(child, text, depth - 1, keywords)


def free_names(node: ast.expr) -> set[str]:
    """Return the names that an expression looks up: not functions, constants or a comprehension's variable."""
    nodes = list(ast.walk(node))
    called = {id(call.func) for call in nodes if isinstance(call, ast.Call)}
    names = [name for name in nodes if isinstance(name, ast.Name) and id(name) not in called]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - bound - CONSTANTS.keys()


def called_names(node: ast.expr) -> set[str]:
    return {call.func.id for call in ast.walk(node) if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)}


def _limit_items(count: int) -> None:
    if count > MAX_ITEMS:
        raise ExpressionError(f"it makes a list or string of more than {MAX_ITEMS:,} items.")


class Evaluator:
    """Evaluates expressions under one budget of steps, which bounds the cost of a whole spec."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> None:
        self._functions = functions
        self._steps = 0

    def __call__(self, node: ast.expr, lookup: Lookup) -> Any:
        self.spend(1)
        try:
            value = self._evaluate(node, lookup)
        except ExpressionError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            cause = str(error).replace("'NoneType'", "null")
            raise ExpressionError(f"`{ast.unparse(node)}` fails: {cause}. Check the values it reads.") from None
        if isinstance(value, complex) or (isinstance(value, int) and abs(value) > MAX_INTEGER):
            raise ExpressionError(f"`{ast.unparse(node)}` is out of range.")
        return value

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ExpressionError(f"the spec's expressions take more than {MAX_STEPS:,} steps. Simplify them.")

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Call a function, and charge for every item that it might visit, so that nested lists cannot hide work."""
        pending = [] if function is _get else list(operands)  # It visits one item, however large the config is.
        while pending:
            value = pending.pop()
            if isinstance(value, list | dict | str):
                self.spend(len(value))
            if isinstance(value, dict):
                pending.extend(value.values())
            elif isinstance(value, list):
                pending.extend(value)
        result = function(*operands)
        self.spend(len(result) if isinstance(result, list | str) else 0)
        return result

    def _evaluate(self, node: ast.expr, lookup: Lookup) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return CONSTANTS[name] if name in CONSTANTS else lookup(name)
            case ast.List(items):
                return [self(item, lookup) for item in items]
            case ast.UnaryOp(op, operand):
                return OPERATORS[type(op)](self(operand, lookup))
            case ast.BinOp(left, op, right):
                return self._arithmetic(op, self(left, lookup), self(right, lookup))
            case ast.BoolOp(op, operands):
                decisive = isinstance(op, ast.Or)  # `or` stops at the first true operand, `and` at the first false.
                for operand in operands:
                    value = self(operand, lookup)
                    if bool(value) == decisive:
                        break
                return value
            case ast.Compare(first, [op], [second]):
                return self._apply(OPERATORS[type(op)], self(first, lookup), self(second, lookup))
            case ast.Compare(first, ops, rest):  # A chain, such as `a <= b < c`.
                links = zip([first, *rest], ops, rest, strict=False)
                return all(self(ast.Compare(left, [op], [right]), lookup) for left, op, right in links)
            case ast.IfExp(test, then, otherwise):
                return self(then if self(test, lookup) else otherwise, lookup)
            case ast.Subscript(container, index):
                return self(container, lookup)[self(index, lookup)]
            case ast.Attribute(container, key):
                table = self(container, lookup)
                if not isinstance(table, dict) or key not in table:
                    hint = did_you_mean(key, table) if isinstance(table, dict) else ""
                    raise ExpressionError(f"`{ast.unparse(container)}` has no key '{key}'.{hint}")
                return table[key]
            case ast.Call(ast.Name(name), arguments):
                if name not in self._functions:
                    raise ExpressionError(f"there is no function '{name}'.{did_you_mean(name, self._functions)}")
                return self._apply(self._functions[name], *(self(argument, lookup) for argument in arguments))
            case ast.ListComp(element, [ast.comprehension(ast.Name(variable), source, conditions, is_async=0)]):
                scopes = (with_variable(lookup, variable, item) for item in self(source, lookup))
                return [self(element, scope) for scope in scopes if all(self(test, scope) for test in conditions)]
        raise ExpressionError(f"`{ast.unparse(node)}` is not part of the expression language. See the spec reference.")

    def _arithmetic(self, op: ast.operator, left: Any, right: Any) -> Any:
        """Apply an operator, but first refuse the cases whose result could be too large to compute."""
        if isinstance(op, ast.Mod) and isinstance(left, str):
            raise TypeError("% takes numbers")
        if isinstance(op, ast.Pow) and isinstance(left, int) and isinstance(right, int) and right > 64:
            raise OverflowError("the power is too large")
        for items, times in ((left, right), (right, left)):
            if isinstance(op, ast.Mult) and isinstance(items, list | str) and isinstance(times, int):
                _limit_items(len(items) * times)
        return self._apply(OPERATORS[type(op)], left, right)


def with_variable(lookup: Lookup, variable: str, value: Any) -> Lookup:
    return lambda name: value if name == variable else lookup(name)
