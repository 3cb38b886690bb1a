"""Run a command on several hosts."""

import atexit
import functools
import os
import sys
import threading
import time
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from tomlm.cli.console import BAD_INPUT, Progress, show_error
from tomlm.cli.flags import Command, with_flags
from tomlm.core.errors import TomlmError
from tomlm.core.options import Options, option

if TYPE_CHECKING:
    from tomlm.runtime.execute.hosts import Followers

HOST_FAILED = 1
_GRACE_SECONDS = 2
"""Once the hosts cannot go on, open requests have this long to be told so."""


class HostOptions(Options):
    """The options that place a command among several hosts. All are None if it runs on one."""

    KIND = "host"

    coordinator: str | None = option("Where the first host listens for the others.", metavar="ADDRESS:PORT")
    hosts: int | None = option("How many hosts run this command.")
    host_index: int | None = option("This host's number, from 0. Host 0 takes the input and writes the output.")


def host_flags(command: Command) -> Command:
    """Let a command run on several hosts. Only the first calls it; the others load its `model`, and follow its steps.

    This goes below `load_flags`, whose `load_options` it reads.
    """

    @functools.wraps(command)
    def on_hosts(*, host_options: HostOptions, **arguments: Any) -> None:
        if not host_options.given():
            command(**arguments)
            return
        from tomlm.loading.drafts import names_draft_model
        from tomlm.loading.hosts import join
        from tomlm.loading.models import load_model
        from tomlm.runtime.engine import Engine
        from tomlm.runtime.execute.hosts import Followers

        if names_draft_model(arguments["load_options"]):
            raise TomlmError(
                "A draft model cannot run on several hosts. Use --draft ngram, or a drafter that reads hidden states."
            )
        # Gloo greets its peers on the process's standard output, which is kept for results.
        sys.stdout = os.fdopen(os.dup(1), "w", errors="replace")
        os.dup2(2, 1)
        try:
            others = join(host_options.coordinator, host_options.hosts, host_options.host_index)
            if isinstance(others, Followers):
                _lead(others, functools.partial(command, **arguments))
            else:
                loaded = load_model(arguments["model"], arguments["load_options"], Progress())
                assert isinstance(loaded.engine, Engine), "a model that pools refuses several hosts"
                assert loaded.adapters is not None
                loaded.engine.follow(others, loaded.adapters.with_slots)
        except Exception:
            # At exit JAX would wait five minutes for the other hosts, which are waiting for this one.
            atexit.register(os._exit, BAD_INPUT)
            raise

    return with_flags(HostOptions, "host_options", panel="Several hosts")(on_hosts)


def _lead(followers: "Followers", command: Command) -> None:
    watch = threading.Thread(target=_exit_on_failure, args=(followers,), daemon=True)
    watch.start()
    try:
        command()
        followers.dismiss()
    finally:
        if followers.failure.done():
            watch.join()  # It names the cause, of which any error here is only a symptom.


def _exit_on_failure(followers: "Followers") -> None:
    """End the process if a host fails. This has its own thread, since the engine's may be stuck in a collective."""
    try:
        reason = followers.failure.result()
    except CancelledError:
        return
    show_error(f"{reason} Start every host again.")
    time.sleep(_GRACE_SECONDS)
    os._exit(HOST_FAILED)
