"""The images in a prompt, as the engine is given them: tiles of pixels, and the placeholder tokens that they fill."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int, UInt8


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """What the tower reads in one call: a whole image, or a piece of one. It gives a row for each placeholder."""

    pixels: UInt8[np.ndarray, "height width 3"]
    digest: bytes
    """A hash of the whole image, and of which of its tiles this is."""
    slots: Int[np.ndarray, "rows cols"]
    """Where in the prompt each placeholder is, in reading order."""

    @functools.cached_property
    def span(self) -> range:
        """The slots from its first placeholder to its last."""
        return range(int(self.slots[0, 0]), int(self.slots[-1, -1]) + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class PromptImages:
    """A prompt's tiles. Each method is about the slots from `start` up to `stop` of a sequence with that prompt."""

    tiles: tuple[Tile, ...]
    """One or more tiles, in the prompt's order."""
    has_grid_positions: bool = False
    """Whether a placeholder's position is its row and column. If not, it is its slot, as for text."""
    sees_whole_tiles: bool = False
    """Whether a placeholder attends to the later ones of its tile, so that a step must hold a tile's to their end."""

    def within(self, start: int, stop: int) -> Iterator[Tile]:
        """The tiles whose spans reach into these slots."""
        if start < self.tiles[-1].span.stop:
            yield from (tile for tile in self.tiles if tile.span.start < stop and start < tile.span.stop)

    def digests(self, start: int, stop: int) -> bytes:
        """What these slots' keys and values depend on, besides their tokens and the slots before them."""
        return b"".join(tile.digest + tile.span.start.to_bytes(4) for tile in self.within(start, stop))

    def chunk_stop(self, start: int, stop: int) -> int:
        """Where a chunk may end, at `stop` or before it. That is `start` if it must wait for a roomier step."""
        if self.sees_whole_tiles:
            for tile in self.within(stop - 1, stop):
                if stop < tile.span.stop:
                    return max(start, tile.span.start)
        return stop

    def is_placeholder(self, start: int, stop: int) -> Bool[np.ndarray, " tokens"]:
        slots = [tile.slots.ravel() for tile in self.within(start, stop)]
        return np.isin(np.arange(start, stop), np.concatenate([[], *slots]))

    def last_visible(self, start: int, stop: int) -> Int[np.ndarray, " tokens"]:
        """The last slot that each token attends to."""
        last = np.arange(start, stop)
        for tile in self.within(start, stop):
            last[max(tile.span.start - start, 0) : tile.span.stop - start] = tile.span[-1]
        return last

    def positions(self, start: int, stop: int) -> Int[np.ndarray, "tokens 3"]:
        """Each token's position on three axes. They differ only for a placeholder: its tile's start, row and column."""
        known = self._positions
        slots = np.arange(start, stop)
        last_known = np.minimum(slots, len(known) - 1)
        return np.asarray(known[last_known] + (slots - last_known)[:, None])

    @functools.cached_property
    def _positions(self) -> Int[np.ndarray, "tokens 3"]:
        """The positions up to the token after the last placeholder. From there on, they go up by one."""
        positions = np.arange(self.tiles[-1].span.stop + 1)[:, None].repeat(3, axis=1)
        for tile in self.tiles if self.has_grid_positions else ():
            first = positions[tile.span.start, 0]
            rows, cols = np.indices(tile.slots.shape)
            positions[tile.span.start : tile.span.stop] = first
            positions[tile.slots] += np.stack([np.zeros_like(rows), rows, cols], axis=-1)
            positions[tile.span.stop :] -= len(tile.span) - max(tile.slots.shape)  # Text goes on after the longer side.
        return positions
