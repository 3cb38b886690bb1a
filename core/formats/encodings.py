"""The encodings of a weight in memory.

Four have names of their own, and a class here that stores their numbers, reads them back and rounds to them. In each,
a weight is `value * scale`, with one scale for each group of inputs in a row. `--quantize` offers those that
`core/options.py` lists. `Affine` holds what else is published, and `Mixed` joins rows of several encodings.
"""

import dataclasses
import math
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float32

from tomlm.core.formats import rounding
from tomlm.core.formats.affine import Affine

NamedEncoding = Literal["plain", "int8", "int4", "fp8", "fp4"]
"""`plain` is float32 or bfloat16, with no scales."""


@dataclasses.dataclass(frozen=True)
class Band:
    """Neighbouring rows of a matrix that are encoded alike."""

    rows: int
    encoding: NamedEncoding | Affine
    group: int


@dataclasses.dataclass(frozen=True)
class Mixed:
    """The encoding of a fused map whose parts came packed in different ways. Each band is multiplied on its own."""

    bands: tuple[Band, ...]

    def __str__(self) -> str:
        return "+".join(str(band.encoding) for band in self.bands)


Encoding = NamedEncoding | Affine | Mixed

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

Rows = Float32[np.ndarray, "rows inputs"]
AnyArray = Any
"""A NumPy array while loading, or a JAX array inside a program."""


class Codec:
    """One packed encoding."""

    value_dtype: ClassVar[DTypeLike]
    scale_dtype: ClassVar[DTypeLike]
    per_value: ClassVar[int] = 1
    """How many weights share one stored value. Of two in a byte, the low one comes first."""

    def group_size(self, inputs: int) -> int:
        """How many inputs of a row share a scale, unless a checkpoint says otherwise. The last group may be short."""
        return 32

    def decode_values(self, values: AnyArray) -> AnyArray:
        """Each weight before its scale, in float32."""
        return values.astype(np.float32)

    def decode_scales(self, scales: AnyArray) -> AnyArray:
        return scales.astype(np.float32)

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The values and scales that come nearest to these rows."""
        raise ValueError("only a checkpoint can supply this encoding")

    def random_values(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Stored values in which every code may occur."""
        return random.integers(0, 256, shape, np.uint8).view(self.value_dtype)

    def scale_for(self, deviation: float) -> float:
        """The stored scale that gives `random_values` about this standard deviation."""
        raise NotImplementedError


class Int8(Codec):
    value_dtype = np.int8
    scale_dtype = np.float16

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        return rounding.to_integers(rows, self.group_size(rows.shape[1]), levels=128, search=False)

    def scale_for(self, deviation: float) -> float:
        return deviation / 74


class Int4(Codec):
    """Each half of a byte holds a value plus 8."""

    value_dtype = np.uint8
    scale_dtype = np.float16
    per_value = 2

    def decode_values(self, values: AnyArray) -> AnyArray:
        return (_nibbles(values) - 8).astype(np.float32)

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        codes, scales = rounding.to_integers(rows, self.group_size(rows.shape[1]), levels=8, search=True)
        nibbles = (codes + 8).view(np.uint8)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales

    def scale_for(self, deviation: float) -> float:
        return deviation / 4.6


class Fp8(Codec):
    """E4M3 floats."""

    value_dtype = jnp.float8_e4m3fn
    scale_dtype = np.float32
    LARGEST = 448

    def group_size(self, inputs: int) -> int:
        return inputs

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        scales = np.abs(rows).max(-1, keepdims=True) / np.float32(self.LARGEST)
        values = np.clip(rows * rounding.inverse(scales), -self.LARGEST, self.LARGEST)
        return values.astype(self.value_dtype), scales

    def random_values(self, random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return (random.random(shape, np.float32) - 0.5).astype(self.value_dtype)  # Random bytes would hold NaN.

    def scale_for(self, deviation: float) -> float:
        return deviation * math.sqrt(12)


class Fp4(Codec):
    """MXFP4. Each half of a byte holds an E2M1 float, and a scale is a power of two: its exponent plus 127."""

    value_dtype = np.uint8
    scale_dtype = np.uint8
    per_value = 2

    def decode_values(self, values: AnyArray) -> AnyArray:
        return values.__array_namespace__().asarray(FP4_VALUES, np.float32)[_nibbles(values)]

    def decode_scales(self, scales: AnyArray) -> AnyArray:
        return (scales.astype(np.int32) << 23).view(np.float32)

    def scale_for(self, deviation: float) -> float:
        return 127 + round(math.log2(deviation / 3))


CODECS: dict[Encoding, Codec] = {"int8": Int8(), "int4": Int4(), "fp8": Fp8(), "fp4": Fp4()}


def _nibbles(values: AnyArray) -> AnyArray:
    pairs = values.__array_namespace__().stack([values & 15, values >> 4], axis=-1)
    return pairs.reshape(*values.shape[:-1], -1).astype(np.int32)
