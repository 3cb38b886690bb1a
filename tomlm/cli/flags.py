"""Flags, made from the classes that declare options."""

import dataclasses
import functools
import inspect
import itertools
import json
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json
from tomlm.core.options import Options

Command = Callable[..., None]

_MAY_STAND_ALONE = ("--calibrate",)
_NO_VALUE = "\0"
"""No argument of a process can hold this."""


@dataclasses.dataclass(frozen=True)
class Flag:
    """One option as it is typed on the command line."""

    option: str
    name: str
    help: str
    metavar: str | None
    type: Any
    """The type that Typer parses."""
    read: Callable[[Any], Any] = lambda parsed: parsed
    """Turns what Typer parsed into the option's value."""
    hidden: bool = False

    @property
    def default(self) -> bool | None:
        """What Typer gives if the flag is left out."""
        return False if self.type is bool else None

    def parameter(self, panel: str) -> inspect.Parameter:
        shown = typer.Option(
            self.name,
            help=self.help,
            metavar=self.metavar,
            rich_help_panel=panel,
            show_default=False,
            hidden=self.hidden,
        )
        parsed = bool if self.type is bool else self.type | None
        return inspect.Parameter(
            self.option, inspect.Parameter.KEYWORD_ONLY, default=self.default, annotation=Annotated[parsed, shown]
        )


def flags_of(options: type[Options]) -> list[Flag]:
    """A flag for each option. One that holds a tuple or a dict repeats, once for each item."""
    hints, flags = typing.get_type_hints(options), []
    for option, shown in options.presentations().items():
        if shown.python_only:
            continue
        name = shown.flag or _flag_name(option)
        also = f" Also called {', '.join(map(_flag_name, shown.other_names))}." if shown.other_names else ""
        single = functools.partial(Flag, option, name, f"{shown.help}{also}", shown.metavar)
        repeating = functools.partial(Flag, option, name, f"{shown.help} Repeatable.{also}", shown.metavar, list[str])
        kind = _main_type(hints[option])
        if option in _SPELT_OTHERWISE:
            flags.append(single(*_SPELT_OTHERWISE[option]))
        elif shown.metavar == "SIZE":  # It is a number once its unit is read.
            flags.append(single(str))
        elif kind is tuple:
            flags.append(repeating())
        elif kind is dict:
            flags.append(repeating(functools.partial(parse_pairs, name)))
        else:
            flags.append(single(kind if kind in (bool, int, float, Path) else str))
    return flags


def with_flags(options: type[Options], parameter: str, panel: str) -> Callable[[Command], Command]:
    """Give a command a flag for each of these options. It gets them checked, as one object, in `parameter`."""
    flags, shown = flags_of(options), options.presentations()
    # The help names these beside their option. In its column of flags they would leave no room for the text.
    flags += [
        dataclasses.replace(flag, option=other, name=_flag_name(other), hidden=True)
        for flag in flags
        for other in shown[flag.option].other_names
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def extended(**arguments: Any) -> None:
            given = {}
            for flag in flags:
                if (parsed := arguments.pop(flag.option)) is not flag.default:
                    given[flag.option] = flag.read(parsed)
            command(**arguments, **{parameter: options.parse(**given)})

        # Typer reads a command's flags from its signature.
        own = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own] + [flag.parameter(panel) for flag in flags]
        extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        extended.__annotations__ = {each.name: each.annotation for each in parameters}
        return extended

    return decorate


class CommandWithOptionalValues(TyperCommand):
    """Typer has no flags whose value may be left out, so those that go without one are given a stand-in."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.params if isinstance(each, TyperOption))
        take_values = {name for option in options if not option.is_flag for name in option.opts}
        filled, is_value = [], False
        for argument, following in itertools.pairwise([*args, "--"]):
            is_alone = not is_value and argument in _MAY_STAND_ALONE and following.startswith("-")
            filled += [argument, _NO_VALUE] if is_alone else [argument]
            is_value = not (is_value or is_alone) and argument in take_values
        return super().parse_args(ctx, filled)


def parse_pairs(flag: str, pairs: list[str]) -> dict[str, Any]:
    """Read a flag's KEY=VALUE pairs. Values are JSON where they can be, and else text."""
    parsed = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise TomlmError(f"{flag} takes KEY=VALUE, not '{pair}'.")
        try:
            parsed[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            parsed[key] = text
    return parsed


def _flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


def _main_type(hint: Any) -> Any:
    """The first type of a union, less its parameters: `dict` for `dict[int, float] | None`."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint = typing.get_args(hint)[0]
    return typing.get_origin(hint) or hint


def _read_schema(text: str) -> dict[str, Any]:
    if not text.lstrip().startswith("{"):
        return read_json(Path(text))
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise TomlmError(f"--json-schema is not valid JSON: {error}. Correct it, or name a file.") from None


_SPELT_OTHERWISE: dict[str, tuple[Any, ...]] = {
    "calibrate": (str, lambda file: file == _NO_VALUE or file),
    "config": (Path,),
    "json_schema": (str, _read_schema),
}
"""The type to parse, and how to read it, for the options whose flag does not follow from their own type."""
