"""Run a command on several hosts."""

import atexit
import functools
import os
import sys
from typing import Any

from tomlm.cli import flags
from tomlm.cli.console import BAD_INPUT
from tomlm.cli.shared import Command, with_flags


def host_flags(command: Command) -> Command:
    """Let a command run on several hosts. Its parameter `host_index` is None if there is only one."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except Exception:
            if arguments["host_index"] is not None:
                # At exit JAX would wait five minutes for the other hosts, which are waiting for this one.
                atexit.register(os._exit, BAD_INPUT)
            raise

    return with_flags(guarded, flags.host_index, _join)


def _join(given: dict[str, Any]) -> Any:
    if given:
        from tomlm.loading.hosts import join

        # Gloo greets its peers on the process's standard output, which is kept for results.
        sys.stdout = os.fdopen(os.dup(1), "w", errors="replace")
        os.dup2(2, 1)
        join(given.get("coordinator"), given.get("hosts"), given.get("host_index"))
    return given.get("host_index")
