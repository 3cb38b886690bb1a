"""The weight of a linear map, plain or quantised."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from tomlm.core.formats import bits
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import CODECS, AnyArray, Band, Encoding, Mixed

GROUP_ARRAYS, BLOCK_ARRAYS = ("scales", "offsets"), ("factors", "offset_factors")
ROW_ARRAYS = ("values", *GROUP_ARRAYS, *BLOCK_ARRAYS)
"""The arrays that have a row for each output."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """An `[*experts, out, in]` weight: `values` times one scale for each `group` inputs of a row.

    `encodings.py` says what the arrays of each encoding are. Rows never share a scale, so they can be cut, reordered
    and joined freely. Leaves are device arrays, NumPy arrays or abstract shapes. A `tiled` matrix is in the private
    order of the kernels that tiled it. The `values` of a `Mixed` matrix are a `Matrix` for each band.
    """

    values: Any
    scales: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    encoding: Encoding = dataclasses.field(default="plain", metadata={"static": True})
    group: int = dataclasses.field(default=0, metadata={"static": True})
    tiled: bool = dataclasses.field(default=False, metadata={"static": True})
    offsets: Any = None
    factors: Any = None
    offset_factors: Any = None
    order: Any = None
    """`[*experts, in]`: the input that each column multiplies, if the encoding is ordered."""

    @classmethod
    def plain(cls, values: Any) -> "Matrix":
        return cls(values, None, tuple(values.shape))

    @classmethod
    def from_codes(
        cls, codes: UInt8[np.ndarray, "*rows inputs"], encoding: Encoding, group: int, **arrays: np.ndarray
    ) -> "Matrix":
        """A packed matrix, from a byte for each weight's code and the encoding's other arrays."""
        return cls.from_packed(bits.pack(codes, code_bits(encoding)), codes.shape, encoding, group, **arrays)

    @classmethod
    def from_packed(
        cls, values: np.ndarray, shape: tuple[int, ...], encoding: Encoding, group: int, **arrays: np.ndarray
    ) -> "Matrix":
        """A packed matrix, from arrays of the encoding's dtypes. Each array may have any shape of the right size."""
        like = cls.abstract(shape, np.float32, encoding, group)
        arrays["values"] = np.ascontiguousarray(values).view(like.values.dtype)
        dtypes = {name: array.dtype for name, array in like.arrays().items()}
        assert dtypes == {name: array.dtype for name, array in arrays.items()}, f"{encoding!r} needs {dtypes}"
        shaped: dict[str, Any] = {name: arrays[name].reshape(array.shape) for name, array in like.arrays().items()}
        return dataclasses.replace(like, **shaped)

    @classmethod
    def abstract(cls, shape: tuple[int, ...], dtype: DTypeLike, encoding: Encoding, group: int) -> "Matrix":
        """A matrix of shapes alone. `dtype` matters only to the plain encoding."""
        *experts, outputs, inputs = shape
        if encoding == "plain":
            return cls.plain(jax.ShapeDtypeStruct(shape, dtype))
        if isinstance(encoding, Mixed):
            return cls.of_bands(
                [
                    cls.abstract((*experts, band.rows, inputs), dtype, band.encoding, band.group)
                    for band in encoding.bands
                ]
            )
        if isinstance(encoding, Affine):
            arrays: dict[str, Any] = encoding.array_shapes(shape, group)
            return cls(shape=shape, encoding=encoding, group=group, **arrays)
        codec = CODECS[encoding]
        values = jax.ShapeDtypeStruct((*experts, outputs, inputs // codec.per_value), codec.value_dtype)
        scales = jax.ShapeDtypeStruct((*experts, outputs, math.ceil(inputs / group)), codec.scale_dtype)
        return cls(values, scales, shape, encoding, group)

    @classmethod
    def random(
        cls, random: np.random.Generator, shape: tuple[int, ...], encoding: Encoding, group: int, deviation: float
    ) -> "Matrix":
        """A packed NumPy matrix whose weights have about this standard deviation."""
        like = cls.abstract(shape, np.float32, encoding, group)
        if isinstance(encoding, Affine):
            arrays: dict[str, Any] = encoding.random_arrays(random, shape, group, deviation)
            return dataclasses.replace(like, **arrays)
        codec = CODECS[encoding]
        scales = np.full(like.scales.shape, codec.scale_for(deviation), like.scales.dtype)
        return dataclasses.replace(like, values=codec.random_values(random, like.values.shape), scales=scales)

    @classmethod
    def of_bands(cls, bands: Sequence["Matrix"]) -> "Matrix":
        """The rows of several matrices end to end, each staying as it is."""
        if len(bands) == 1:
            return bands[0]
        forms = []
        for band in bands:
            assert not isinstance(band.encoding, Mixed)
            forms.append(Band(band.shape[-2], band.encoding, band.group))
        *experts, _, inputs = bands[0].shape
        return cls(tuple(bands), None, (*experts, sum(form.rows for form in forms), inputs), Mixed(tuple(forms)))

    @classmethod
    def concatenate(cls, matrices: Sequence["Matrix"], axis: int) -> "Matrix":
        """Join the rows or the experts of NumPy matrices that are packed alike. Rows must share their `order`."""
        first = matrices[0]
        names = ROW_ARRAYS if axis == len(first.shape) - 2 else (*ROW_ARRAYS, "order")
        shape = (*first.shape[:axis], sum(each.shape[axis] for each in matrices), *first.shape[axis + 1 :])
        return first.remade(names, lambda name: np.concatenate([getattr(each, name) for each in matrices], axis), shape)

    @property
    def bands(self) -> tuple["Matrix", ...]:
        """The runs of rows that are encoded alike. A kernel is given one at a time."""
        return tuple(self.values) if isinstance(self.encoding, Mixed) else (self,)

    def arrays(self) -> dict[str, Any]:
        """The arrays that the encoding has, by name."""
        return {name: array for name in (*ROW_ARRAYS, "order") if (array := getattr(self, name)) is not None}

    def without_order(self) -> "Matrix":
        """The matrix that multiplies inputs which are already in its order."""
        if not isinstance(self.encoding, Affine):
            return self
        return dataclasses.replace(self, encoding=dataclasses.replace(self.encoding, ordered=False), order=None)

    def take(self, index: Any) -> "Matrix":
        """Index the leading axis: rows of a matrix, or experts of a stack."""
        names = ROW_ARRAYS if len(self.shape) == 2 else (*ROW_ARRAYS, "order")
        taken = self.remade(names, lambda name: getattr(self, name)[index], self.shape)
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
        if isinstance(self.encoding, Mixed):
            bands = [band._decode().astype(np.float32) for band in self.bands]
            return bands[0].__array_namespace__().concatenate(bands, axis=-2)
        if isinstance(self.encoding, Affine):
            weights = self.encoding.decode(self.arrays(), self.shape[-1], self.group)
            if self.order is None:
                return weights
            return weights.__array_namespace__().take_along_axis(weights, self.order.argsort()[..., None, :], axis=-1)
        codec = CODECS[self.encoding]
        scales = codec.decode_scales(self.scales)
        if scales.shape[-1] > 1:
            scales = scales.repeat(self.group, axis=-1)[..., : self.shape[-1]]
        return codec.decode_values(self.values) * scales

    def remade(self, names: Sequence[str], make: Callable[[str], Any], shape: tuple[int, ...]) -> "Matrix":
        """A matrix of this shape, in which those of the named arrays that it has are made anew."""
        made = {name: make(name) for name in names if getattr(self, name) is not None}
        return dataclasses.replace(self, shape=shape, **made)


def code_bits(encoding: Encoding) -> int:
    """The width of one weight's code in a packed encoding."""
    return encoding.bits if isinstance(encoding, Affine) else 8 // CODECS[encoding].per_value
