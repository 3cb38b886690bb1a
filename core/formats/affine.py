"""The general encoding, into which published formats are repacked with no change to any weight."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from tomlm.core.formats import bits

FloatName = Literal["float16", "bfloat16", "float32"]
ScaleName = Literal["float16", "bfloat16", "float32", "int8", "float8_e4m3fn"]

SMALLEST_GROUP = 16
"""The fast kernels read groups of a multiple of this many inputs, and whole rows."""
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each 4-bit float, which makes a table of integers."""


@dataclasses.dataclass(frozen=True)
class Affine:
    """A weight is `(value - zero) * scale + offset`, where its value is its code, or that code's entry in a table.

    A matrix in this encoding has these arrays, each with a row for every output:

    - `values`: the codes, packed as `bits.py` says.
    - `scales`: one for each group of inputs.
    - `offsets`, if `offset` is set: a zero point or an offset for each group.
    - `factors`, if `factor_dtype` is set: one for each block of inputs, by which its groups' scales are multiplied.
    - `offset_factors`, if there are both factors and offsets: the same for the offsets.
    """

    bits: int
    scale_dtype: ScaleName = "float16"
    zero: int = 0
    table: tuple[int, ...] = ()
    """For 4-bit codes, the 16 values that they stand for, from -128 to 127."""
    offset: Literal["zero_point", "added"] | None = None
    """A zero point is a byte that takes the place of `zero`. An added offset has the dtype of the scales."""
    factor_dtype: FloatName | None = None
    block: int = 0
    """How many inputs share a factor: a multiple of the group, or 0 for the whole row."""
    ordered: bool = False
    """Whether the matrix has an `order`, which names the input that each of its columns multiplies."""

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8 or not 0 <= self.zero < 1 << self.bits or self.block < 0:
            raise ValueError(f"{self!r} needs 2 to 8 bits, a zero that is a code, and a block that is not negative")
        is_table = self.bits == 4 and len(self.table) == 16 and all(-128 <= value < 128 for value in self.table)
        if self.table and (not is_table or self.zero or self.offset):
            raise ValueError("a table gives 4-bit codes 16 values that fit in a byte, with no zero and no offset")
        if self.offset == "zero_point" and (self.zero or self.factor_dtype):
            raise ValueError("zero points go with neither a constant zero nor factors")

    def __str__(self) -> str:
        return f"{'table' if self.table else 'affine'}{self.bits}"

    @property
    def group_fields(self) -> dict[str, np.dtype[Any]]:
        """The arrays that have an entry for each group, and their dtypes."""
        fields = {"scales": jnp.dtype(self.scale_dtype)}
        if self.offset:
            fields["offsets"] = jnp.dtype(self.scale_dtype if self.offset == "added" else np.uint8)
        return fields

    @property
    def block_fields(self) -> dict[str, np.dtype[Any]]:
        """The arrays that have an entry for each block, and their dtypes."""
        if self.factor_dtype is None:
            return {}
        names = ("factors", "offset_factors") if self.offset else ("factors",)
        return dict.fromkeys(names, jnp.dtype(self.factor_dtype))

    def array_shapes(self, shape: tuple[int, ...], group: int) -> dict[str, jax.ShapeDtypeStruct]:
        *rows, inputs = shape
        groups, blocks = math.ceil(inputs / group), math.ceil(inputs / (self.block or inputs))
        arrays = {"values": jax.ShapeDtypeStruct((*rows, bits.packed_bytes(inputs, self.bits)), np.uint8)}
        arrays |= {name: jax.ShapeDtypeStruct((*rows, groups), dtype) for name, dtype in self.group_fields.items()}
        arrays |= {name: jax.ShapeDtypeStruct((*rows, blocks), dtype) for name, dtype in self.block_fields.items()}
        if self.ordered:
            arrays["order"] = jax.ShapeDtypeStruct((*rows[:-1], inputs), np.int32)
        return arrays

    def decode(self, arrays: dict[str, Any], inputs: int, group: int) -> Any:
        """The weights in float32, with the columns as they are stored. The arrays are all NumPy's, or all JAX's."""
        packed = arrays["values"]

        def for_each_input(name: str, span: int) -> Any:
            numbers = arrays[name].astype(np.float32)
            return numbers if numbers.shape[-1] == 1 else numbers.repeat(span, axis=-1)[..., :inputs]

        def with_factor(name: str, factor: str) -> Any:
            numbers = for_each_input(name, group)
            return numbers * for_each_input(factor, self.block) if self.factor_dtype else numbers

        unpack = bits.unpack if isinstance(packed, np.ndarray) else bits.unpack_traced
        codes = unpack(packed, self.bits)[..., :inputs]
        if self.table:
            values = packed.__array_namespace__().asarray(self.table, np.float32)[codes]
        else:
            zero = for_each_input("offsets", group) if self.offset == "zero_point" else self.zero
            values = codes.astype(np.float32) - zero
        weights = values * with_factor("scales", "factors")
        return weights + with_factor("offsets", "offset_factors") if self.offset == "added" else weights

    def random_arrays(
        self, random: np.random.Generator, shape: tuple[int, ...], group: int, deviation: float
    ) -> dict[str, np.ndarray]:
        """Arrays in which every code may occur and every number varies, for weights of about this deviation."""
        shapes, levels = self.array_shapes(shape, group), 1 << self.bits
        step = deviation / np.std(self.table or range(levels))
        offset = self.zero - levels / 2  # In steps. It centres the weights.
        typical = {"scales": step, "offsets": levels / 2 if self.offset == "zero_point" else offset * step}
        if self.factor_dtype:
            typical = {"scales": 32, "factors": step / 32, "offsets": 32, "offset_factors": offset * step / 32}
        arrays = {"values": random.integers(0, 256, shapes.pop("values").shape, np.uint8)}
        if order := shapes.pop("order", None):
            arrays["order"] = random.random(order.shape).argsort().astype(np.int32)
        for name, like in shapes.items():
            arrays[name] = ((0.75 + random.random(like.shape, np.float32) / 2) * typical[name]).astype(like.dtype)
        return arrays
