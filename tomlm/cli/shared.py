"""What commands have in common: the MODEL argument, groups of flags, and loading."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tomlm.cli.console import Progress
from tomlm.cli.flags import with_flags
from tomlm.options import LoadOptions, RequestOptions

if TYPE_CHECKING:
    from tomlm.frontend import Frontend

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint folder, a GGUF file, an artifact or a spec.")
]
ChatFormatOption = Annotated[
    str | None, typer.Option(help="How tool calls and reasoning are marked: a shipped name or a TOML file.")
]

load_flags = with_flags(LoadOptions, "load_options", panel="Compile options")
request_flags = with_flags(RequestOptions, "request_options", panel="Request options")


@contextlib.contextmanager
def open_frontend(model: str, options: LoadOptions, progress: Progress | None = None) -> Iterator["Frontend"]:
    """Load a model with its progress shown, and close it at the end."""
    from tomlm.frontend import Frontend

    progress = progress or Progress()
    with contextlib.ExitStack() as cleanup:
        try:
            yield cleanup.enter_context(Frontend.open(model, options, progress))
        except KeyboardInterrupt:
            cleanup.pop_all()  # The process is about to end, and closing would wait for programs that are compiling.
            raise
        finally:
            progress.mute()
