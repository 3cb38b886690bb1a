"""Keeps pages in a folder, one to a file, for this process and for later or concurrent ones.

A file's name is a hash of the model's identity, the cache group and the block hash, so other models never find it. It
holds `MAGIC`, a checksum of its name and its page, and the page. A file that fails the check is deleted unused.

Writers take turns by locking the ledger, a file that counts the folder's bytes. Readers need no lock, since a page is
written under another name and then renamed.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import re
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.runtime.schedule.cache.moves import HostPage
from tomlm.runtime.schedule.cache.offload import PageKey, PageStore

logger = logging.getLogger(__name__)

MAGIC = b"tomlm-kv" + (1).to_bytes(4)
"""Each file starts with this. It ends with the format's version, which must also rise when a block hash or a
page changes its meaning."""
HEADER_BYTES = len(MAGIC) + 4
LEDGER, DRAFT, PAGE_NAME = "kv.ledger", "kv.partial", re.compile(r"[0-9a-f]{64}\.kv")
DISK_BLOCK = 4096
TRIMMED_SHARE = 0.9
"""A full folder is trimmed to this share of its size, so that it need not be listed for every page."""
MAX_UNWRITTEN_BYTES = 2**28


class DiskStore(PageStore):
    """A store whose files are written by a background thread.

    `identify` gives a hash of all that decides a page's bytes, other than its block hash.
    """

    is_durable = True

    def __init__(self, size: int, page_bytes: tuple[int, ...], folder: Path, identify: Callable[[], bytes]) -> None:
        super().__init__(size, page_bytes)
        self._folder, self._identify, self._identity = folder, identify, identify()
        self._unwritten: dict[Path, HostPage] = {}
        self._unreadable: set[Path] = set()
        self._writer = ThreadPoolExecutor(1, "tomlm-kv-writer")
        self._jobs: deque[Future[None]] = deque()
        self._has_warned = False
        self._attempt(self._write, None, b"")  # The folder may have been filled under a larger size.

    def __contains__(self, key: PageKey) -> bool:
        path = self._path(key)
        return path in self._unwritten or (path not in self._unreadable and os.path.isfile(path))  # noqa: PTH113

    def get(self, key: PageKey) -> HostPage | None:
        path = self._path(key)
        if page := self._unwritten.get(path):
            return page
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                header, data = file.read(HEADER_BYTES), file.read(self.page_bytes[key.group])
            if len(data) == self.page_bytes[key.group] and header == _header(path, data):
                page = HostPage()
                page.set_result(np.frombuffer(data, np.uint8))
                return page
            logger.info("The offloaded page %s is damaged, so it is computed again.", path)
            path.unlink()
        self._unreadable.add(path)
        return None

    def put(self, key: PageKey, is_spare: bool = False) -> HostPage | None:
        if key in self:
            return None
        path = self._path(key)
        page = self._unwritten[path] = HostPage()
        page.add_done_callback(functools.partial(self._in_background, self._store, path))
        return page

    def discard(self, key: PageKey) -> None:
        path = self._path(key)
        self._unwritten.pop(path, None)
        self._in_background(functools.partial(path.unlink, missing_ok=True))

    def drop_unfinished(self) -> None:
        for path, page in self._unwritten.copy().items():
            if not page.done():
                del self._unwritten[path]

    def invalidate(self) -> None:
        """Files stay until they are the oldest, since they are still right for the weights that made them."""
        self._identity = os.urandom(32)  # If hashing fails, the new weights' pages must not pass for the old ones'.
        self._identity = self._identify()

    def touch(self, keys: Sequence[PageKey]) -> None:
        self._in_background(_touch, [self._path(key) for key in keys])

    def flush(self) -> None:
        wait(self._jobs.copy())

    def _path(self, key: PageKey) -> Path:
        name = hashlib.sha256(MAGIC + self._identity + key.group.to_bytes(4) + key.block_hash).hexdigest()
        return self._folder / f"{name}.kv"

    def _in_background(self, job: Callable[..., None], *arguments: object) -> None:
        """Queue a job for the writer. A slow disk holds the caller up, so that the queue can't fill the memory."""
        while len(self._jobs) > MAX_UNWRITTEN_BYTES // max(self.page_bytes) or (self._jobs and self._jobs[0].done()):
            self._jobs.popleft().result()
        try:
            self._jobs.append(self._writer.submit(self._attempt, job, *arguments))
        except RuntimeError:  # The interpreter is exiting, and has stopped the writer.
            self._attempt(job, *arguments)

    def _attempt(self, job: Callable[..., None], *arguments: object) -> None:
        try:
            job(*arguments)
        except OSError as error:
            if not self._has_warned:
                message = "Cannot write to %s (%s), so some pages are not offloaded. Free some space there."
                logger.warning(message, self._folder, error.strerror)
            self._has_warned = True

    def _store(self, path: Path, page: HostPage) -> None:
        try:
            if path in self._unwritten:  # Otherwise it has been discarded.
                self._write(path, page.result().data)
                self._unreadable.discard(path)
        finally:
            self._unwritten.pop(path, None)

    def _write(self, path: Path | None, data: bytes | memoryview) -> None:
        """Make room for a page and write it, or with no path just bring the folder within its size."""
        needed = 0 if path is None else _on_disk(HEADER_BYTES + len(data))
        draft = self._folder / DRAFT
        with open(self._folder / LEDGER, "r+b", buffering=0, opener=_open_private) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            draft.unlink(missing_ok=True)
            used = int.from_bytes(ledger.read(8))
            if path is None or not used or used + needed > self.size:
                used = self._trim(needed)
            if used + needed > self.size:
                return
            # It is counted first, so a crash leaves the count too high, which the next trim corrects.
            os.pwrite(ledger.fileno(), (used + needed).to_bytes(8), 0)
            if path is not None:
                try:
                    with open(draft, "wb", opener=_open_private) as file:
                        file.writelines([_header(path, data), data])
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)

    def _trim(self, needed: int) -> int:
        """Delete the oldest pages, of any model, if `needed` more bytes would not fit. Return the bytes in use."""
        pages = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if PAGE_NAME.fullmatch(entry.name) and entry.is_file():
                    pages.append((entry.stat().st_mtime_ns, _on_disk(entry.stat().st_size), Path(entry)))
        used = DISK_BLOCK + sum(size for _, size, _ in pages)
        if used + needed > self.size:
            for _, size, path in sorted(pages):
                if used <= min(self.size * TRIMMED_SHARE, self.size - needed):
                    break
                path.unlink(missing_ok=True)
                used -= size
        return used


def prepare_folder(folder: Path) -> None:
    """Make the folder if it is missing. Only its owner may read it, since pages give away their prompts."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise TomlmError(
            f"Cannot make the folder {folder}: {error.strerror}. Name another in kv_offload_dir."
        ) from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise TomlmError(f"Cannot write to {folder}. Change its permissions, or name another in kv_offload_dir.")


def least_size(page_bytes: tuple[int, ...]) -> int:
    """The size of a folder that holds one page of each cache group."""
    return DISK_BLOCK + sum(_on_disk(HEADER_BYTES + size) for size in page_bytes)


def _header(path: Path, data: bytes | memoryview) -> bytes:
    return MAGIC + zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(4)


def _on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _touch(paths: list[Path]) -> None:
    now = time.time_ns()
    for age, path in enumerate(reversed(paths)):
        with contextlib.suppress(FileNotFoundError):
            os.utime(path, ns=(now + age, now + age))
