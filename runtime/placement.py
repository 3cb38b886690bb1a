"""Puts weights, adapters and the cache on the device. No other part of the runtime knows what the devices are."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Sharding, SingleDeviceSharding

from tomlm.kernels.cuda.targets import compiler_options
from tomlm.kernels.matrix import Matrix
from tomlm.runtime.contract.compiled import Adapters, Cache, Weights
from tomlm.runtime.contract.errors import TomlmError
from tomlm.runtime.contract.manifest import Manifest

Progress = Callable[[str, int, int], None]
"""Told what is being done, how much of it is done, and how much there is."""

CGROUP_ROOT = Path("/sys/fs/cgroup")


class Placement:
    """Each `abstract_` method gives the shapes and shardings of what its namesake makes, and touches no device."""

    page_axis = 0
    """The axis of each cache array that counts pages."""

    def __init__(self, manifest: Manifest, device: Any = None) -> None:
        kernels = manifest.kernels.restore()
        if kernels is None:
            raise TomlmError(
                f"This model was compiled for kernels that are not here ({manifest.kernels}). Compile it again."
            )
        self.manifest, self.kernels = manifest, kernels
        self.device = device or jax.local_devices()[0]
        self.replicated: Sharding = SingleDeviceSharding(self.device)
        """How a step's inputs and results are laid out."""
        self.is_cpu = manifest.kernels.platform == "cpu"
        self.lockstep = False
        """Whether other processes run the same steps, so that no decision may depend on timing or chance."""

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        return lowered.compile(dict(compiler_options(self.manifest.kernels.platform)) or None)

    def lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        lowered: jax.stages.Lowered = function.lower(*arguments)
        return lowered

    def abstract(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.replicated)

    def put(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self.replicated)

    def abstract_weights(self) -> Weights:
        tiled = {name: self._tile(info.abstract()) for name, info in self.manifest.weights.items()}
        weights: Weights = jax.tree.map(lambda leaf: self.abstract(leaf.shape, leaf.dtype), tiled)
        return weights

    def weights(self, read_weight: Callable[[str], Any], progress: Progress) -> Weights:
        """Read one weight at a time, so that the host never holds more than one beside the device's copies."""
        weights, done, total = {}, 0, self.manifest.weight_bytes
        # The largest go first, while there is most room for their copies.
        for name, info in sorted(self.manifest.weights.items(), key=lambda item: -item[1].nbytes):
            progress("Loading weights", done, total)
            weights[name] = jax.block_until_ready(self.put(self._tile(read_weight(name))))
            done += info.nbytes
        progress("Loading weights", total, total)
        return weights

    def abstract_adapters(self) -> dict[str, tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]]:
        slots, rank = self.manifest.adapter_slots, self.manifest.adapter_rank
        return {
            name: (
                self.abstract((slots, rank, site.inputs), np.float32),
                self.abstract((slots, site.outputs, rank), np.float32),
            )
            for name, site in self.manifest.adapter_sites.items()
            if slots
        }

    def adapters(self) -> Adapters:
        # A CPU array may borrow NumPy's memory, which could then not be donated.
        adapters: Adapters = jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), self.abstract_adapters()
        )
        return adapters

    def abstract_cache(self, pages: tuple[int, ...]) -> tuple[tuple[jax.ShapeDtypeStruct, ...], ...]:
        return tuple(
            tuple(self.abstract((count, *array.shape), array.dtype) for array in group.arrays)
            for group, count in zip(self.manifest.cache_groups, pages, strict=True)
        )

    def cache(self, pages: tuple[int, ...]) -> Cache:
        cache: Cache = _allocator(self.abstract_cache(pages), self.is_cpu)()
        return cache

    def free_bytes(self) -> int:
        """What one device can still allocate."""
        if self.is_cpu:
            return min(
                [int(psutil.virtual_memory().available), *cgroup_headroom(Path("/proc/self/cgroup"), CGROUP_ROOT)]
            )
        stats = self.device.memory_stats()
        return int(stats["bytes_limit"] - stats["bytes_in_use"])

    def _tile(self, weight: Any) -> Any:
        return self.kernels.tile(weight) if isinstance(weight, Matrix) else weight


@functools.lru_cache(maxsize=8)
def _allocator(shapes: tuple[tuple[jax.ShapeDtypeStruct, ...], ...], is_cpu: bool) -> Any:
    """A program whose outputs are never written, so that the system backs only the pages that get used."""
    bare = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)

    def allocate() -> Any:
        if is_cpu:  # Here `lax.empty` writes zeros.
            return buffer_callback(lambda context, outputs: None, bare)()
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), bare)

    return jax.jit(allocate, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, shapes))


def cgroup_headroom(membership: Path, root: Path) -> list[int]:
    """The bytes left under each memory limit of this process's control groups and their parents."""
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, files = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        below = Path(group.lstrip("/"))
        for folder in (top / below, *(top / parent for parent in below.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in files[:2])
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group in this namespace, or its limit is "max".
                continue
            rooms.append(limit - used + int(stats.get(files[2], 0)))
    return rooms
