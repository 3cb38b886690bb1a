"""One launch of a kernel over its grid."""

import dataclasses
import math

import numpy as np

from tests.ptx import control, program
from tests.ptx.fault import Fault
from tests.ptx.memory import GlobalMemory
from tests.ptx.registers import ALL_BITS, Registers
from tests.ptx.threads import WARP, Threads

MAX_LANES = 8192
"""How many threads run at once: enough to hide Python's overhead, and few enough for the CPU's caches."""
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024


@dataclasses.dataclass(frozen=True)
class Launch:
    ptx: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: list[int]
    """The bits of each parameter."""
    tensor_maps: dict = dataclasses.field(default_factory=dict)
    """The tensor maps, by their addresses."""

    def run(self, memory: GlobalMemory) -> None:
        if self.threads > MAX_THREADS or not all(
            0 < size <= most for size, most in zip(self.grid, MAX_GRID, strict=True)
        ):
            raise Fault(f"no card launches a grid of {self.grid} with {self.threads} threads to a block")
        loaded = program.load(self.ptx)
        blocks, at_once = math.prod(self.grid), MAX_LANES // self.threads
        for first in range(0, blocks, at_once):
            registers = self._registers(loaded.kernel.parameters, np.arange(first, min(first + at_once, blocks)))
            threads = Threads(registers, self.threads, memory, self.shared_bytes, loaded.uses_async_proxy)
            threads.tensor_maps = self.tensor_maps
            with np.errstate(all="ignore"):
                control.run(loaded, threads)

    def _registers(self, parameters: list[str], blocks: np.ndarray) -> Registers:
        """The parameters and the special registers of these blocks' threads."""
        lanes = blocks.size * self.threads
        thread = np.tile(np.arange(self.threads), blocks.size)
        block = np.unravel_index(np.repeat(blocks, self.threads), self.grid, order="F")
        special = {"%laneid": thread % WARP, "%warpid": thread // WARP}
        vectors = {"%tid": (thread, 0, 0), "%ntid": (self.threads, 1, 1), "%ctaid": block, "%nctaid": self.grid}
        for name, components in vectors.items():
            special |= {f"{name}.{axis}": value for axis, value in zip("xyz", components, strict=True)}
        values = {name: np.full(lanes, value, np.uint32) for name, value in special.items()}
        for name, bits in zip(parameters, self.arguments, strict=True):
            values[name] = np.full(lanes, bits & ALL_BITS, np.uint64)
        return Registers(lanes, values)
