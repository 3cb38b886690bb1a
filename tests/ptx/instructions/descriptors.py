"""The 64-bit descriptors through which `wgmma` and `tcgen05.mma` read a matrix in shared memory."""

import functools

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.mma import as_floats
from tests.ptx.memory import CHUNK, swizzle

SWIZZLE_WIDTHS = (CHUNK, 128, 64, 32)


def read_operand(threads, blocks, descriptors: list[int], kind: str, rows: int, transposed: bool):
    """Returns a [rows, depth] matrix for each descriptor, and the offsets that the caller must later release."""
    addresses = np.array([_chunk_addresses(descriptor, rows, transposed) for descriptor in descriptors])
    offsets = threads.shared.locate(blocks[:, None, None], addresses, CHUNK)
    threads.proxy.begin_async_read(offsets)
    threads.races.check_async_read(offsets)
    matrices = as_floats(threads.shared.load(offsets, CHUNK), kind)
    return matrices.mT if transposed else matrices, offsets


@functools.lru_cache(maxsize=4096)
def _chunk_addresses(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """Where an operand lies: [rows, 2] chunks, or if it is transposed, [16, rows / 8] chunks of 16-bit elements."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    width = SWIZZLE_WIDTHS[descriptor >> 62]
    if descriptor >> 49 & 0x1FFF:
        raise Fault("a descriptor's base offset and Blackwell's further modes are not modelled")
    if transposed:
        line, chunk = np.ogrid[:16, : rows // 8]
        if width == CHUNK:
            leading, stride = stride, leading
    else:
        line, chunk = np.ogrid[:rows, :2]
    # Eight lines of `width` bytes lie together. `stride` leads to the next eight, and `leading` to the next bytes.
    along = chunk * CHUNK
    return swizzle(start + line // 8 * stride + line % 8 * width + along // width * leading + along % width, width)
