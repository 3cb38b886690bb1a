"""Finds races in shared memory: one warp reads what another writes, with no barrier between them.

Lockstep would hide these. Threads' accesses are noted as they come, and compared when the block reaches a barrier.
"""

import dataclasses

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.memory import CHUNK


@dataclasses.dataclass(frozen=True)
class Access:
    offsets: np.ndarray
    size: int
    warps: np.ndarray | int
    """For each offset, a bit that stands for the warp."""


@dataclasses.dataclass
class Races:
    total_bytes: int
    reads: list[Access] = dataclasses.field(default_factory=list)
    writes: list[Access] = dataclasses.field(default_factory=list)

    def barrier(self) -> None:
        self._check(self.writes, self.reads)
        self.reads, self.writes = [], []

    def check_async_read(self, offsets: np.ndarray) -> None:
        self._check(self.writes, [Access(offsets, CHUNK, 0)])

    def check_async_write(self, offsets: np.ndarray) -> None:
        self._check([*self.reads, *self.writes], [Access(offsets, CHUNK, 0)])

    def copy(self) -> "Races":
        return Races(self.total_bytes, list(self.reads), list(self.writes))

    def _check(self, these: list[Access], those: list[Access]) -> None:
        """A place that any of `these` touches may be touched by `those` only from one of the same warps."""
        if not these or not those:
            return
        unit = min(access.size for access in (*these, *those))
        owners = np.zeros(self.total_bytes // unit, np.uint32)
        np.bitwise_or.at(owners, *_by_unit(these, unit))
        places, warps = _by_unit(those, unit)
        found = owners[places]
        if ((found != 0) & (found & warps == 0)).any():
            raise Fault("a race: no barrier separates two accesses to shared memory, of which one is a write")


def _by_unit(accesses: list[Access], unit: int) -> tuple[np.ndarray, np.ndarray]:
    places, warps = [], []
    for access in accesses:
        first, bits = access.offsets.ravel() // unit, np.full(access.offsets.shape, access.warps, np.uint32).ravel()
        for index in range(access.size // unit):
            places.append(first + index)
            warps.append(bits)
    return np.concatenate(places), np.concatenate(warps)
