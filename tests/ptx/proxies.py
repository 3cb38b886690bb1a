"""Finds accesses to shared memory that nothing puts in order.

Threads use shared memory through the generic proxy. Tensor copies and `wgmma` use it through the async proxy, which
sees the threads' accesses in order only after a `fence.proxy.async`.
"""

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.memory import CHUNK, SharedMemory


class ProxyHazards:
    def __init__(self, blocks: int, shared: SharedMemory):
        chunks = blocks * shared.stride // CHUNK
        self._blocks = blocks
        self._written = np.zeros(chunks, bool)
        self._read = np.zeros(chunks, bool)
        self._async_readers = np.zeros(chunks, np.int16)

    def thread_read(self, offsets: np.ndarray) -> None:
        self._read[offsets // CHUNK] = True

    def thread_write(self, offsets: np.ndarray) -> None:
        self.check_not_in_use(offsets)
        self._written[offsets // CHUNK] = True

    def fence(self, blocks: np.ndarray) -> None:
        for accessed in (self._written, self._read):
            accessed.reshape(self._blocks, -1)[blocks] = False

    def begin_async_read(self, offsets: np.ndarray) -> None:
        chunks = offsets // CHUNK
        if self._written[chunks].any():
            raise Fault("an asynchronous read of a store that no proxy fence has covered")
        self._async_readers[chunks] += 1

    def end_async_read(self, offsets: np.ndarray) -> None:
        self._async_readers[offsets // CHUNK] -= 1

    def async_write(self, offsets: np.ndarray) -> None:
        self.check_not_in_use(offsets)
        chunks = offsets // CHUNK
        if self._written[chunks].any() or self._read[chunks].any():
            raise Fault("a tensor copy overwrites an access that no proxy fence has covered")

    def check_not_in_use(self, offsets: np.ndarray) -> None:
        if self._async_readers[offsets // CHUNK].any():
            raise Fault("a write to shared memory that a wgmma or a copy in flight still reads")
