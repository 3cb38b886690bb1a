"""Packs a scheduled step into one int32 buffer, which is all that the host sends to the device for a plain step."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.core.contract.programs import block_table
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.sampling import SETTINGS
from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.cache.allocation import BlockRows
from tomlm.runtime.schedule.policy import MAX_BURST_STOPS, longest_burst
from tomlm.runtime.schedule.step import NO_TOKEN, Chunk, ScheduledStep


@dataclasses.dataclass(frozen=True)
class InputSource:
    """Where one input of a step's program comes from."""

    values: Callable[[list[Chunk]], Sequence[Any] | np.ndarray]
    """Gives an element for each live token, sequence or boundary, as the input's port declares."""
    padding: int | None = 0
    """What fills the rest of the bucket. None repeats the last value."""
    counts_tokens: bool = False
    """Whether the input goes up by one with each token, so that the device must advance it during a burst."""


def _positions(chunk: Chunk) -> Iterable[Any]:
    images = chunk.item.images
    return images.positions(chunk.start, chunk.stop)[:, 0] if images else range(chunk.start, chunk.stop)


def _grid_positions(chunk: Chunk) -> Iterable[Any]:
    images = chunk.item.images
    return images.positions(chunk.start, chunk.stop) if images else [(slot,) * 3 for slot in _positions(chunk)]


def _last_visible(chunk: Chunk) -> Iterable[Any]:
    images = chunk.item.images
    return images.last_visible(chunk.start, chunk.stop) if images else range(chunk.start, chunk.stop)


def _is_placeholder(chunk: Chunk) -> Iterable[Any]:
    images = chunk.item.images
    return images.is_placeholder(chunk.start, chunk.stop) if images else [0] * len(chunk.tokens)


def _for_each_token(of_chunk: Callable[[Chunk], Iterable[Any]]) -> Callable[[list[Chunk]], list[Any]]:
    return lambda chunks: [value for chunk in chunks for value in of_chunk(chunk)]


INPUT_SOURCES = {
    "tokens": InputSource(lambda chunks: [token for chunk in chunks for token in chunk.tokens]),
    "offsets": InputSource(lambda chunks: [0, *itertools.accumulate([len(chunk.tokens) for chunk in chunks])], None),
    "lengths": InputSource(lambda chunks: [chunk.stop for chunk in chunks], counts_tokens=True),
    "total_lengths": InputSource(lambda chunks: [chunk.total_length for chunk in chunks], counts_tokens=True),
    "settled_lengths": InputSource(lambda chunks: [chunk.settled for chunk in chunks], counts_tokens=True),
    "next_tokens": InputSource(_for_each_token(lambda chunk: (*chunk.tokens[1:], chunk.next_token))),
    "positions": InputSource(_for_each_token(_positions), counts_tokens=True),
    "grid_positions": InputSource(_for_each_token(_grid_positions)),
    "last_visible": InputSource(_for_each_token(_last_visible), counts_tokens=True),
    "is_placeholder": InputSource(_for_each_token(_is_placeholder)),
    "adapter_slots": InputSource(lambda chunks: [chunk.adapter_slot for chunk in chunks], NO_SLOT),
}
"""A new input of the prefill or decode program needs its port and one entry here. Block tables are kept apart."""
IMAGE_ROWS = "image_rows"
"""The one input that is too large for the buffer, and is sent beside it."""


@dataclasses.dataclass(frozen=True)
class BufferLayout:
    """Where each field lies in a bucket's buffer. The program's inputs come first, and then the sampler's."""

    fields: tuple[tuple[str, slice, tuple[int, ...], np.dtype], ...]
    """The name, place, shape and dtype of each field."""
    size: int
    bursts: bool

    @classmethod
    def of(cls, manifest: Manifest, bucket: Bucket, program: str | None = None) -> "BufferLayout":
        """By default, the `program` is the one that the bucket's phase names."""
        inputs = manifest.programs[program or bucket.phase].abstract_inputs(bucket.counts)
        inputs.pop(IMAGE_ROWS, None)
        known = {*INPUT_SOURCES, *map(block_table, range(len(manifest.cache_groups)))}
        for name, array in inputs.items():
            if name not in known or array.dtype.itemsize != 4:
                raise TomlmError(
                    f"The model's {bucket.phase} program takes the {array.dtype} input '{name}', which this version of "
                    "tomlm can't supply. Compile the model again with this version."
                )
        rows = bucket.sequences
        shapes = {"live_rows": (1,), "row_tokens": (rows,), "settings": (rows, len(SETTINGS))}
        if manifest.drafter is not None:
            shapes["next_tokens"] = (bucket.tokens,)
        if longest_burst(manifest, bucket) > 1:
            shapes |= {"burst": (1,), "stop_ids": (rows, MAX_BURST_STOPS)}
        return cls.end_to_end(inputs | {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()})

    @classmethod
    def end_to_end(cls, arrays: Mapping[str, jax.ShapeDtypeStruct]) -> "BufferLayout":
        fields, size = [], 0
        for name, array in arrays.items():
            fields.append((name, slice(size, size + array.size), array.shape, np.dtype(array.dtype)))
            size += array.size
        return cls(tuple(fields), size, bursts="burst" in arrays)

    def views(self, buffer: Any) -> dict[str, Any]:
        """Cut a NumPy or JAX buffer into its fields."""
        return {name: buffer[place].view(dtype).reshape(shape) for name, place, shape, dtype in self.fields}


class StepBuffer:
    """A bucket's buffer on the host. It is filled again for each step, but for the block tables that are unchanged."""

    def __init__(self, manifest: Manifest, bucket: Bucket, program: str | None = None) -> None:
        self._layout = BufferLayout.of(manifest, bucket, program)
        self._buffer = np.zeros(self._layout.size, np.int32)
        self._fields = self._layout.views(self._buffer)
        self._inputs = [(self._fields[name], source) for name, source in INPUT_SOURCES.items() if name in self._fields]
        self._tables = [self._fields[block_table(group)] for group in range(len(manifest.cache_groups))]
        self._written: list[BlockRows] = [()] * bucket.sequences
        """What each row of the block tables holds."""

    def pack(self, step: ScheduledStep) -> Int32[np.ndarray, " size"]:
        for field, source in self._inputs:
            values = source.values(step.chunks)
            field[: len(values)] = values
            field[len(values) :] = values[-1] if source.padding is None else source.padding
        self._update_block_tables(step.chunks)
        self._pack_rows(step)
        if self._layout.bursts:
            self._pack_burst(step)
        return self._buffer

    def _update_block_tables(self, chunks: list[Chunk]) -> None:
        """What earlier steps left in unused entries does no harm, since each is a valid page number."""
        written = self._written
        for index, chunk in enumerate(chunks):
            if chunk.block_rows is not written[index]:
                written[index] = chunk.block_rows
                for table, row in zip(self._tables, chunk.block_rows, strict=True):
                    table[index, : len(row)] = row

    def _pack_rows(self, step: ScheduledStep) -> None:
        """Tell the sampler which of the packed tokens each row follows, and give it each row's settings."""
        fields, chunks = self._fields, step.chunks
        joined = b"".join([sampler.settings * chunk.rows for chunk in chunks if (sampler := chunk.item.sampler)])
        settings = np.frombuffer(joined, np.int32).reshape(-1, len(SETTINGS) - 1)
        live = len(settings)
        ends, lengths = fields["offsets"][1 : len(chunks) + 1], fields["lengths"][: len(chunks)]
        if step.has_drafts or live != len(chunks):  # Some chunk has no row, or several.
            rows = np.array([chunk.rows for chunk in chunks])
            later_rows = np.repeat(np.cumsum(rows), rows) - 1 - np.arange(live)  # Those of the same chunk.
            ends, lengths = np.repeat(ends, rows) - later_rows, np.repeat(lengths, rows) - later_rows
        fields["live_rows"][0] = live
        fields["row_tokens"][:live] = ends - 1
        fields["settings"][:live, :-1], fields["settings"][:live, -1] = settings, lengths
        fields["row_tokens"][live:] = fields["settings"][live:] = 0

    def _pack_burst(self, step: ScheduledStep) -> None:
        """A stop id that is left out for want of room costs only time, since the host still ends the sample there."""
        self._fields["burst"][0], self._fields["stop_ids"][:] = step.burst, NO_TOKEN
        if step.burst == 1:
            return
        for row, chunk in zip(self._fields["stop_ids"], step.chunks, strict=False):
            if (sampler := chunk.item.sampler) and sampler.stop_ids:
                row[: len(sampler.stop_ids)] = sorted(sampler.stop_ids)[:MAX_BURST_STOPS]
