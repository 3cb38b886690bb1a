"""Everything but results goes to standard error: notices, progress and errors."""

import logging

from rich.console import Console
from rich.status import Status

stderr = Console(stderr=True, highlight=False, soft_wrap=True, emoji=False)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            stderr.print(f"{record.levelname.lower()}: {self.format(record)}", style="yellow", markup=False)
        else:
            stderr.print(self.format(record), style="dim", markup=False)


def show_notices() -> None:
    logger = logging.getLogger("tomlm")
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices())
        logger.setLevel(logging.INFO)


class Progress:
    """The engine's stages: a spinner on a terminal, and a line for each stage anywhere else."""

    def __init__(self) -> None:
        self._status = Status("", console=stderr)
        self._stage: str | None = None
        self._muted = False

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._muted or done >= total:
            self._status.stop()
        elif stderr.is_terminal:
            self._status.update(f"{stage} ({done / total:.0%})" if total > 1 else stage)
            self._status.start()
        elif stage != self._stage:
            stderr.print(stage, markup=False)
        self._stage = stage

    def mute(self) -> None:
        """Show nothing more. A spinner would overwrite a half-printed line."""
        self._muted = True
        self._status.stop()
