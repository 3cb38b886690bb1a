"""Global and shared memory. An access has one address for each lane, and moves 1, 2, 4, 8 or 16 bytes at each."""

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.parser import SHARED_START
from tests.ptx.registers import UNSIGNED

POISON = 0xFF
CHUNK = 16
"""The widest access, and the unit in which swizzles and asynchronous hazards are tracked."""
WORDS = UNSIGNED | {CHUNK: np.dtype(np.complex128)}
"""For each size of access, a type that NumPy copies quickly."""
BUFFER_BITS = 40
"""Each buffer has a region of the address space to itself, so no stray access can reach a neighbour."""


def poisoned(shape, dtype) -> np.ndarray:
    return np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, POISON, np.uint8).view(dtype).reshape(shape)


def swizzle(addresses: np.ndarray, width: int) -> np.ndarray:
    """Where the chunks of rows that are `width` bytes wide really lie. A width of 16 means no swizzle."""
    return addresses ^ (((addresses >> 7) & (width // CHUNK - 1)) << 4)


def _word_indices(offsets: np.ndarray, size: int) -> np.ndarray:
    if np.bitwise_or.reduce(offsets, axis=None) & (size - 1):
        raise Fault(f"a misaligned access of {size} bytes")
    return offsets >> (size.bit_length() - 1)


class GlobalMemory:
    def __init__(self):
        self._buffers: dict[int, np.ndarray] = {}

    def add(self, array: np.ndarray, writable: bool) -> int:
        """Map a contiguous array, without copying it, and return its address."""
        buffer = array.reshape(-1).view(np.uint8)
        buffer.flags.writeable = writable
        self._buffers[len(self._buffers) + 1] = buffer
        return len(self._buffers) << BUFFER_BITS

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        data = np.empty(addresses.shape, WORDS[size])
        for lanes, words, indices in self._locate(addresses, size):
            data[lanes] = words.take(indices)
        return data

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        for lanes, words, indices in self._locate(addresses, data.itemsize):
            if not words.flags.writeable:
                raise Fault("a store to an input")
            words[indices] = data[lanes]

    def tail(self, address: int) -> np.ndarray:
        """The bytes from `address` to the end of its buffer."""
        return self._buffers[address >> BUFFER_BITS][address % (1 << BUFFER_BITS) :]

    def _locate(self, addresses: np.ndarray, size: int):
        """Yields, for each buffer that is touched: the lanes that touch it, its words, and the lanes' indices."""
        if not addresses.size:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        number = lowest >> BUFFER_BITS
        if highest >> BUFFER_BITS != number:
            for number in np.unique(addresses >> BUFFER_BITS):
                lanes = addresses >> BUFFER_BITS == number
                yield from ((lanes, *found) for _, *found in self._locate(addresses[lanes], size))
            return
        start, buffer = number << BUFFER_BITS, self._buffers.get(number)
        if buffer is None or highest + size > start + buffer.size:
            nearest = (highest + (1 << BUFFER_BITS - 1)) >> BUFFER_BITS
            raise Fault(
                f"a global access out of bounds, at byte {highest - (nearest << BUFFER_BITS)} of buffer {nearest}"
            )
        yield ..., buffer[: buffer.size // size * size].view(WORDS[size]), _word_indices(addresses - start, size)


class SharedMemory:
    """The shared memory of many blocks, end to end. `locate` turns a block's addresses into offsets in the whole."""

    def __init__(self, blocks: int, size: int):
        self.end = SHARED_START + size
        self.stride = -(-self.end // 1024) * 1024  # Every block's swizzles then start in the same phase.
        data = poisoned(blocks * self.stride, np.uint8)
        self._words = {size: data.view(dtype) for size, dtype in WORDS.items()}

    def locate(self, blocks: np.ndarray | int, addresses: np.ndarray, size: int) -> np.ndarray:
        if addresses.size and (addresses.min() < SHARED_START or addresses.max() + size > self.end):
            raise Fault("a shared access out of bounds")
        return blocks * self.stride + addresses

    def load(self, offsets: np.ndarray, size: int) -> np.ndarray:
        return self._words[size].take(_word_indices(offsets, size))

    def store(self, offsets: np.ndarray, data: np.ndarray) -> None:
        self._words[data.itemsize][_word_indices(offsets, data.itemsize)] = data

    def poison(self, offsets: np.ndarray, size: int) -> None:
        self.store(offsets, poisoned(1, WORDS[size]))
