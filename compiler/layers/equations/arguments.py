"""Hand a call's arguments to a built-in function, each read as the function's annotation asks."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tomlm.compiler.layers.equations.terms import BUILTINS, Argument, Call, Term, show
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import ExpressionError

_READERS: dict[Any, Callable[[Argument], Any]] = {
    Argument: lambda argument: argument,
    Term: lambda argument: argument.term(),
    Axis: lambda argument: argument.axis(),
    Axes: lambda argument: argument.axes(),
}


def call_builtin(name: str, call: Call, positional: Sequence[Argument], keywords: Mapping[str, Argument]) -> Any:
    signature = _signature(name)
    parameters = signature.parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for keyword in keywords:
            if keyword not in parameters:
                hint = did_you_mean(keyword, parameters) or f" Write {usage(name)}."
                raise ExpressionError(f"{name} has no argument '{keyword}'.{hint}")
    try:
        bound = signature.bind(*positional, **keywords)
    except TypeError as error:
        raise ExpressionError(f"{name}: {error}. Write {usage(name)}.") from None
    for key, given in bound.arguments.items():
        parameter = parameters[key]
        if parameter.kind is parameter.VAR_POSITIONAL:
            bound.arguments[key] = tuple(_read(each, parameter.annotation, name, key) for each in given)
        elif parameter.kind is parameter.VAR_KEYWORD:
            bound.arguments[key] = {each: _read(given[each], parameter.annotation, name, each) for each in given}
        else:
            bound.arguments[key] = _read(given, parameter.annotation, name, key)
    try:
        return BUILTINS[name](call, *bound.args, **bound.kwargs)
    except ValidationError as error:
        raise ExpressionError(f"{name}: {first_fault(error)}") from None


def usage(name: str) -> str:
    """How the function is called, such as `softmax(x, axis=...)`."""
    words = []
    for each in _signature(name).parameters.values():
        is_many = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        words.append(each.name + ("..." if is_many else "" if each.default is each.empty else "=..."))
    return f"{name}({', '.join(words)})"


def takes_no_arguments(name: str) -> bool:
    return name in BUILTINS and not _signature(name).parameters


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    key = f"'{fault['loc'][-1]}'" if fault["loc"] else "an argument"
    if fault["type"] == "extra_forbidden":
        return f"there is no argument {key}. See the function in the docs' page on equations."
    return f"{key} is not valid: {fault['msg'].removeprefix('Value error, ').rstrip('.')}."


@functools.cache
def _signature(name: str) -> inspect.Signature:
    signature = inspect.signature(BUILTINS[name])
    _call, *parameters = signature.parameters.values()
    return signature.replace(parameters=parameters)


def _read(argument: Argument, annotation: Any, function: str, key: str) -> Any:
    for kind, read in _READERS.items():
        if annotation == kind:
            return read(argument)
        if annotation in (kind | None, typing.Optional[kind]):  # noqa: UP045 - The two spellings are not equal.
            return None if argument.is_null() else read(argument)
    value = argument.value()
    if isinstance(value, Term):
        raise ExpressionError(f"{function}: '{key}' must be a constant, but is a tensor with axes {show(value.axes)}.")
    try:
        return _validator(annotation)(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should be", "expected")
        raise ExpressionError(f"{function}: '{key}' is {value!r}: {reason}.") from None


@functools.cache
def _validator(annotation: Any) -> Callable[[Any], Any]:
    return TypeAdapter(annotation).validate_python
