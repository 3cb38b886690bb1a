"""The weight of a linear map, plain or quantised."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Encoding = Literal["plain", "int8", "int4", "fp8", "fp4"]
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """An `[*experts, out, in]` weight: `values` times one scale for each `group` inputs of a row.

    | encoding | values                                   | scales                 |
    |----------|------------------------------------------|------------------------|
    | plain    | float32 or bfloat16                      | none                   |
    | int8     | int8                                     | float16                |
    | int4     | uint8: two of (value + 8), low one first | float16                |
    | fp8      | float8_e4m3fn                            | float32                |
    | fp4      | uint8: two E2M1 codes, low one first     | uint8: exponent + 127  |

    Rows never share a scale, so they can be cut, reordered and joined freely. Leaves are device arrays, NumPy arrays
    or abstract shapes. A `tiled` matrix is in the private order of the kernels that tiled it.
    """

    values: Any
    scales: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    encoding: Encoding = dataclasses.field(default="plain", metadata={"static": True})
    group: int = dataclasses.field(default=0, metadata={"static": True})
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def plain(cls, values: Any) -> "Matrix":
        return cls(values, None, tuple(values.shape))

    @classmethod
    def abstract(cls, shape: tuple[int, ...], dtype: DTypeLike, encoding: Encoding, group: int) -> "Matrix":
        """Shapes alone. `dtype` matters only to the plain encoding."""
        if encoding == "plain":
            return cls.plain(jax.ShapeDtypeStruct(shape, dtype))
        value_dtype, per_byte, scale_dtype = {
            "int8": (jnp.int8, 1, jnp.float16),
            "int4": (jnp.uint8, 2, jnp.float16),
            "fp8": (jnp.float8_e4m3fn, 1, jnp.float32),
            "fp4": (jnp.uint8, 2, jnp.uint8),
        }[encoding]
        *rows, inputs = shape
        values = jax.ShapeDtypeStruct((*rows, inputs // per_byte), value_dtype)
        return cls(values, jax.ShapeDtypeStruct((*rows, -(-inputs // group)), scale_dtype), shape, encoding, group)

    def take(self, index: Any) -> "Matrix":
        """Index the leading axis: rows of a matrix, or experts of a stack."""
        taken: Matrix = jax.tree.map(lambda leaf: leaf[index], self)
        return dataclasses.replace(taken, shape=(*taken.values.shape[:-1], self.shape[-1]))

    def unpack(self, dtype: DTypeLike) -> Float[Array, "*rows inputs"]:
        values = jnp.asarray(self.values)
        if self.encoding == "plain":
            return values.astype(dtype)
        scales = jnp.asarray(self.scales).astype(jnp.float32)
        if self.encoding in ("int4", "fp4"):
            codes = jnp.stack([values & 15, values >> 4], axis=-1).reshape(self.shape).astype(jnp.int32)
            values = codes - 8 if self.encoding == "int4" else jnp.asarray(FP4_VALUES, jnp.float32)[codes]
        if self.encoding == "fp4":
            scales = jax.lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
        if scales.shape[-1] > 1:
            scales = jnp.repeat(scales, self.group, axis=-1)[..., : self.shape[-1]]
        return (values.astype(jnp.float32) * scales).astype(dtype)
