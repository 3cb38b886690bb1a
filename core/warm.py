"""A folder in which one start of a model leaves its results for the next. Losing any of it costs only time."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 2**33
"""The most that the folders of all models hold together."""
ABANDONED_SECONDS = 600
"""A file that is half written and has not grown for this long was left by a process that was killed."""


@dataclasses.dataclass(frozen=True)
class WarmCache:
    """The results for one model. The folder's name stands for all that they depend on, so none is ever stale."""

    folder: Path

    def depending_on(self, *inputs: object) -> "WarmCache":
        """Another cache, for results that depend on these inputs too."""
        digest = hashlib.sha256(repr((self.folder.name, inputs)).encode()).hexdigest()
        return WarmCache(self.folder.with_name(digest[:32]))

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

    def write(self, name: str, *pieces: Any) -> bool:
        """Keep a result that is made of these buffers, and say whether there was room. It is named once it is whole."""
        size = sum(memoryview(piece).nbytes for piece in pieces)
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._remove_abandoned()
            if size > min(MAX_BYTES - _bytes_in(self.folder), shutil.disk_usage(self.folder).free // 4):
                return False
            self._make_room(size)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                with Path(scratch, name).open("wb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
                Path(scratch, name).replace(self.folder / name)
            return True
        return False

    def _remove_abandoned(self) -> None:
        for half_written in list(self.folder.glob("*/*")):
            if time.time() - half_written.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(half_written.parent, ignore_errors=True)

    def _make_room(self, size: int) -> None:
        """Remove the models that were used longest ago, until `size` more bytes fit."""
        os.utime(self.folder)
        for folder in sorted(self.folder.parent.iterdir(), key=os.path.getmtime, reverse=True):
            size += _bytes_in(folder)
            if size > MAX_BYTES and folder != self.folder:
                shutil.rmtree(folder, ignore_errors=True)  # Another process may be removing it too.


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))
