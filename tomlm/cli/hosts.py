"""Run a command on several hosts."""

import atexit
import functools
import os
import sys
from typing import Any

from tomlm.cli.console import BAD_INPUT
from tomlm.cli.flags import Command, with_flags
from tomlm.core.options import Options, option


class HostOptions(Options):
    """All are None for a command that runs on one host."""

    KIND = "host"

    coordinator: str | None = option("Where the first host listens for the others.", metavar="ADDRESS:PORT")
    hosts: int | None = option("How many hosts run this command.")
    host_index: int | None = option("This host's number, from 0. Host 0 writes the output.")

    @property
    def is_one_of_several(self) -> bool:
        return bool(self.given())

    @property
    def is_follower(self) -> bool:
        return self.host_index not in (None, 0)


def host_flags(command: Command) -> Command:
    """Let a command run on several hosts. It starts once they have all met, and gets `host_options`."""

    @functools.wraps(command)
    def joined(*, host_options: HostOptions, **arguments: Any) -> None:
        if host_options.is_one_of_several:
            _join(host_options)
        try:
            command(host_options=host_options, **arguments)
        except Exception:
            if host_options.is_one_of_several:
                # At exit JAX would wait five minutes for the other hosts, which are waiting for this one.
                atexit.register(os._exit, BAD_INPUT)
            raise

    return with_flags(HostOptions, "host_options", panel="Several hosts")(joined)


def _join(options: HostOptions) -> None:
    from tomlm.loading.hosts import join

    # Gloo greets its peers on the process's standard output, which is kept for results.
    sys.stdout = os.fdopen(os.dup(1), "w", errors="replace")
    os.dup2(2, 1)
    join(options.coordinator, options.hosts, options.host_index)
