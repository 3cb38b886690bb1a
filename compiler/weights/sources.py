"""Where each requested weight comes from: a checkpoint, a compiled model, or a random draw."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable

import jax
import numpy as np

from tomlm.compiler.layers.network import WeightRequest
from tomlm.compiler.layers.weight import Slot
from tomlm.compiler.weights.match import StoredPart
from tomlm.core.contract.manifest import Manifest
from tomlm.core.formats.encodings import Encoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.published import Packing, Stored
from tomlm.core.formats.selection import WHOLE, Selection, select
from tomlm.core.formats.stores import Store

Tensor = np.ndarray | Matrix


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """A way to read one weight, and the encoding that it will arrive in."""

    read: Callable[[], Tensor]
    encoding: Encoding = "plain"
    group: int = 0
    read_selected: Callable[[Selection], Tensor] | None = None
    """Reads a part of the weight and leaves the rest on the disk, if the source can."""

    def read_part(self, selection: Selection) -> Tensor:
        if selection and self.read_selected:
            return self.read_selected(selection)
        part: Tensor = select(self.read(), selection)
        return part


def unpacked(tensor: Tensor) -> np.ndarray:
    return tensor.to_numpy() if isinstance(tensor, Matrix) else tensor


def already_converted(manifest: Manifest, read_weight: Callable[[str], Tensor]) -> dict[str, WeightSource]:
    """The weights of a compiled model, as sources for lowering it again."""
    return {
        name: WeightSource(functools.partial(read_weight, name), info.encoding or "plain", info.group)
        for name, info in manifest.weights.items()
    }


def from_store(store: Store, parts: list[StoredPart], slot: Slot) -> WeightSource:
    """A weight stays packed if all its tensors are packed alike, and none has to be transposed."""
    packings = {(tensor.encoding, min(tensor.block[1], slot.inputs)) for part in parts for tensor in part.tensors}
    if len(packings) == 1 and not any(part.transposed for part in parts):
        encoding, group = packings.pop()
    else:
        encoding, group = "plain", 0
    keep_packed = encoding != "plain"

    def read_selected(selection: Selection) -> Tensor:
        mapped = _assemble(store.mapped(), parts, slot, keep_packed, selection)
        copied: Tensor = jax.tree.map(np.array, mapped)  # A view would go on depending on the file.
        return copied

    read = functools.partial(_assemble, store, parts, slot, keep_packed, WHOLE)
    return WeightSource(read, encoding, group, read_selected)


def _assemble(store: Store, parts: list[StoredPart], slot: Slot, keep_packed: bool, selection: Selection) -> Tensor:
    @functools.lru_cache(maxsize=1)  # The parts of a fused tensor follow each other, so it is read once.
    def read(stored: tuple[Stored, ...], shape: tuple[int, ...], transposed: bool) -> list[Tensor]:
        tensors = [each.read(store) for each in stored]
        if not keep_packed:
            tensors = [_with_shape(unpacked(each), shape, transposed) for each in tensors]
        if len(shape) < len(slot.shape):  # Each expert has a tensor of its own.
            tensors = jax.tree.map(lambda leaf: leaf[None], tensors)
        return tensors

    rows = selection.get(slot.row_axis, np.arange(slot.shape[slot.row_axis]))
    pieces, first_row = [], 0
    for part in parts:
        stored_rows = np.asarray(part.rows.indices())
        wanted = {**selection, slot.row_axis: stored_rows[_within(rows, first_row, len(stored_rows))]}
        first_row += len(stored_rows)
        if not wanted[slot.row_axis].size:
            continue
        # A part's tensors share out its leading axis evenly.
        size = part.shape[0] if len(part.shape) == len(slot.shape) else 1
        leading = wanted.get(0, np.arange(size * len(part.tensors)))
        numbers = np.unique(leading // size).tolist()
        tensors = read(tuple(part.tensors[number] for number in numbers), part.shape, part.transposed)
        selected = [
            select(tensor, wanted | {0: _within(leading, number * size, size)})
            for number, tensor in zip(numbers, tensors, strict=True)
        ]
        pieces.append(_concatenate(selected, axis=0))
    joined = _concatenate(pieces, slot.row_axis)
    if isinstance(joined, Matrix):
        return dataclasses.replace(joined, shape=(*joined.values.shape[:-1], joined.shape[-1]))
    return joined


def _within(indices: np.ndarray, start: int, size: int) -> np.ndarray:
    """The indices that fall in a run, counted from its start."""
    return indices[(start <= indices) & (indices < start + size)] - start


def _with_shape(stored: np.ndarray, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
    if not transposed:
        return stored.reshape(shape)
    *experts, rows, inputs = shape
    return stored.reshape(*experts, inputs, rows).swapaxes(-1, -2)


def _concatenate(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else _join(functools.partial(np.concatenate, axis=axis), tensors)


def _join(join: Callable[..., np.ndarray], tensors: list[Tensor]) -> Tensor:
    """Join arrays, or else the values of packed matrices and their scales."""
    leaves = [jax.tree.leaves(tensor) for tensor in tensors]
    if len({each[0].dtype for each in leaves}) > 1:  # NumPy cannot join float16 and bfloat16.
        leaves = [[each[0].astype(np.float32)] for each in leaves]
    joined_leaves = [join(alike) for alike in zip(*leaves, strict=True)]
    joined: Tensor = jax.tree.unflatten(jax.tree.structure(tensors[0]), joined_leaves)
    return joined


def at_random(request: WeightRequest, packing: Packing) -> WeightSource:
    """A random weight that keeps activations near unit size. It is packed where a checkpoint would pack it."""
    slot = request.slot
    encoding: Encoding = "plain"
    group = 0
    if slot.kind == "linear" and request.layer is not None:
        encoding, group = packing.usual_encoding(slot.inputs, is_expert=slot.experts > 0)

    def draw() -> Tensor:
        random = np.random.default_rng(zlib.crc32(request.name.encode()))
        deviation = slot.inputs**-0.5 if slot.inputs else 0.1
        if encoding != "plain":
            return Matrix.random(random, slot.shape, encoding, group, deviation)
        values = random.random(slot.shape, np.float32)
        values -= 0.5
        values *= math.sqrt(12) * deviation  # A uniform draw of width 1 has the variance 1/12.
        is_gain = slot.kind == "array" and not slot.inputs
        return values + 1 if is_gain else values

    return WeightSource(draw, encoding, group)
