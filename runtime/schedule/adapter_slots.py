"""Keeps track of which adapter is in which of the device's slots."""

from collections import OrderedDict

from tomlm.runtime.request import Adapter

NO_SLOT = -1


class AdapterSlots:
    """An adapter takes a slot when first needed, and keeps it until another needs it and no sequence is using it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._residents: OrderedDict[str, tuple[int, Adapter]] = OrderedDict()
        self._loads: dict[int, Adapter] = {}

    def acquire(self, adapter: Adapter, in_use: set[int]) -> int | None:
        """Return the adapter's slot, or None while all are in use by others."""
        if adapter.digest not in self._residents:
            slot = len(self._residents)
            if slot == self.count:
                oldest = next((digest for digest, (held, _) in self._residents.items() if held not in in_use), None)
                if oldest is None:
                    return None
                slot, _ = self._residents.pop(oldest)
            self._residents[adapter.digest] = slot, adapter
            self._loads[slot] = adapter
        self._residents.move_to_end(adapter.digest)
        return self._residents[adapter.digest][0]

    def grow(self, count: int) -> None:
        """Note that the device has this many slots now, all empty, so each resident is loaded again."""
        self.count, self._loads = count, dict(self._residents.values())

    def take_loads(self) -> dict[int, Adapter]:
        """Hand over what the device must put in its slots before the next step."""
        loads, self._loads = self._loads, {}
        return loads
