"""Load the LoRA adapters that requests name by folder."""

import threading
from pathlib import Path

import cachetools

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.loading.lora import read_adapter
from tomlm.loading.opened import OpenedModel
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Adapter

ADAPTERS_KEPT = 32
SLOTS_ON_DEMAND = 4

Stamp = frozenset[tuple[str, int, int, int]]
"""The name, size and times of each file in a folder."""


class AdapterLoader:
    """Reads each folder once, and again when its files change.

    If the model has no slot that holds an adapter, loading that adapter lowers the model again with one, on the
    caller's thread, and hands the new programs to the engine.
    """

    def __init__(self, engine: Engine, opened: OpenedModel) -> None:
        self._engine = engine
        self._opened = opened
        self._lock = threading.Lock()
        self._kept = cachetools.LRUCache[tuple[Path, Stamp], Adapter](ADAPTERS_KEPT)

    def load(self, folder: Path) -> Adapter:
        key = (folder.absolute(), _stamp(folder))
        with self._lock:
            if key not in self._kept:
                self._kept[key] = self._read(folder)
            return self._kept[key]

    def with_slots(self, slots: int, rank: int, experts: bool) -> CompiledSpec:
        """The model lowered again, with this many adapter slots of this rank, for the routed experts too or not."""
        reason = "The model has no slot for this adapter"
        return self._opened.lowered_again(reason, max_adapters=slots, adapter_rank=rank, adapter_experts=experts)

    def _read(self, folder: Path) -> Adapter:
        manifest = self._engine.manifest
        # Read it as if there were no limit on rank, so that only an adapter that fits the model can change the model.
        adapter = read_adapter(folder, manifest.model_copy(update={"adapter_slots": 0}))
        rank = max(len(down) for down, _ in adapter.factors.values())
        lacks_sites = not adapter.factors.keys() <= manifest.slotted_sites.keys()
        if not manifest.adapter_slots or rank > manifest.adapter_rank or lacks_sites:
            self._make_room(folder, rank, experts=manifest.adapter_experts or lacks_sites)
        return adapter

    def _make_room(self, folder: Path, rank: int, experts: bool) -> None:
        manifest, options = self._engine.manifest, self._opened.options
        if "adapter_rank" not in options.given():
            next_power_of_two = 1 << (rank - 1).bit_length()
            # Slots for the experts are large, so the first ones get no more rank than they need.
            least = 0 if experts and not manifest.adapter_slots else manifest.adapter_rank
            slot_rank = max(least, next_power_of_two)
        elif rank <= options.adapter_rank:
            slot_rank = options.adapter_rank
        else:
            raise TomlmError(
                f"{folder} has rank {rank}, and this model's slots hold rank {manifest.adapter_rank}. "
                f"Load the model with adapter_rank={rank}."
            )
        self._engine.replace_functions(self.with_slots(manifest.adapter_slots or SLOTS_ON_DEMAND, slot_rank, experts))


def _stamp(folder: Path) -> Stamp:
    try:
        stats = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
    except (OSError, ValueError):
        raise TomlmError(f"Cannot open the adapter {folder}. Name a folder that PEFT saved.") from None
    return frozenset((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
