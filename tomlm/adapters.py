"""The LoRA adapters that requests name by folder."""

import functools
import threading
from collections.abc import Callable
from pathlib import Path

from tomlm.runtime.contract.errors import TomlmError
from tomlm.runtime.contract.manifest import Manifest
from tomlm.runtime.lora import adapter_rank, read_adapter
from tomlm.runtime.request import Adapter

ADAPTERS_KEPT = 32

Stamp = frozenset[tuple[str, int, int, int]]


class AdapterFolders:
    """Reads each folder once, and again when its files change."""

    def __init__(self, make_room: Callable[[int], Manifest]) -> None:
        """`make_room` gives the model slots of at least some rank, and returns its manifest."""
        self._make_room = make_room
        self._lock = threading.Lock()
        self._cached = functools.lru_cache(ADAPTERS_KEPT)(self._read)

    def get(self, folder: Path) -> Adapter:
        try:
            stats = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
        except (OSError, ValueError):
            raise TomlmError(f"Cannot open the adapter {folder}. Name a folder that PEFT saved.") from None
        stamp = frozenset((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
        with self._lock:
            return self._cached(folder.absolute(), stamp)

    def _read(self, folder: Path, _stamp: Stamp) -> Adapter:
        return read_adapter(folder, self._make_room(adapter_rank(folder)))
