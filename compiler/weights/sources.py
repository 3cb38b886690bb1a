"""Where each requested weight comes from: a checkpoint, a compiled model, or a random draw."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.weight import Slot
from tomlm.compiler.weights.match import StoredPart
from tomlm.core.contract.compiled import WeightReader
from tomlm.core.contract.manifest import Manifest
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import Band, Encoding, Mixed, NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.schemes.scheme import Stored
from tomlm.core.formats.selection import WHOLE, Selection, select, within
from tomlm.core.formats.stores import Store

log = logging.getLogger(__name__)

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


def already_converted(manifest: Manifest, read_weight: WeightReader) -> dict[str, WeightSource]:
    """The weights of a compiled model, as sources for lowering it again."""
    readers = {name: functools.partial(read_weight, name) for name in manifest.weights}
    return {
        name: WeightSource(readers[name], info.encoding or "plain", info.group, read_selected=readers[name])
        for name, info in manifest.weights.items()
    }


def from_store(store: Store, parts: list[StoredPart], slot: Slot) -> WeightSource:
    """A weight that is read from a checkpoint. Neighbouring parts that are packed alike become one band of it."""
    runs = [(form, list(run)) for form, run in itertools.groupby(parts, lambda part: _form_of(part, slot, store))]
    bands = [
        Band(sum(part.rows.groups * part.rows.size for part in run), form.encoding, form.group) for form, run in runs
    ]

    def assemble(store: Store, selection: Selection) -> Tensor:
        rows = selection.get(slot.row_axis, np.arange(slot.shape[slot.row_axis]))
        tensors, first_row = [], 0
        for (_, run), band in zip(runs, bands, strict=True):
            if (own_rows := within(rows, first_row, band.rows)).size:
                tensors.append(
                    _assemble(store, run, slot, band.encoding != "plain", {**selection, slot.row_axis: own_rows})
                )
            first_row += band.rows
        if len(bands) == 1:
            return tensors[0]
        return Matrix.of_bands([each if isinstance(each, Matrix) else Matrix.plain(each) for each in tensors])

    def read_selected(selection: Selection) -> Tensor:
        copied: Tensor = jax.tree.map(np.array, assemble(store.mapped(), selection))  # A view would need the file.
        return copied

    encoding, group = (bands[0].encoding, bands[0].group) if len(bands) == 1 else (Mixed(tuple(bands)), 0)
    return WeightSource(functools.partial(assemble, store, WHOLE), encoding, group, read_selected)


@dataclasses.dataclass(frozen=True)
class _Form:
    """What parts must share to be joined into one matrix."""

    encoding: NamedEncoding | Affine = "plain"
    group: int = 0
    order_digest: bytes = b""


def _form_of(part: StoredPart, slot: Slot, store: Store) -> _Form:
    """The form that a part is read in. It stays packed if its tensors are packed alike and need no transposing."""
    first, packings = part.tensors[0], {(tensor.encoding, tensor.group) for tensor in part.tensors}
    if packings == {("plain", 0)}:
        return _Form()
    orders = [order for tensor in part.tensors if (order := tensor.order(store)) is not None]
    has_own_orders = len(orders) == len(part.tensors) and (slot.experts or len(orders) == 1)
    if part.transposed or len(packings) > 1 or (orders and not has_own_orders):
        _say_unpacked("stored as [in, out]" if part.transposed else "whose experts or heads are packed differently")
        return _Form()
    if not orders or not isinstance(first.encoding, Affine):
        return _Form(first.encoding, first.group)
    ordered = dataclasses.replace(first.encoding, ordered=True)
    return _Form(ordered, first.group, hashlib.sha256(np.stack(orders).tobytes()).digest())


@functools.cache
def _say_unpacked(which: str) -> None:
    log.info("Packed weights %s are unpacked as they load. Add --quantize if memory is short.", which)


def _assemble(store: Store, parts: list[StoredPart], slot: Slot, keep_packed: bool, selection: Selection) -> Tensor:
    """Read the selected rows of these parts, from just the tensors that hold them, and join them."""

    @functools.lru_cache(maxsize=1)  # The parts of a fused tensor follow each other, so it is read once.
    def read(stored: tuple[Stored, ...], shape: tuple[int, ...], transposed: bool) -> list[Tensor]:
        tensors = [each.read(store) for each in stored]
        if slot.kind == "int64":
            tensors = [unpacked(each).astype("<i8").view("<u4") for each in tensors]
        if not keep_packed:
            tensors = [_with_shape(unpacked(each), shape, transposed) for each in tensors]
        if len(shape) < len(slot.shape):  # Each expert has a tensor of its own.
            tensors = [_as_stack(each) for each in tensors]
        return tensors

    rows = selection[slot.row_axis]
    pieces, first_row = [], 0
    for part in parts:
        stored_rows = np.asarray(part.rows.indices())
        wanted = {**selection, slot.row_axis: stored_rows[within(rows, first_row, len(stored_rows))]}
        first_row += len(stored_rows)
        if not wanted[slot.row_axis].size:
            continue
        # A part's tensors share out its leading axis evenly.
        size = part.shape[0] if len(part.shape) == len(slot.shape) else 1
        leading = wanted.get(0, np.arange(size * len(part.tensors)))
        numbers = np.unique(leading // size).tolist()
        tensors = read(tuple(part.tensors[number] for number in numbers), part.shape, part.transposed)
        selected = [
            select(tensor, wanted | {0: within(leading, number * size, size)})
            for number, tensor in zip(numbers, tensors, strict=True)
        ]
        pieces.append(_concatenate(selected, axis=0))
    return _concatenate(pieces, slot.row_axis)


def _with_shape(stored: np.ndarray, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
    if not transposed:
        return stored.reshape(shape)
    *experts, rows, inputs = shape
    return stored.reshape(*experts, inputs, rows).swapaxes(-1, -2)


def _as_stack(tensor: Tensor) -> Tensor:
    """A stack of one expert."""
    stack: Tensor = jax.tree.map(lambda leaf: leaf[None], tensor)
    return dataclasses.replace(stack, shape=(1, *stack.shape)) if isinstance(stack, Matrix) else stack


def _concatenate(tensors: list[Any], axis: int) -> Tensor:
    """Join arrays, or matrices that are packed alike."""
    first: Tensor = tensors[0]
    if len(tensors) == 1:
        return first
    if isinstance(first, Matrix):
        return Matrix.concatenate(tensors, axis)
    is_one_dtype = all(tensor.dtype == first.dtype for tensor in tensors)  # NumPy cannot join float16 and bfloat16.
    return np.concatenate(tensors if is_one_dtype else [tensor.astype(np.float32) for tensor in tensors], axis)


def at_random(request: WeightRequest, encoding: Encoding = "plain", group: int = 0) -> WeightSource:
    """A random weight in this encoding that keeps activations near unit size."""
    slot = request.slot

    def draw(shape: tuple[int, ...], *expert: int) -> Tensor:
        random = np.random.default_rng([zlib.crc32(request.name.encode()), *expert])
        deviation = slot.inputs**-0.5 if slot.inputs else 0.1
        if encoding != "plain":
            return Matrix.random(random, shape, encoding, group, deviation)
        if slot.kind == "int64":
            return random.integers(2**32, size=shape, dtype=np.uint32)
        values = random.random(shape, np.float32)
        values -= 0.5
        values *= math.sqrt(12) * deviation  # A uniform draw of width 1 has the variance 1/12.
        is_gain = slot.kind == "array" and not slot.inputs
        return values + 1 if is_gain else values

    def draw_experts(selection: Selection = WHOLE) -> Tensor:
        """Each expert has a seed of its own, so that some can be drawn without the rest."""
        experts = selection.get(0, np.arange(slot.experts)).tolist()
        stack = _concatenate([draw((1, *slot.shape[1:]), expert) for expert in experts], axis=0)
        part: Tensor = select(stack, {axis: indices for axis, indices in selection.items() if axis})
        return part

    if slot.experts:
        return WeightSource(draw_experts, encoding, group, draw_experts)
    return WeightSource(functools.partial(draw, slot.shape), encoding, group)
