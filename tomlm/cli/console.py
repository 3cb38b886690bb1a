"""What a command says besides its results: notices, progress and errors on standard error, and an exit status."""

import logging
import os
import signal
import threading

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

BAD_INPUT = 2
INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + signal.SIGPIPE


class ResultConsole(Console):
    def on_broken_pipe(self) -> None:
        """End as `print` does. Rich would exit with status 1."""
        raise BrokenPipeError


class _NoticeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Go on in silence. Rich would end the thread that is printing, which may be the engine's."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())  # Python flushes it again at exit.


stderr = _NoticeConsole(stderr=True, highlight=False, soft_wrap=True, emoji=False)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            stderr.print(f"{record.levelname.lower()}: {self.format(record)}", style="yellow", markup=False)
        else:
            stderr.print(self.format(record), style="dim", markup=False)


def show_error(message: str) -> None:
    stderr.print(f"error: {message}", style="red", markup=False)


def show_notices() -> None:
    logger = logging.getLogger("tomlm")
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices())
        logger.setLevel(logging.INFO)


class Progress:
    """Shows the engine's stages: a spinner on a terminal, and a line for each stage anywhere else."""

    def __init__(self) -> None:
        self._spinner = Spinner("dots")
        self._display = Live(self._spinner, console=stderr, transient=True, redirect_stdout=False, refresh_per_second=8)
        self._stage: str | None = None
        self._muted = False
        self._lock = threading.Lock()

    def __call__(self, stage: str, done: int, total: int) -> None:
        with self._lock:
            if self._muted or done >= total:
                self._display.stop()
            elif stderr.is_terminal:
                self._spinner.update(text=f"{stage} ({done / total:.0%})" if total > 1 else stage)
                self._display.start()
            elif stage != self._stage:
                stderr.print(stage, markup=False)
            self._stage = stage

    def mute(self) -> None:
        """Show nothing more. A spinner would overwrite a half-printed line."""
        with self._lock:
            self._muted = True
            self._display.stop()
