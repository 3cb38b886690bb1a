"""The weight of a linear map, plain or quantised."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tomlm.core.formats.encodings import CODECS, AnyArray, Encoding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """An `[*experts, out, in]` weight: `values` times one scale for each `group` inputs of a row.

    `encodings.py` says what the values and scales of each encoding are. Rows never share a scale, so they can be cut,
    reordered and joined freely. Leaves are device arrays, NumPy arrays or abstract shapes. A `tiled` matrix is in the
    private order of the kernels that tiled it.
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
        """A matrix of shapes alone. `dtype` matters only to the plain encoding."""
        if encoding == "plain":
            return cls.plain(jax.ShapeDtypeStruct(shape, dtype))
        codec = CODECS[encoding]
        *rows, inputs = shape
        values = jax.ShapeDtypeStruct((*rows, inputs // codec.per_value), codec.value_dtype)
        scales = jax.ShapeDtypeStruct((*rows, math.ceil(inputs / group)), codec.scale_dtype)
        return cls(values, scales, shape, encoding, group)

    @classmethod
    def random(
        cls, random: np.random.Generator, shape: tuple[int, ...], encoding: Encoding, group: int, deviation: float
    ) -> "Matrix":
        """A packed NumPy matrix whose weights have about this standard deviation."""
        codec, like = CODECS[encoding], cls.abstract(shape, np.float32, encoding, group)
        scales = np.full(like.scales.shape, codec.scale_for(deviation), like.scales.dtype)
        return dataclasses.replace(like, values=codec.random_values(random, like.values.shape), scales=scales)

    def take(self, index: Any) -> "Matrix":
        """Index the leading axis: rows of a matrix, or experts of a stack."""
        taken: Matrix = jax.tree.map(lambda leaf: leaf[index], self)
        return dataclasses.replace(taken, shape=(*taken.values.shape[:-1], self.shape[-1]))

    def unpack(self, dtype: DTypeLike) -> Float[Array, "*rows inputs"]:
        """The weights as numbers, inside a program."""
        weights: Array = jax.tree.map(jnp.asarray, self)._decode().astype(dtype)
        return weights

    def to_numpy(self) -> np.ndarray:
        """The weights as numbers, worked out on the host. Packed ones become float32."""
        weights: np.ndarray = jax.tree.map(np.asarray, self)._decode()
        return weights

    def _decode(self) -> AnyArray:
        if self.encoding == "plain":
            return self.values
        codec = CODECS[self.encoding]
        scales = codec.decode_scales(self.scales)
        if scales.shape[-1] > 1:
            scales = scales.repeat(self.group, axis=-1)[..., : self.shape[-1]]
        return codec.decode_values(self.values) * scales
