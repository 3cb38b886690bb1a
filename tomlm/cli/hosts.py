"""The flags that join several hosts."""

import atexit
import functools
import os
import sys
from typing import Annotated, Any

import typer

from tomlm.cli.shared import Command, with_flags


def _flag(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Several hosts", show_default=False)


def host_options(
    coordinator: Annotated[str | None, _flag("Where the first host listens for the others.", "ADDRESS:PORT")] = None,
    hosts: Annotated[int | None, _flag("How many hosts run this command.")] = None,
    host_index: Annotated[int | None, _flag("This host's number, from 0. Host 0 writes the output.")] = None,
) -> None: ...


def host_flags(command: Command) -> Command:
    """Let a command run on several hosts. It is told this host's index, or None, in `host_options`."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Exception:
            if arguments["host_options"] is not None:
                from tomlm.cli import BAD_INPUT

                # At exit JAX would wait five minutes for the other hosts, which are waiting for this one.
                atexit.register(os._exit, BAD_INPUT)
            raise

    return with_flags(guarded, host_options, _join)


def _join(given: dict[str, Any]) -> Any:
    if given:
        from tomlm.hosts import join

        # Gloo greets its peers on the process's standard output, which is kept for results.
        sys.stdout = os.fdopen(os.dup(1), "w", errors="replace")
        os.dup2(2, 1)
        join(given.get("coordinator"), given.get("hosts"), given.get("host_index"))
    return given.get("host_index")
