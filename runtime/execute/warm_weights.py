"""Keep a model's weights as its kernels read them, so that its next start need not convert and tile them."""

import functools
import hashlib
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import CompiledSpec, Weights
from tomlm.core.kernels.cpu.cores import thread_count
from tomlm.core.kernels.cpu.tiling import LINE, aligned_bytes
from tomlm.runtime.execute.placement import Placement, Progress

logger = logging.getLogger(__name__)

PIECE_BYTES = 2**24


def load_weights(compiled: CompiledSpec, progress: Progress) -> Weights:
    """The weights on their devices: as an earlier start left them, or else read, converted and tiled."""
    placement, warm = Placement(compiled.manifest), compiled.warm
    if warm is None:
        return placement.weights(compiled.read_weight, progress)
    name = f"weights-{hashlib.sha256(repr(compiled.manifest.identity).encode()).hexdigest()[:32]}"
    weights = warm.read(name, functools.partial(_read_weights, placement, progress))
    if weights is None:
        weights = placement.weights(compiled.read_weight, progress)
        leaves = [np.asarray(leaf).reshape(-1).view(np.uint8) for leaf in jax.tree.leaves(weights)]
        progress("Saving weights for the next start", 0, 1)
        is_kept = warm.write(name, *(piece for leaf in leaves for piece in (leaf, bytes(-leaf.size % LINE))))
        progress("Saving weights for the next start", 1, 1)
        if not is_kept:
            logger.info(
                "The cache folder has no room for the weights, so each start prepares them again. "
                "`tomlm compile` saves them in a folder of your choice."
            )
    return weights


def _read_weights(placement: Placement, progress: Progress, file: Any) -> Weights:
    """Each array starts on a cache line of one buffer, which the system can back with huge pages."""
    shapes, tree = jax.tree.flatten(placement.abstract_weights())
    sizes = [shape.size * shape.dtype.itemsize for shape in shapes]
    starts = [0, *itertools.accumulate(size + -size % LINE for size in sizes)]
    buffer = aligned_bytes(starts[-1])

    def read_piece(start: int) -> int:
        piece = buffer[start : start + PIECE_BYTES]
        with Path(file.name).open("rb") as own:
            own.seek(start)
            if own.readinto(piece.data) != piece.size:
                raise EOFError
        return start + piece.size

    progress("Loading weights", 0, buffer.size)
    with ThreadPoolExecutor(thread_count()) as threads:  # The time goes on clearing and filling pages of memory.
        for done in threads.map(read_piece, range(0, buffer.size, PIECE_BYTES)):
            progress("Loading weights", done, buffer.size)
    arrays = [
        buffer[start : start + size].view(shape.dtype).reshape(shape.shape)
        for shape, start, size in zip(shapes, starts, sizes, strict=False)
    ]
    weights: Weights = jax.tree.unflatten(tree, placement.put(arrays))
    return weights
