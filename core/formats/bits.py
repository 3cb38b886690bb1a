"""Codes of 1 to 8 bits, packed end to end along a row. The first code is in the lowest bits of the first byte."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import UInt8

CHUNK = 1 << 17
"""Weights converted at a time, so that the temporaries stay in cache."""


def packed_bytes(inputs: int, bits: int) -> int:
    """The bytes in a packed row. Zeros fill it up to a multiple of eight codes."""
    return -(-inputs // 8) * bits


def pack(codes: UInt8[np.ndarray, "*rows inputs"], bits: int) -> UInt8[np.ndarray, "*rows bytes"]:
    """Pack codes that each have a byte of their own."""
    *rows, inputs = codes.shape
    flat = codes.reshape(-1, inputs)
    packed = np.empty((len(flat), packed_bytes(inputs, bits)), np.uint8)

    def convert(chunk: slice) -> None:
        items, width = widened(flat[chunk], inputs + -inputs % 8), bits
        while width % 8:  # Neighbours are merged until they fill whole bytes.
            item_bits = 8 * items.itemsize
            pairs = items.view(f"uint{2 * item_bits}")
            items = (pairs & ((1 << item_bits) - 1)) | (pairs >> item_bits << width)
            width *= 2
        used = items.view(np.uint8).reshape(len(items), -1, items.itemsize)[..., : width // 8]
        packed[chunk] = used.reshape(len(items), -1)

    in_chunks(convert, len(flat), inputs)
    return packed.reshape(*rows, -1)


def unpack(packed: UInt8[np.ndarray, "*rows bytes"], bits: int) -> UInt8[np.ndarray, "*rows inputs"]:
    """Give each code a byte of its own."""
    codes_per_item = 8 // np.gcd(bits, 8).item()
    width = bits * codes_per_item
    used = packed.reshape(*packed.shape[:-1], -1, width // 8)
    items = widened(used, codes_per_item).view(f"uint{8 * codes_per_item}")[..., 0]
    while width > bits:
        width //= 2
        half_bits = 4 * items.itemsize
        items = ((items & ((1 << width) - 1)) | (items >> width << half_bits)).view(f"uint{half_bits}")
    return items


def unpack_traced(packed: Any, bits: int) -> Any:
    """What `unpack` does, inside a program. The codes are int32."""
    runs = packed.reshape(*packed.shape[:-1], -1, bits).astype(np.int32)  # Each run of bytes holds eight codes.
    codes = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        window = runs[..., byte] if shift + bits <= 8 else runs[..., byte] | runs[..., byte + 1] << 8
        codes.append((window >> shift) & ((1 << bits) - 1))
    return packed.__array_namespace__().stack(codes, axis=-1).reshape(*packed.shape[:-1], -1)


def widened(array: np.ndarray, width: int) -> np.ndarray:
    """The array, contiguous, with zeros up to this width along its last axis."""
    if array.shape[-1] == width:
        return np.ascontiguousarray(array)
    wide = np.zeros((*array.shape[:-1], width), array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide


def in_chunks(convert: Callable[[slice], None], rows: int, weights_per_row: int) -> None:
    """Call `convert` on every run of a few rows, on all cores."""
    step = max(CHUNK // weights_per_row, 1)
    chunks = [slice(start, start + step) for start in range(0, rows, step)]
    if len(chunks) == 1:  # Starting threads would cost more than a small weight does.
        convert(chunks[0])
    else:
        with ThreadPoolExecutor() as threads:
            list(threads.map(convert, chunks))
