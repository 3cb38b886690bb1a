"""What commands have in common: the MODEL argument, groups of flags, and loading."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tomlm import DEFAULT_MODEL as DEFAULT_MODEL
from tomlm.cli import flags
from tomlm.cli.console import Progress
from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json

if TYPE_CHECKING:
    from tomlm.model import Model

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint folder, an artifact folder or a spec file.")
]
ChatFormatOption = Annotated[
    str | None, typer.Option(help="How tool calls and reasoning are marked: a shipped name or a TOML file.")
]
Command = Callable[..., None]
Options = dict[str, Any]


def compile_flags(command: Command) -> Command:
    """Give a command the compile flags. Those that were set arrive in its parameter `compile_options`."""
    return with_flags(command, flags.compile_options, dict)


def request_flags(command: Command) -> Command:
    """Give a command the request flags. Those that were set arrive in its parameter `request_options`."""
    return with_flags(command, flags.request_options, _python_spelling)


@contextlib.contextmanager
def load_model(model: str, compile_options: Options, progress: Progress | None = None) -> Iterator["Model"]:
    from tomlm.loading.models import open_model

    progress = progress or Progress()
    with contextlib.ExitStack() as cleanup:
        try:
            yield cleanup.enter_context(open_model(model, compile_options, progress))
        except KeyboardInterrupt:
            cleanup.pop_all()  # The process is about to end, and closing would wait for programs that are compiling.
            raise
        finally:
            progress.mute()


def with_flags(command: Command, group: Command, convert: Callable[[Options], Any]) -> Command:
    """Add the parameters of `group` to a command, which gets those that were set, converted, under the group's name."""
    added = inspect.signature(group).parameters

    @functools.wraps(command)
    def extended(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in added}
        given = {name: value for name, value in values.items() if value is not added[name].default}
        command(**arguments, **{group.__name__: convert(given)})

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != group.__name__]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *added.values())]
    extended.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    extended.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return extended


def _python_spelling(given: Options) -> Options:
    options = dict(given)
    if "choice" in given:
        options["choices"] = options.pop("choice")
    if "template_arg" in given:
        options["chat_template_kwargs"] = parse_pairs("--template-arg", options.pop("template_arg"))
    if "logit_bias" in given:
        options["logit_bias"] = parse_pairs("--logit-bias", given["logit_bias"])
    if "json_schema" in given:
        options["json_schema"] = _schema(given["json_schema"])
    return options


def parse_pairs(flag: str, pairs: list[str]) -> Options:
    """Values are JSON where they can be, and else text."""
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


def _schema(text: str) -> Options:
    if not text.lstrip().startswith("{"):
        return read_json(Path(text))
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise TomlmError(f"--json-schema is not valid JSON: {error}. Correct it, or name a file.") from None
