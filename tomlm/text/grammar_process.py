"""Starts the processes of grammar_worker.py, and talks to them."""

import collections
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError

MAX_CPU_SECONDS = 3.0
"""The limit for compiling a grammar, and again for each token."""
MAX_MEMORY_BYTES = 2**29


class GrammarError(TomlmError):
    """What is wrong with a grammar, as a clause for the caller's own message."""


class GrammarProcess:
    """The process of one grammar. It ends once nothing refers to this."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self.gone = collections.deque[int]()
        """Samples that have ended, of which the process has yet to be told."""

    @property
    def is_alive(self) -> bool:
        with self._lock:  # Between questions, all that can be read is the end of the stream.
            return not self._connection.closed and not self._connection.poll()

    def ask(self, *question: object) -> Any:
        with self._lock:
            try:
                self._connection.send(question)
                refusal, result = self._connection.recv()
            except (EOFError, OSError):
                self._connection.close()
                raise GrammarError(
                    f"it went past the limit of {MAX_CPU_SECONDS:g} s of processor time or "
                    f"{MAX_MEMORY_BYTES // 2**20} MiB of memory, or its references or groups are nested too deeply"
                ) from None
        if refusal:
            raise GrammarError(refusal)
        return result


class ForkServer:
    """A process that holds the tokenizer, so that a grammar's own starts in milliseconds."""

    def __init__(self, tokenizer_json: str, stop_ids: list[int]) -> None:
        script = Path(__file__).with_name("grammar_worker.py")
        self._control, theirs = socket.socketpair()
        self._control.setblocking(True)
        with theirs:
            theirs.setblocking(True)
            # In a session of its own, Ctrl-C reaches only us.
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, json.dumps([MAX_CPU_SECONDS, MAX_MEMORY_BYTES])],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _end, self._process, self._control)
        with Connection(os.dup(self._control.fileno())) as setup:
            try:
                setup.send((tokenizer_json, stop_ids))
                refusal, result = setup.recv()
            except (EOFError, OSError):
                refusal = f"llguidance ended with status {self._process.wait()} while reading it."
        if refusal:
            raise TomlmError(f"Structured output does not work with this model's tokenizer: {refusal}")
        self.vocab_size: int = result[0]
        self.special_tokens: dict[str, int] = result[1]

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> GrammarProcess:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(True)  # A program may have set a default timeout.
            theirs.setblocking(True)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return GrammarProcess(Connection(ours.detach()))


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    with process, control:
        process.kill()
