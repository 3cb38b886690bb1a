"""Each wanted weight as it comes: assembled from a checkpoint, or drawn at random."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tomlm.compiler.layers.network import WeightRequest
from tomlm.compiler.layers.weight import Slot
from tomlm.compiler.weights.match import Piece
from tomlm.core.formats.matrix import Encoding, Matrix
from tomlm.core.formats.published import FP4_GROUP, Packing
from tomlm.core.formats.stores import Store

Tensor = np.ndarray | Matrix


@dataclasses.dataclass(frozen=True)
class WeightSource:
    read: Callable[[], Tensor]
    encoding: Encoding = "plain"
    group: int = 0


def unpacked(tensor: Tensor) -> np.ndarray:
    if not isinstance(tensor, Matrix):
        return tensor
    if tensor.encoding == "plain":
        return np.asarray(tensor.values)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return np.asarray(tensor.unpack(np.float32))


def from_store(store: Store, pieces: list[Piece], slot: Slot) -> WeightSource:
    packings = {
        (tensor.encoding, min(tensor.block[1], slot.inputs), piece.transposed and tensor.scales is not None)
        for piece in pieces
        for tensor in piece.tensors
    }
    encoding, group, is_flipped = packings.pop()
    if packings or is_flipped:  # Parts that were packed in different ways cannot share one matrix.
        encoding, group = "plain", 0
    return WeightSource(functools.partial(_assemble, store, pieces, slot, encoding != "plain"), encoding, group)


def _assemble(store: Store, pieces: list[Piece], slot: Slot, keep_packed: bool) -> Tensor:
    @functools.lru_cache(maxsize=1)  # The parts of a fused tensor follow each other.
    def whole(source: tuple[Any, ...]) -> Tensor:
        stored, shape, transposed = source
        tensors = [each.read(store) for each in stored]
        if not keep_packed:
            plain = map(unpacked, tensors)
            flipped = (*shape[:-2], *shape[-2:][::-1])
            tensors = [each.reshape(flipped).swapaxes(-1, -2) if transposed else each.reshape(shape) for each in plain]
        if len(shape) < len(slot.shape):
            return _combine(np.stack, tensors)
        return _combine(np.concatenate, tensors) if tensors[1:] else tensors[0]

    parts = []
    for piece in pieces:
        part = whole((piece.tensors, piece.shape, piece.transposed))
        if piece.rows.size < piece.rows.stride:
            part = jax.tree.map(functools.partial(np.take, indices=piece.rows.indices(), axis=slot.row_axis), part)
        parts.append(part)
    joined = _combine(functools.partial(np.concatenate, axis=slot.row_axis), parts) if parts[1:] else parts[0]
    return dataclasses.replace(joined, shape=slot.shape) if isinstance(joined, Matrix) else joined


def _combine(join: Callable[..., np.ndarray], tensors: list[Tensor]) -> Tensor:
    leaves = [jax.tree.leaves(tensor) for tensor in tensors]
    if len({each[0].dtype for each in leaves}) > 1:  # NumPy cannot join float16 and bfloat16.
        leaves = [[each[0].astype(np.float32)] for each in leaves]
    columns = [join(column) for column in zip(*leaves, strict=True)]
    joined: Tensor = jax.tree.unflatten(jax.tree.structure(tensors[0]), columns)
    return joined


def at_random(wanted: WeightRequest, packing: Packing) -> WeightSource:
    """Weights that keep activations near unit size, drawn when read, and packed where a checkpoint would pack them."""
    slot = wanted.slot
    is_packed = slot.kind == "linear" and wanted.layer is not None and (packing.encoding == "fp8" or slot.experts > 0)
    encoding = packing.encoding if is_packed else "plain"
    group = {"plain": 0, "fp4": FP4_GROUP}.get(
        encoding, min(packing.block[1], slot.inputs) if packing.block else slot.inputs
    )

    def draw() -> Tensor:
        random, spread = np.random.default_rng(zlib.crc32(wanted.name.encode())), (slot.inputs or 100) ** -0.5
        form = Matrix.abstract(slot.shape, np.float32, encoding, group)
        if encoding == "fp4":
            values = random.integers(0, 256, form.values.shape, np.uint8)
            scales = np.full(form.scales.shape, 127 + round(math.log2(spread / 3)), np.uint8)
            return dataclasses.replace(form, values=values, scales=scales)
        values = random.random(slot.shape, np.float32)
        values -= 0.5
        if encoding == "fp8":
            scales = np.full(form.scales.shape, 12**0.5 * spread, np.float32)
            return dataclasses.replace(form, values=values.astype(form.values.dtype), scales=scales)
        values *= 12**0.5 * spread
        return values + 1 if slot.kind == "array" and not slot.inputs else values

    return WeightSource(draw, encoding, group)
