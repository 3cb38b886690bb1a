"""Runs an image tower, a tile at a time, and hands its rows to the steps that hold their placeholders."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from tomlm.core.contract.compiled import Arrays, CompiledSpec
from tomlm.core.contract.manifest import bytes_of
from tomlm.core.contract.programs import Counts
from tomlm.core.contract.tower import TOWER, PatchLayout
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.prompt_images import Tile
from tomlm.runtime.schedule.step import Chunk

KEPT_BYTES = 256 * 2**20
"""How much of the host's memory holds the latest tiles' rows, unless two of the largest tiles need more."""

Rows = Float[np.ndarray, "rows features hidden"]


class TowerRunner:
    """Holds a tower's weights. A tile is run only if a step needs its rows, so a prefix hit skips it."""

    def __init__(self, compiled: CompiledSpec, progress: Progress) -> None:
        manifest = compiled.manifest
        assert manifest.tower is not None
        self._compiled, self._info, self._progress = compiled, manifest.tower, progress
        self._placement = Placement(manifest)
        self._leaves = jax.tree.leaves(self._placement.weights(compiled.read_weight, progress))
        self._programs: dict[Counts, jax.stages.Compiled] = {}
        self._port = manifest.programs[TOWER].outputs["rows"]
        largest = bytes_of(self._port.abstract(self._info.buckets[-1]))
        self._kept: cachetools.LRUCache[bytes, Rows] = cachetools.LRUCache(
            max(KEPT_BYTES, 2 * largest), getsizeof=lambda rows: rows.nbytes
        )
        self.tiles_run = 0

    def rows_for(self, chunks: Sequence[Chunk], tokens: int) -> Rows:
        """A row for each of a step's `tokens`: the tower's for a placeholder, and zeros for any other."""
        packed, offset = np.zeros((tokens, *self._port.shape), jnp.dtype(self._port.dtype)), 0
        for chunk in chunks:
            for tile in chunk.item.images.within(chunk.start, chunk.stop) if chunk.item.images else ():
                slots = tile.slots.ravel()
                first, last = np.searchsorted(slots, [chunk.start, chunk.stop])
                packed[offset + slots[first:last] - chunk.start] = self.rows(tile)[first:last]
            offset += len(chunk.tokens)
        return packed

    def rows(self, tile: Tile) -> Rows:
        rows = self._kept.get(tile.digest)
        if rows is None:
            rows = self._kept[tile.digest] = self._run(tile)
        return rows

    def forget_programs(self) -> None:
        self._programs.clear()

    def _run(self, tile: Tile) -> Rows:
        layout = self._info.layout
        order, window_sizes = _window_order(tile.slots.shape[0], tile.slots.shape[1], layout.window)
        bucket = next(
            each for each in self._info.buckets if each.rows >= len(order) and each.sequences >= len(window_sizes)
        )
        inputs = _patches(tile, layout, order, bucket.tokens)
        if layout.window:
            sizes = np.pad(window_sizes * layout.merge**2, (1, bucket.sequences - len(window_sizes)))
            inputs["window_offsets"] = np.cumsum(sizes, dtype=np.int32)
        rows = self._program(bucket)(self._leaves, self._placement.put(inputs))
        self.tiles_run += 1
        return np.asarray(rows)[np.argsort(order)]

    def _program(self, bucket: Counts) -> jax.stages.Compiled:
        if bucket not in self._programs:
            stage = f"Preparing the image tower for {bucket.tokens} patches"
            self._progress(stage, 0, 1)
            self._programs[bucket] = self._placement.compile(lower_tower(self._compiled, bucket, self._placement))
            self._progress(stage, 1, 1)
        return self._programs[bucket]


def lower_tower(compiled: CompiledSpec, bucket: Counts, placement: Placement) -> jax.stages.Lowered:
    """Lower the tower for one bucket. The program takes the weights as a flat list, and gives the rows."""
    leaves, tree = jax.tree.flatten(placement.abstract_weights())
    inputs = placement.abstract_inputs(compiled.manifest.programs[TOWER], bucket)
    return placement.lower(jax.jit(functools.partial(_tower, compiled, tree)), leaves, inputs)


def _tower(compiled: CompiledSpec, tree: Any, leaves: list[jax.Array], inputs: Arrays) -> jax.Array:
    outputs, _ = compiled.functions[TOWER](jax.tree.unflatten(tree, leaves), {}, (), inputs)
    return outputs["rows"]


def _window_order(
    rows: int, cols: int, window: int | None
) -> tuple[Int[np.ndarray, " cells"], Int[np.ndarray, " windows"]]:
    """The cells' numbers, window by window, and how many cells each window has. With no `window` there is one."""
    side = window or max(rows, cols)
    row, col = np.indices((rows, cols)).reshape(2, -1)
    windows = row // side * math.ceil(cols / side) + col // side
    return np.argsort(windows, kind="stable"), np.bincount(windows)


def _patches(tile: Tile, layout: PatchLayout, order: Int[np.ndarray, " cells"], tokens: int) -> dict[str, np.ndarray]:
    """The tile's patches and their positions, with the cells in this order, padded to `tokens` patches."""
    (rows, cols), merge, patch = tile.slots.shape, layout.merge, layout.patch

    def by_cell(grid: np.ndarray) -> np.ndarray:
        """From `[row, dy, col, dx, ...]` to a list of patches."""
        patches = grid.swapaxes(1, 2)[order // cols, order % cols].reshape(-1, *grid.shape[4:])
        return np.pad(patches, [(0, tokens - len(patches))] + [(0, 0)] * (patches.ndim - 1))

    pixels = tile.pixels.reshape(rows, merge, patch, cols, merge, patch, 3).transpose(0, 1, 3, 4, 6, 2, 5)
    positions = np.moveaxis(np.indices((rows * merge, cols * merge), np.int32), 0, -1)
    return {
        "pixels": by_cell(pixels),
        "positions": by_cell(positions.reshape(rows, merge, cols, merge, 2)),
        "grid": np.array([rows * merge, cols * merge], np.int32),
    }
