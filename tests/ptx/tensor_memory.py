"""Blackwell's tensor memory: for each block, 128 lanes of 512 words, in which the tensor cores keep their sums."""

import collections
import dataclasses

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.proxies import ProxyHazards

LANES, COLUMNS = 128, 512


@dataclasses.dataclass(frozen=True)
class Product:
    """A product that has been issued, with the indices of what it uses."""

    words: list[np.ndarray]
    shared_offsets: list[np.ndarray]


class TensorMemory:
    def __init__(self, blocks: int):
        self.words = np.empty(blocks * LANES * COLUMNS, np.uint32)
        self._allocated = np.zeros(blocks, int)
        self._users = np.zeros(self.words.size, np.uint8)
        self._issued: dict[int, list[Product | None]] = collections.defaultdict(list)

    def allocate(self, block: int, columns: int) -> int:
        """Returns the first of the new columns, which start with every bit set."""
        first = int(self._allocated[block])
        if first + columns > COLUMNS:
            raise Fault("a block asks for more tensor memory than there is")
        self._allocated[block] += columns
        self.words.reshape(-1, LANES, COLUMNS)[block, :, first : first + columns] = 0xFFFFFFFF
        return first

    def locate(self, blocks, lanes, columns) -> np.ndarray:
        if np.any(lanes >= LANES) or np.any(columns >= self._allocated[blocks]):
            raise Fault("an access to tensor memory out of bounds")
        return (blocks * LANES + lanes) * COLUMNS + columns

    def check_not_in_use(self, indices: np.ndarray) -> None:
        if self._users[indices].any():
            raise Fault("an access to tensor memory that a product in flight still uses")

    def issue(self, block: int, product: Product) -> None:
        self._issued[block].append(product)
        for indices in product.words:
            self._users[indices] += 1

    def issued(self, block: int) -> int:
        return len(self._issued[block])

    def finish(self, block: int, count: int, proxy: ProxyHazards) -> None:
        """Release what the block's first `count` products use."""
        for product in filter(None, self._issued[block][:count]):
            for indices in product.words:
                self._users[indices] -= 1
            for offsets in product.shared_offsets:
                proxy.end_async_read(offsets)
        self._issued[block][:count] = [None] * count
