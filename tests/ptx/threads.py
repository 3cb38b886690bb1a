"""The state of the threads that run in lockstep: those of one or more whole blocks."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np

from tests.ptx.memory import GlobalMemory, SharedMemory
from tests.ptx.proxies import ProxyHazards
from tests.ptx.races import Access, Races
from tests.ptx.registers import Registers
from tests.ptx.tensor_memory import TensorMemory

WARP = 32


@dataclasses.dataclass(frozen=True)
class Pending:
    """An asynchronous operation that nothing has waited for yet."""

    offsets: np.ndarray
    """The places in shared memory that it writes or reads."""
    payload: np.ndarray | None = None
    """For each place, the data that will land there, or the global address to which it will be copied."""
    warps: np.ndarray | None = None
    """For each place, the bit of the warp that copies to it, if threads do the copying."""

    def only(self, keep: np.ndarray) -> "Pending":
        return Pending(*(None if each is None else each[keep] for each in (self.offsets, self.payload, self.warps)))


class Queue:
    """Asynchronous operations, which are committed in groups and waited for by group."""

    def __init__(self, groups: list[list] | None = None):
        self.groups = groups or [[]]
        """The last group is the open one."""

    def __bool__(self) -> bool:
        return any(self.groups)

    def add(self, operation) -> None:
        self.groups[-1].append(operation)

    def commit(self) -> None:
        self.groups.append([])

    def wait(self, left_in_flight: int) -> list:
        """Remove and return the operations of all but the newest committed groups."""
        count = max(len(self.groups) - 1 - left_in_flight, 0)
        finished, self.groups = self.groups[:count], self.groups[count:]
        return [operation for group in finished for operation in group]

    def map(self, change: Callable) -> "Queue":
        return Queue([[change(operation) for operation in group] for group in self.groups])


class Threads:
    def __init__(self, registers: Registers, per_block: int, memory: GlobalMemory, shared_bytes: int, has_proxy: bool):
        count = registers.lanes // per_block
        self.registers, self.per_block, self.memory = registers, per_block, memory
        self.block = np.repeat(np.arange(count), per_block)
        """For each lane, its block's place in `shared`."""
        self.warp = (1 << np.arange(registers.lanes) % per_block // WARP).astype(np.uint32)
        """For each lane, a bit that stands for its warp."""
        self.active: np.ndarray | None = None
        """The lanes that execute the current instruction, or None if all do."""
        self.shared = SharedMemory(count, shared_bytes)
        self.proxy = ProxyHazards(count, self.shared) if has_proxy else None
        self.races = Races(count * self.shared.stride)
        self.tensor_memory = TensorMemory(count)
        self.mbarriers = {}
        self.tensor_maps = {}
        self.loads, self.stores, self.wgmma_reads = Queue(), Queue(), Queue()
        self.wgmma_registers = Queue()
        self.in_wgmma: frozenset[str] = frozenset()
        """The registers that the `wgmma`s in flight own."""
        self.wgmma_fenced = False
        self.fragments = {}

    @property
    def blocks(self) -> np.ndarray:
        return self.block[:: self.per_block]

    @property
    def active_lanes(self) -> np.ndarray | slice:
        return slice(None) if self.active is None else self.active

    def of_active(self, values: np.ndarray) -> np.ndarray:
        return values if self.active is None else values[self.active]

    def to_all_lanes(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `of_active`. The other lanes get zeros, which are never kept."""
        if self.active is None:
            return values
        spread = np.zeros(self.active.size, values.dtype)
        spread[self.active] = values
        return spread

    def load_shared(self, lanes, addresses: np.ndarray, size: int) -> np.ndarray:
        """`lanes` is an index that picks the threads to which the addresses belong."""
        offsets = self.shared.locate(self.block[lanes], addresses, size)
        self.races.reads.append(Access(offsets, size, self.warp[lanes]))
        if self.proxy:
            self.proxy.thread_read(offsets)
        return self.shared.load(offsets, size)

    def store_shared(self, lanes, addresses: np.ndarray, data: np.ndarray) -> None:
        offsets = self.shared.locate(self.block[lanes], addresses, data.itemsize)
        self.races.writes.append(Access(offsets, data.itemsize, self.warp[lanes]))
        if self.proxy:
            self.proxy.thread_write(offsets)
        self.shared.store(offsets, data)

    def only(self, lanes: np.ndarray) -> "Threads":
        """These whole blocks, to run on by themselves. They keep their places in shared memory."""
        part = copy.copy(self)
        part.block, part.warp, part.races = self.block[lanes], self.warp[lanes], self.races.copy()
        values = {name: value[lanes] for name, value in self.registers.items() if isinstance(name, str)}
        part.registers = Registers(part.block.size, values)

        def their_share(pending: Pending) -> Pending:
            return pending.only(np.isin(pending.offsets // self.shared.stride, part.blocks))

        part.loads, part.stores = self.loads.map(their_share), self.stores.map(their_share)
        part.wgmma_reads = self.wgmma_reads.map(their_share)
        part.wgmma_registers = self.wgmma_registers.map(set)
        return part


Step = Callable[[Threads], None]
"""A decoded instruction."""
