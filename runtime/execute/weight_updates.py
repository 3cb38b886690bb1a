"""Put new weights on the devices, beside the present ones, so that a failure changes nothing."""

import concurrent.futures
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import Weights
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import WHOLE, Selection, select
from tomlm.core.kernels.cpu.cores import thread_count
from tomlm.runtime.execute.placement import Placement

MOST_THREADS = 4
"""Each thread holds a few copies of the weight that it is converting."""


def place_updates(placement: Placement, present: Weights, updates: Mapping[str, WeightUpdate]) -> Weights:
    """The weights that the updates replace, with their new values."""
    manifest = placement.manifest
    infos = [manifest.weights[name] for name in updates]
    if any(info.residence != "device" for info in infos):
        raise TomlmError("Offloaded experts cannot be updated. Leave them out, or load without expert_memory.")
    needed = sum(info.bytes_per_device(manifest.tp, manifest.ep) for info in infos)
    if needed > (free := placement.free_bytes()):
        raise TomlmError(
            f"The new weights take {needed:,} bytes beside the present ones, and {free:,} are free. "
            "Update a few at a time, or load with a smaller kv_memory."
        )

    def place(name: str) -> Any:
        update, weight = updates[name], updates[name].read()
        if not update.kept_rows:
            return _place(placement, name, weight)
        # Only the kernels know where tiling puts the kept rows. So the weight is placed twice, with those rows as all
        # zeros and as all ones, and the bits that differ are theirs.
        zeros, ones = (_place(placement, name, _with_kept_rows(weight, update, byte)) for byte in (0x00, 0xFF))
        return jax.tree.map(_merge, present[name], zeros, ones)

    largest_first = sorted(updates, key=lambda name: -manifest.weights[name].nbytes)
    with concurrent.futures.ThreadPoolExecutor(min(thread_count(), MOST_THREADS)) as threads:
        placed: Weights = jax.block_until_ready(
            dict(zip(largest_first, threads.map(place, largest_first), strict=True))
        )
    return placed


def _place(placement: Placement, name: str, weight: Any) -> Any:
    # A CPU array may borrow the caller's memory, which training goes on to change. Tiling makes a copy anyway.
    is_tiled = isinstance(weight, Matrix) and placement.kernels.backends
    own = weight if is_tiled else jax.tree.map(np.array, weight)

    def read(_: str, selection: Selection = WHOLE) -> Any:
        return select(own, selection)

    return placement.place(read, name, placement.manifest.weights[name])


def _with_kept_rows(weight: Any, update: WeightUpdate, byte: int) -> Any:
    """A copy in which every byte of the kept rows is this one."""

    def fill(leaf: np.ndarray) -> np.ndarray:
        filled = leaf.copy()
        np.moveaxis(filled[..., None].view(np.uint8), update.row_axis, 0)[list(update.kept_rows)] = byte
        return filled

    return jax.tree.map(fill, weight)


def _merge(present: jax.Array, zeros: jax.Array, ones: jax.Array) -> jax.Array:
    """`present` in the bits where the other two differ, and theirs elsewhere. It is done on the host, uncompiled."""
    old, new, other = map(_as_bytes, (present, zeros, ones))
    kept = new ^ other
    merged: jax.Array = jax.device_put(((old & kept) | (new & ~kept)).view(present.dtype), present.sharding)
    return merged


def _as_bytes(array: jax.Array) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)
