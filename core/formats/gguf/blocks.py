"""GGUF's block types, taken apart into the codes and scales of our own encodings. No weight changes.

Each function here takes one block to a row, and gives a byte for each weight's code and the encoding's other arrays.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, Q4_K
from jaxtyping import UInt8

from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import NamedEncoding

Bytes = UInt8[np.ndarray, "blocks _bytes"]
Arrays = dict[str, np.ndarray]

SUPER_BLOCK = 256
"""In the K types and IQ4_XS, a group's scale is a small integer, times a float16 that this many weights share."""


@dataclasses.dataclass(frozen=True)
class BlockType:
    encoding: NamedEncoding | Affine
    group: int
    take_apart: Callable[[Bytes], Arrays]


def _cut(blocks: Bytes, *widths: int) -> list[Bytes]:
    """The fields of these widths, and then the rest."""
    return np.split(blocks, np.cumsum(widths), axis=1)


def _half(field: Bytes) -> np.ndarray:
    return np.ascontiguousarray(field).view(np.float16)


def _spread(field: Bytes, bits: int, run: int) -> Bytes:
    """Give each number a byte. A run of bytes holds its first numbers in its low bits, its next ones above those."""
    runs = np.ascontiguousarray(field).reshape(len(field), -1, run)
    planes = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).reshape(len(field), -1)


def _signed(numbers: Bytes) -> np.ndarray:
    """Six-bit scales that are stored plus 32."""
    return numbers.view(np.int8) - np.int8(32)


def _q8_0(blocks: Bytes) -> Arrays:
    scale, codes = _cut(blocks, 2)
    return {"codes": codes, "scales": _half(scale)}


def _q4_0(blocks: Bytes) -> Arrays:
    scale, codes = _cut(blocks, 2)
    return {"codes": _spread(codes, 4, 16), "scales": _half(scale)}


def _q4_1(blocks: Bytes) -> Arrays:
    scale, offset, codes = _cut(blocks, 2, 2)
    return {"codes": _spread(codes, 4, 16), "scales": _half(scale), "offsets": _half(offset)}


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    codes: Bytes = _spread(low, 4, 16) | np.unpackbits(high, axis=1, bitorder="little") << 4
    return codes


def _q5_0(blocks: Bytes) -> Arrays:
    scale, high, low = _cut(blocks, 2, 4)
    return {"codes": _five_bits(high, low), "scales": _half(scale)}


def _q5_1(blocks: Bytes) -> Arrays:
    scale, offset, high, low = _cut(blocks, 2, 2, 4)
    return {"codes": _five_bits(high, low), "scales": _half(scale), "offsets": _half(offset)}


def _with_minimums(codes: Bytes, scales: Bytes, minimums: Bytes, factor: Bytes, minimum_factor: Bytes) -> Arrays:
    """The K types subtract each group's minimum, where our encoding adds an offset."""
    small = {"scales": scales.astype(np.int8), "offsets": -minimums.astype(np.int8)}
    return {"codes": codes, "factors": _half(factor), "offset_factors": _half(minimum_factor)} | small


def _q2_k(blocks: Bytes) -> Arrays:
    scales, codes, factor, minimum_factor = _cut(blocks, 16, 64, 2)
    return _with_minimums(_spread(codes, 2, 32), scales & 15, scales >> 4, factor, minimum_factor)


def _q3_k(blocks: Bytes) -> Arrays:
    high, low, low_scales, high_scales, factor = _cut(blocks, 32, 64, 8, 4)
    codes = _spread(low, 2, 32) | _spread(high, 1, 32) << 2
    scales = _spread(low_scales, 4, 8) | _spread(high_scales, 2, 4) << 4
    return {"codes": codes, "scales": _signed(scales), "factors": _half(factor)}


def _q4_k(blocks: Bytes) -> Arrays:
    factor, minimum_factor, scales, codes = _cut(blocks, 2, 2, 12)
    return _with_minimums(_spread(codes, 4, 32), *Q4_K.get_scale_min(scales), factor, minimum_factor)


def _q5_k(blocks: Bytes) -> Arrays:
    factor, minimum_factor, scales, high, low = _cut(blocks, 2, 2, 12, 32)
    codes = _spread(low, 4, 32) | _spread(high, 1, 32) << 4
    return _with_minimums(codes, *Q4_K.get_scale_min(scales), factor, minimum_factor)


def _q6_k(blocks: Bytes) -> Arrays:
    low, high, scales, factor = _cut(blocks, 128, 64, 16)
    codes = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    return {"codes": codes, "scales": scales.view(np.int8), "factors": _half(factor)}


def _iq4_xs(blocks: Bytes) -> Arrays:
    factor, high_scales, low_scales, codes = _cut(blocks, 2, 2, 4)
    scales = _spread(low_scales, 4, 1) | _spread(high_scales, 2, 1) << 4
    return {"codes": _spread(codes, 4, 16), "scales": _signed(scales), "factors": _half(factor)}


def _mxfp4(blocks: Bytes) -> Arrays:
    exponent, codes = _cut(blocks, 1)
    return {"codes": _spread(codes, 4, 16), "scales": exponent}


_two_level = functools.partial(Affine, scale_dtype="int8", factor_dtype="float16", block=SUPER_BLOCK)

BLOCK_TYPES = {
    Type.Q8_0: BlockType("int8", 32, _q8_0),
    Type.Q4_0: BlockType("int4", 32, _q4_0),
    Type.MXFP4: BlockType("fp4", 32, _mxfp4),
    Type.Q4_1: BlockType(Affine(4, offset="added"), 32, _q4_1),
    Type.Q5_0: BlockType(Affine(5, zero=16), 32, _q5_0),
    Type.Q5_1: BlockType(Affine(5, offset="added"), 32, _q5_1),
    Type.Q2_K: BlockType(_two_level(2, offset="added"), 16, _q2_k),
    Type.Q3_K: BlockType(_two_level(3, zero=4), 16, _q3_k),
    Type.Q4_K: BlockType(_two_level(4, offset="added"), 32, _q4_k),
    Type.Q5_K: BlockType(_two_level(5, offset="added"), 32, _q5_k),
    Type.Q6_K: BlockType(_two_level(6, zero=32), 16, _q6_k),
    Type.IQ4_NL: BlockType(Affine(4, table=IQ4_NL.kvalues), 32, _q4_0),
    Type.IQ4_XS: BlockType(_two_level(4, table=IQ4_NL.kvalues), 32, _iq4_xs),
}
