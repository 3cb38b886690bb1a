"""A folder in which one start of a model leaves its results for the next. Losing any of it costs only time."""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 2**33
"""The most that the folders of all models hold together."""


@dataclasses.dataclass(frozen=True)
class WarmCache:
    """The results for one model. The folder's name stands for all that they depend on, so none is ever stale."""

    folder: Path

    def read(self, name: str, load: Callable[[IO[bytes]], T]) -> T | None:
        """A result that was kept, or None."""
        try:
            with (self.folder / name).open("rb") as file:
                result = load(file)
        except Exception as error:  # A damaged file can fail in any way.
            logger.debug("%s must be made afresh: %r", self.folder / name, error)
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder)
        return result

    def write(self, name: str, *pieces: Any) -> None:
        """Keep a result that is made of these buffers, if there is room. Its file is named only once it is whole."""
        size = sum(memoryview(piece).nbytes for piece in pieces)
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if size > min(MAX_BYTES - _bytes_in(self.folder), shutil.disk_usage(self.folder).free // 4):
                return
            self._make_room(size)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                with Path(scratch, name).open("wb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                Path(scratch, name).replace(self.folder / name)

    def _make_room(self, size: int) -> None:
        """Remove the models that were used longest ago, until `size` more bytes fit."""
        os.utime(self.folder)
        for folder in sorted(self.folder.parent.iterdir(), key=os.path.getmtime, reverse=True):
            size += _bytes_in(folder)
            if size > MAX_BYTES and folder != self.folder:
                shutil.rmtree(folder, ignore_errors=True)  # Another process may be removing it too.


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))
