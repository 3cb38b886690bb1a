"""The LoRA adapters that requests name by folder."""

import threading
from collections.abc import Callable
from pathlib import Path

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.loading.lora import read_adapter
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Adapter

ADAPTERS_KEPT = 32

Stamp = frozenset[tuple[str, int, int, int]]


class AdapterFolders:
    """Reads each folder once, and again when its files change. The model gains slots when an adapter needs them."""

    def __init__(self, engine: Engine, with_slots: Callable[[int], CompiledSpec | None]) -> None:
        """`with_slots` gives the model compiled for adapters of some rank, or None if its rank is fixed."""
        self._engine = engine
        self._with_slots = with_slots
        self._lock = threading.Lock()
        self._kept: dict[tuple[Path, Stamp], Adapter] = {}

    def get(self, folder: Path) -> Adapter:
        try:
            stats = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
        except (OSError, ValueError):
            raise TomlmError(f"Cannot open the adapter {folder}. Name a folder that PEFT saved.") from None
        stamp = frozenset((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
        key = (folder.absolute(), stamp)
        with self._lock:
            adapter = self._kept[key] = self._kept.pop(key) if key in self._kept else self._read(folder)
            if len(self._kept) > ADAPTERS_KEPT:
                del self._kept[next(iter(self._kept))]
        return adapter

    def _read(self, folder: Path) -> Adapter:
        manifest = self._engine.manifest
        # Read it as if there were no limit on rank, so that only an adapter that fits the model can change the model.
        adapter = read_adapter(folder, manifest.model_copy(update={"adapter_slots": 0}))
        rank = max(len(down) for down, _ in adapter.factors.values())
        if not manifest.adapter_slots or rank > manifest.adapter_rank:
            roomier = self._with_slots(rank)
            if roomier is None:
                raise TomlmError(
                    f"{folder} has rank {rank}, and this model's slots hold rank {manifest.adapter_rank}. "
                    f"Load the model with adapter_rank={rank}."
                )
            self._engine.replace_functions(roomier)
        return adapter
