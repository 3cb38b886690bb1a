"""Unpacks quantised weights from 32-bit words, in the registers of a Mosaic kernel."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from tomlm.core.formats.encodings import Encoding

PER_WORD: dict[Encoding, int] = {"int8": 4, "int4": 8, "fp8": 4, "fp4": 8}
FLOAT_BITS_OF_2_TO_23 = 0x4B000000


def value(encoding: Encoding, words: Int[Array, "*shape"], index: int) -> Float[Array, "*shape"]:
    """Returns element `index` of every word, before its scale."""
    codes = words >> (index * 32 // PER_WORD[encoding])
    # An integer in the low bits of 2**23 becomes a float by one subtraction, at eight times the rate of a conversion.
    if encoding == "int8":
        return _as_float((codes & 0xFF) ^ (FLOAT_BITS_OF_2_TO_23 | 0x80)) - (2.0**23 + 128)
    if encoding == "int4":
        return _as_float((codes & 0xF) | FLOAT_BITS_OF_2_TO_23) - (2.0**23 + 8)
    if encoding == "fp4":  # Hopper has no E2M1, but its bits placed in an E4M3 give 1/64 of its value.
        codes = (codes & 7) << 2 | (codes & 8) << 4
    return lax.bitcast_convert_type(codes.astype(jnp.int8), jnp.float8_e4m3fn).astype(jnp.float32)


def scale(encoding: Encoding, stored: Array) -> Float[Array, "*shape"]:
    """Returns what `value` is to be multiplied by."""
    if encoding == "fp4":  # The scale is a bare exponent. The 64 makes up for reading the values as E4M3.
        return _as_float(stored.astype(jnp.int32) << 23) * 64
    return stored.astype(jnp.float32)


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
