"""Moves pages of the cache between the devices and host memory, several to a dispatch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Int, Int32

from tomlm.core.contract.manifest import CacheGroup
from tomlm.runtime.execute.in_place import copy_page
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.schedule.cache.moves import Fill, Spill

BATCH_BYTES, MAX_BATCH = 2**23, 32
"""One dispatch moves at most this many bytes on each device, or else one page, and at most this many pages."""
MAX_UNFINISHED_BATCHES = 8
"""A spill takes room on the device until it has arrived."""

GroupArrays = tuple[Array, ...]
_Transfer = TypeVar("_Transfer", Spill, Fill)


class PageTransfers:
    """A spill starts at once and arrives later, so the host need not wait for the steps before it."""

    def __init__(self, placement: Placement, pages: tuple[int, ...]) -> None:
        self._groups, self._axis = placement.manifest.cache_groups, placement.page_axis
        self._batch_sizes: list[int] = list(map(_batch_size, self._groups, pages))
        self._unfinished: list[tuple[Sequence[Spill], GroupArrays]] = []

    def spill(self, program: Callable[..., Any], arrays: GroupArrays, spills: Sequence[Spill]) -> None:
        """Start to copy these pages of one cache group to the host."""
        for batch, pages in self._batches(spills):
            if len(self._unfinished) >= MAX_UNFINISHED_BATCHES:
                self.finish_spills()
            gathered = program(arrays, pages, np.int32(len(batch)))
            for array in gathered:
                array.copy_to_host_async()
            self._unfinished.append((batch, gathered))

    def finish_spills(self) -> None:
        """Wait for the spills that have started, and set their host pages."""
        unfinished, self._unfinished = self._unfinished, []
        for batch, gathered in unfinished:
            by_page = [np.moveaxis(np.asarray(array), self._axis, 0) for array in gathered]
            for index, spill in enumerate(batch):
                spill.host.set_result(np.concatenate([array[index].ravel().view(np.uint8) for array in by_page]))

    def fill(self, program: Callable[..., Any], arrays: GroupArrays, fills: Sequence[Fill]) -> GroupArrays:
        """Return one cache group's arrays with these pages written."""
        self.finish_spills()
        for batch, pages in self._batches(fills):
            values, start = [], 0
            hosts = [fill.host.result(timeout=0) for fill in batch]
            for array in arrays:
                shape = (*array.shape[: self._axis], len(pages), *array.shape[self._axis + 1 :])
                values.append(np.empty(shape, array.dtype))
                by_page, size = np.moveaxis(values[-1], self._axis, 0), values[-1].nbytes // len(pages)
                for page, host in zip(by_page, hosts, strict=False):
                    page[...] = host[start : start + size].view(array.dtype).reshape(page.shape)
                start += size
            arrays = program(arrays, tuple(values), pages, np.int32(len(batch)))
        return arrays

    def _batches(self, moves: Sequence[_Transfer]) -> Iterator[tuple[Sequence[_Transfer], Int32[np.ndarray, " batch"]]]:
        size: int = self._batch_sizes[moves[0].group]
        for start in range(0, len(moves), size):
            pages = [move.page for move in moves[start : start + size]]
            yield moves[start : start + size], np.array(pages + [0] * (size - len(pages)), np.int32)


def lower_spill(placement: Placement, pages: tuple[int, ...], group: int) -> jax.stages.Lowered:
    """The program takes a cache group's arrays, a batch of page numbers and how many of them count."""
    arrays, _, numbers, count = _abstract_arguments(placement, pages, group)
    return placement.lower(_gather, placement.page_axis, arrays, numbers, count)


def lower_fill(placement: Placement, pages: tuple[int, ...], group: int) -> jax.stages.Lowered:
    """The program takes a cache group's arrays, a batch of pages, their numbers and how many of them count."""
    return placement.lower(_scatter, placement.page_axis, *_abstract_arguments(placement, pages, group))


def _batch_size(group: CacheGroup, pages: int) -> int:
    return max(min(BATCH_BYTES // group.page_bytes, MAX_BATCH, pages), 1)


def _abstract_arguments(placement: Placement, pages: tuple[int, ...], group: int) -> tuple[Any, Any, Any, Any]:
    sizes = tuple(map(_batch_size, placement.manifest.cache_groups, pages))
    arrays, batch = placement.abstract_cache(pages)[group], placement.abstract_cache(sizes)[group]
    return arrays, batch, placement.abstract((sizes[group],), np.int32), placement.abstract((), np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _gather(axis: int, arrays: GroupArrays, pages: Int[Array, " batch"], count: Int[Array, ""]) -> GroupArrays:
    def read(index: Array, batch: GroupArrays) -> GroupArrays:
        return copy_page(axis, arrays, pages[index], batch, index)

    start = tuple(jax.lax.slice_in_dim(array, 0, len(pages), axis=axis) for array in arrays)  # It is sharded alike.
    batch: GroupArrays = jax.lax.fori_loop(0, count, read, start)
    return batch


@functools.partial(jax.jit, static_argnums=0, donate_argnames="arrays")
def _scatter(
    axis: int, arrays: GroupArrays, batch: GroupArrays, pages: Int[Array, " batch"], count: Int[Array, ""]
) -> GroupArrays:
    def write(index: Array, arrays: GroupArrays) -> GroupArrays:
        return copy_page(axis, batch, index, arrays, pages[index])

    written: GroupArrays = jax.lax.fori_loop(0, count, write, arrays)
    return written
