"""How the Triton matmul turns codes into weights, in registers. Each encoding is one function and one entry below.

A function is given words in the order of `matmul_tiling`, the number of a piece, and that piece's scales as they are
stored, in the low bits of a word. It returns each word's two weights of that piece, in bfloat16, rounded exactly as
`Matrix.unpack` rounds them. Only instructions that Ampere has are used, and none converts an integer, which is slow.

Everything here must be elementwise on the words, the scales and constants. If a scalar computed at run time takes part,
Triton no longer unpacks in the tensor cores' layout, and sends the weights through shared memory instead.
"""

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

BOTH = tl.constexpr(0x00010001)
"""Multiplying 16 bits by this puts them in both halves of a word."""
PAIR_OF_1, PAIR_OF_128, PAIR_OF_MINUS_136, PAIR_OF_2_TO_126 = (
    tl.constexpr(int(np.full(2, number, jnp.bfloat16).view(np.uint32)[0])) for number in (1, 128, -136, 2.0**126)
)


@triton.jit
def int4(words: tl.tensor, piece: tl.constexpr, scale: tl.tensor) -> tl.tuple:
    # A code in the low bits of the bfloat16 128 makes 128 + code, and the weight's value is code - 8.
    biased = mask_and_flip(words >> (4 * piece), 0x000F * BOTH, PAIR_OF_128)
    values = _fma_pairs(biased, PAIR_OF_1, PAIR_OF_MINUS_136)
    # A float16 scale is too fine for one bfloat16, but is the sum of two. The small one's product is exact.
    whole = as_float16(scale).to(tl.float32)
    large = (whole.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    correction = _multiply_pairs(values, _pair_of(whole - large))
    return _halves(_fma_pairs(values, _pair_of(whole), correction))


@triton.jit
def fp4(words: tl.tensor, piece: tl.constexpr, scale: tl.tensor) -> tl.tuple:
    byte: tl.constexpr = piece // 2
    nibble: tl.constexpr = piece % 2
    codes = (words >> (8 * byte)) & ((0x000F * BOTH) << (4 * nibble))
    # One product makes two copies of a code: one with its sign in a bfloat16's sign, the other with its magnitude at
    # the foot of the exponent. That reads as the value times 2**-126.
    tiny = (codes * (0x1040 >> (4 * nibble))) & (0x81C0 * BOTH)
    values = _multiply_pairs(tiny, PAIR_OF_2_TO_126)
    powers_of_two = (scale & 0xFF) * (BOTH << 7)  # The scale is a bfloat16's exponent as it is.
    return _halves(_multiply_pairs(values, powers_of_two))


@triton.jit
def int8(words: tl.tensor, piece: tl.constexpr, scale: tl.tensor) -> tl.tuple:
    # A code with its sign flipped, as the second byte of the float32 2**15, makes 2**15 + 128 + code.
    first = mask_and_flip(words << (8 - 8 * piece), 0xFF00, 0x47008000).to(tl.float32, bitcast=True)
    second = mask_and_flip(words >> (8 + 8 * piece), 0xFF00, 0x47008000).to(tl.float32, bitcast=True)
    factor = as_float16(scale).to(tl.float32)
    offset = -(2.0**15 + 128) * factor  # Exact, like the sums below: a float16 has only 11 bits.
    return round_pair(tl.fma(first, factor, offset), tl.fma(second, factor, offset))


@triton.jit
def fp8(words: tl.tensor, piece: tl.constexpr, scale: tl.tensor) -> tl.tuple:
    # Ampere cannot convert E4M3. With one more bit of exponent, it is a float16 of 1/256 the value.
    # Its code for NaN, which no working checkpoint holds, reads as 480.
    codes = words << (8 - 8 * piece)
    small = mask_and_flip(codes >> 1, 0x3F80 * BOTH, codes & (0x8000 * BOTH))
    factor = 256 * scale.to(tl.float32, bitcast=True)
    return round_pair(as_float16(small).to(tl.float32) * factor, as_float16(small >> 16).to(tl.float32) * factor)


UNPACKERS = {"int4": int4, "fp4": fp4, "int8": int8, "fp8": fp8}


@triton.jit
def as_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _pair_of(number: tl.tensor) -> tl.tensor:
    """Returns a word with a float32, cut to a bfloat16, in both halves."""
    _, high = _halves(number)
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [high], tl.uint32, True, 1)


@triton.jit
def mask_and_flip(bits: tl.tensor, mask: tl.tensor, flips: tl.tensor) -> tl.tensor:
    """Returns `(bits & mask) ^ flips`. The assembler would spend two instructions on it, one for each constant."""
    operands = [bits, tl.cast(mask, tl.uint32), tl.cast(flips, tl.uint32)]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def _fma_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Returns `a * b + c` for the two bfloat16s in each word, rounded once."""
    operands = [a, tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)]
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _fma_pairs(a, b, 0)  # Ampere has no plain product of pairs.


@triton.jit
def round_pair(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Rounds two float32s to bfloat16 with one instruction."""
    pair = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [first, second], tl.uint32, True, 1)
    return _halves(pair)


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tuple:
    """Returns the low and the high bfloat16 of each word."""
    return tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 1)
