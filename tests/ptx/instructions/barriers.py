"""Barriers, fences, and the `mbarrier`s in shared memory that count arrivals and bytes."""

import dataclasses
from collections.abc import Callable

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.elementwise import allow_only
from tests.ptx.parser import Address
from tests.ptx.registers import address_reader, reader, writer
from tests.ptx.threads import Pending


@dataclasses.dataclass
class MBarrier:
    """A phase ends when all its arrivals and all its bytes have come. Copies land only if a wait needs them to."""

    count: int
    arrivals: int = 0
    expected_bytes: int = 0
    parity: int = 0
    copies: list[Pending] = dataclasses.field(default_factory=list)
    on_wait: Callable[[], None] = lambda: None
    """Finishes the `tcgen05` products that were last committed to it."""

    def arrive(self, count: int) -> None:
        self.arrivals += count
        if self.arrivals > self.count:
            raise Fault("more arrivals than an mbarrier expects")
        self._end_phase_if_complete()

    def wait(self, parity: int, shared) -> None:
        self.on_wait()
        if parity != self.parity:
            return
        for copy in self.copies:
            shared.store(copy.offsets, copy.payload)
            self.expected_bytes -= copy.payload.nbytes
        self.copies = []
        self._end_phase_if_complete()
        if parity == self.parity:
            missing = f"{self.count - self.arrivals} arrivals and {self.expected_bytes} bytes"
            raise Fault(f"a deadlock: an mbarrier waits for {missing} that never come")

    def _end_phase_if_complete(self) -> None:
        if self.arrivals == self.count and not self.expected_bytes and not self.copies:
            self.arrivals, self.parity = 0, 1 - self.parity


def mbarrier_at(threads, offset: int) -> MBarrier:
    if offset not in threads.mbarriers:
        raise Fault("an mbarrier that was never initialised")
    return threads.mbarriers[offset]


def mbarrier(instruction):
    action, operands = instruction.modifiers[0], instruction.operands
    if action not in ("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait"):
        raise NotImplementedError
    is_wait = action.endswith("wait")
    if is_wait and not instruction.has("parity"):
        raise NotImplementedError
    target, address, *rest = [None, *operands] if isinstance(operands[0], Address) else operands
    write, addresses, read_value = writer(target), address_reader(address), reader(rest[0] if rest else 1, "u32")
    counts_bytes = instruction.has("expect_tx")

    def step(threads):
        registers = threads.registers
        offsets = threads.shared.locate(threads.of_active(threads.block), threads.of_active(addresses(registers)), 8)
        # The lanes that do the same to the same barrier are handled together.
        requests, repeats = np.unique(offsets << 32 | threads.of_active(read_value(registers)), return_counts=True)
        for request, lanes in zip(requests.tolist(), repeats.tolist(), strict=True):
            offset, value = divmod(request, 1 << 32)
            if action == "init":
                threads.mbarriers[offset] = MBarrier(value)
            elif action == "inval":
                del threads.mbarriers[offset]
            elif is_wait:
                mbarrier_at(threads, offset).wait(value & 1, threads.shared)
            else:
                barrier = mbarrier_at(threads, offset)
                if counts_bytes:
                    barrier.expected_bytes += lanes * value
                if action == "arrive":
                    barrier.arrive(lanes if counts_bytes else lanes * value)
        write(registers, np.full(registers.lanes, is_wait))

    return step


def barrier(instruction):
    """Threads in lockstep reach a barrier together, so it only has to be noted."""
    allow_only(instruction, "sync", "cta", "aligned", "warp")
    if instruction.has("warp"):
        return lambda threads: None
    return lambda threads: threads.races.barrier()


def fence(instruction):
    def proxy_fence(threads):
        if threads.proxy:
            threads.proxy.fence(np.unique(threads.of_active(threads.block)))

    return proxy_fence if instruction.has("async") else lambda threads: None


def check_nothing_in_flight(threads) -> None:
    """A block that ends hands its shared memory to the next, so no tensor copy may still be using it."""
    blocks = set(threads.blocks.tolist())
    is_loading = any(each.copies and at // threads.shared.stride in blocks for at, each in threads.mbarriers.items())
    is_storing = any(store.offsets.size for group in threads.stores.groups for store in group)
    if is_loading or is_storing:
        raise Fault("a block ends with a copy in flight")


DECODERS = {"bar": barrier, "barrier": barrier, "fence": fence, "mbarrier": mbarrier, "membar": fence}
