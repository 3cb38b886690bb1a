"""Decide each weight's canonical form (dtype, encoding, how devices share it), and convert to it."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tomlm.compiler.layers.step import Devices
from tomlm.compiler.layers.weight import Slot
from tomlm.compiler.weights.sources import Tensor, WeightSource, unpacked
from tomlm.core.contract.manifest import Split, WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.formats.affine import SMALLEST_GROUP, Affine
from tomlm.core.formats.encodings import Encoding, Mixed, NamedEncoding
from tomlm.core.formats.matrix import Matrix, code_bits
from tomlm.core.formats.quantize import choose_encoding, quantize


def describe(slot: Slot, source: WeightSource, devices: Devices, quantize_to: NamedEncoding | None) -> WeightInfo:
    """The weight's canonical form."""
    dtypes: dict[str, DTypeLike] = {
        "linear": devices.kernels.dtype,
        "table": devices.kernels.dtype,
        "operand": devices.kernels.activation_dtype,
        "int64": jnp.uint32,
    }
    encoding, group = canonical_encoding(slot, source, quantize_to)
    return WeightInfo(
        shape=slot.shape,
        dtype=jnp.dtype(dtypes.get(slot.kind, jnp.float32)).name,
        encoding=encoding,
        group=group,
        splits=tuple(_splits(slot, devices, encoding, group)),
    )


def canonical_encoding(
    slot: Slot, source: WeightSource, quantize_to: NamedEncoding | None
) -> tuple[Encoding | None, int]:
    """A weight's encoding and group size. One that comes packed stays so, since rounding it again would lose more."""
    if slot.kind not in ("linear", "table"):
        return "plain" if slot.kind == "exact" else None, 0
    if source.encoding == "plain" and quantize_to:
        return choose_encoding(quantize_to, slot.inputs, is_embedding=slot.kind == "table")
    return source.encoding, source.group


def convert(name: str, tensor: Tensor, info: WeightInfo) -> Tensor:
    """Bring a weight from the form that its source has into the canonical one."""
    if info.encoding is None:
        return np.ascontiguousarray(unpacked(tensor), jnp.dtype(info.dtype))
    if info.encoding == "plain":
        return _contiguous(Matrix.plain(unpacked(tensor)), info.dtype)
    if isinstance(tensor, Matrix) and (tensor.encoding != "plain" or isinstance(info.encoding, Mixed)):
        return Matrix.of_bands([_contiguous(band, info.dtype) for band in tensor.bands])
    try:
        return quantize(unpacked(tensor), info.encoding)
    except ValueError as error:
        raise TomlmError(f"Cannot quantise {name}: {error}. Check that the checkpoint is sound.") from None


def _contiguous(matrix: Matrix, dtype: str) -> Matrix:
    """The same weights, each array in one piece of memory. `dtype` matters only to the plain encoding."""
    cast = jnp.dtype(dtype) if matrix.encoding == "plain" else None
    contiguous: Matrix = jax.tree.map(lambda array: np.ascontiguousarray(array, cast), matrix)
    return contiguous


def _splits(slot: Slot, devices: Devices, encoding: Encoding | None, group: int) -> Iterator[Split]:
    """How the weight is sharded: its experts over `ep`, and its rows or columns over `tp`."""
    role, tp = slot.parts[0].role, devices.tp
    if slot.experts and devices.ep > 1:
        if slot.experts % devices.ep:
            raise TomlmError(f"--ep {devices.ep} does not divide the {slot.experts} experts. Choose a divisor.")
        yield Split(axis=0, over="ep", parts=((slot.experts, slot.experts),))
    if tp > 1 and any(part.units for part in slot.parts):
        for part in slot.parts:
            if part.units % tp and tp % part.units:
                raise _uneven(tp, part.units, part.role)
        yield Split(axis=slot.row_axis, over="tp", parts=tuple((part.size, part.units) for part in slot.parts))
    if tp > 1 and slot.input_units:
        if slot.input_units % tp:
            raise _uneven(tp, slot.input_units, role)
        if encoding and encoding != "plain" and not _can_cut(encoding, group, slot.inputs, slot.inputs // tp):
            for_experts = ", and spread the experts with --ep" if slot.experts else ""
            raise TomlmError(
                f"--tp {tp} would cut through the groups of {group} in which the {slot.inputs} columns of {role} are "
                f"quantised. Choose a smaller --tp{for_experts}."
            )
        yield Split(axis=slot.row_axis + 1, over="tp", parts=((slot.inputs, slot.input_units),))


def _can_cut(encoding: Encoding, group: int, inputs: int, width: int) -> bool:
    """Whether a packed row can be cut into runs of this width. An affine group may become smaller ones."""
    if isinstance(encoding, Affine):
        return width % 8 == 0 and (group >= inputs or width % math.gcd(group, SMALLEST_GROUP) == 0)
    return width * code_bits(encoding) % 8 == 0 and (group >= inputs or width % group == 0)


def _uneven(tp: int, units: int, role: str) -> TomlmError:
    return TomlmError(f"--tp {tp} does not divide the {units} heads or channels of {role}. Choose a divisor.")
