"""How the Triton matmul reads an affine matrix, and turns its codes into weights in registers.

The weights are worked out in float32 and rounded to bfloat16, exactly as `Matrix.unpack` does. As in `unpack.py`, only
instructions that Ampere has are used, and no scalar that is computed at run time meets the codes.
"""

import triton
import triton.language as tl

from tomlm.core.kernels.cuda.triton import affine_tiling, matmul_tiling
from tomlm.core.kernels.cuda.triton.affine_tiling import RecordLayout
from tomlm.core.kernels.cuda.triton.unpack import BOTH, as_float16, mask_and_flip, round_pair

PAIRS = tl.constexpr(matmul_tiling.STEP_WORDS)
PIECES = tl.constexpr(affine_tiling.PIECES)
TWO_TO_23 = tl.constexpr(0x4B000000)
"""An integer in the low bits of this float32 makes 2**23 plus that integer."""


@triton.jit
def unpack_piece(
    words: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    step: tl.tensor,
    piece: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Returns the first and the second weight of each of a piece's pairs.

    For each output, `words` points to the step's first word, and `scales` and `factors` to the row's first record.
    """
    codes = tl.zeros((1, PAIRS), tl.uint32)
    for plane in tl.static_range(len(LAYOUT.planes)):
        codes |= _load_plane(words, piece, LAYOUT.planes[plane][0], LAYOUT.planes[plane][1])

    scale = _load_number(scales, step, piece, OUTPUTS, LAYOUT.groups, 0)
    if factors is not None:
        scale *= _load_number(factors, step, piece, OUTPUTS, LAYOUT.blocks, 0)
    if LAYOUT.encoding.offset == "zero_point":
        zero = 2.0**23 + _load_number(scales, step, piece, OUTPUTS, LAYOUT.groups, 1)
    elif len(LAYOUT.table_words) > 0:
        zero = 2.0**23 + 128
        codes = _look_up(codes, LAYOUT)
    else:
        zero = 2.0**23 + LAYOUT.encoding.zero
    first = (mask_and_flip(codes, 0xFF, TWO_TO_23).to(tl.float32, bitcast=True) - zero) * scale
    second = (mask_and_flip(codes >> 16, 0xFF, TWO_TO_23).to(tl.float32, bitcast=True) - zero) * scale
    if LAYOUT.encoding.offset == "added":
        offset = _load_number(scales, step, piece, OUTPUTS, LAYOUT.groups, 1)
        if factors is not None:
            offset *= _load_number(factors, step, piece, OUTPUTS, LAYOUT.blocks, 1)
        first, second = first + offset, second + offset
    return round_pair(first, second)


@triton.jit
def _load_plane(words: tl.tensor, piece: tl.constexpr, WIDTH: tl.constexpr, LOWER: tl.constexpr) -> tl.tensor:
    """Returns one plane's bits of each pair's codes, in their places. This mirrors `place_in_plane`."""
    pairs = tl.arange(0, PAIRS)[None, :]
    if WIDTH == 8:
        fields = tl.load(words + piece // 2 * PAIRS + pairs) >> (piece % 2 * 8)
    elif WIDTH == 4:
        fields = tl.load(words + pairs) >> (piece * 4)
    else:
        shifts = (pairs // (4 * WIDTH) * PIECES * WIDTH).to(tl.uint32)
        fields = tl.load(words + 4 * LOWER + pairs % (4 * WIDTH)) >> shifts >> (piece * WIDTH)
    return (fields & (((1 << WIDTH) - 1) * BOTH)) << LOWER


@triton.jit
def _load_number(
    records: tl.tensor,
    step: tl.tensor,
    piece: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RECORD: tl.constexpr,
    ARRAY: tl.constexpr,
) -> tl.tensor:
    """Returns a piece's entries of one array in float32: one an output, or one a pair if its halves differ."""
    BYTE: tl.constexpr = _byte_of(RECORD, ARRAY, piece)
    word = tl.cast(step, tl.uint32) // RECORD.steps_per_record * (RECORD.halves * RECORD.half_words) + BYTE // 4
    if RECORD.halves == 2:
        word += (tl.arange(0, PAIRS)[None, :] // (PAIRS // 2) * RECORD.half_words).to(tl.uint32)
    bits = tl.load(records + word.to(tl.int64) * OUTPUTS) >> (BYTE % 4 * 8)
    DTYPE: tl.constexpr = RECORD.dtypes[ARRAY]
    if DTYPE == "float16":
        number = as_float16(bits).to(tl.float32)
    elif DTYPE == "bfloat16":
        number = (bits << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "uint8":
        number = mask_and_flip(bits, 0xFF, TWO_TO_23).to(tl.float32, bitcast=True) - 2.0**23
    elif DTYPE == "int8":  # With its sign flipped, it is raised by 128.
        number = mask_and_flip(bits, 0xFF, TWO_TO_23 + 128).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif DTYPE == "float8_e4m3fn":  # With one more bit of exponent, it is a float16 of 1/256 the value.
        number = as_float16(mask_and_flip(bits << 7, 0x3F80, (bits << 8) & 0x8000)).to(tl.float32) * 256
    else:
        number = bits.to(tl.float32, bitcast=True)
    return number


@triton.jit
def _look_up(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Returns the table's entry for each half of a word, in that half's low byte."""
    # `prmt` picks each byte of its result from eight, by a nibble of its selector. The second code's is the third.
    selectors = codes | (codes >> 8)
    low = _permute(LAYOUT.table_words[0], LAYOUT.table_words[1], selectors & 0x0707)
    high = _permute(LAYOUT.table_words[2], LAYOUT.table_words[3], selectors & 0x0707)
    return _permute(low, high, mask_and_flip(selectors >> 1, 0x0404, 0x0200))


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    operands = [tl.cast(low, tl.uint32), tl.cast(high, tl.uint32), selectors]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.constexpr_function
def _byte_of(record: RecordLayout, array: int, piece: int) -> int:
    return record.byte_of(array, piece)
