"""Puts weights, adapters and the cache on the device. No other part of the runtime knows what the devices are."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from tomlm.core.contract.compiled import Adapters, Cache, WeightReader, Weights
from tomlm.core.contract.manifest import MESH_AXES, Manifest, WeightInfo
from tomlm.core.contract.programs import Counts, Program
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels import graphs
from tomlm.core.kernels.backends import CPP
from tomlm.core.kernels.cpu import library
from tomlm.runtime.execute.expert_file import ExpertFile
from tomlm.runtime.execute.host_memory import free_host_bytes
from tomlm.runtime.execute.sharding import cut, find_mesh, runs_of_experts, shard_of

PINNED = "pinned_host"
OVERLAP_COPIES = {"xla_gpu_enable_latency_hiding_scheduler": True}
"""Without this, XLA waits for each copy of experts as soon as it has started it."""
NO_LIBRARY_REDUCTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
"""Between the C++ kernels only small sums are left, and XLA's library takes longer to start on one than to do it."""

Progress = Callable[[str, int, int], None]
"""A callback that is told what is being done, how much of it is done, and how much there is."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` that reports nothing."""


class Placement:
    """Each `abstract_` method gives the shapes and shardings of what its namesake makes, and touches no device.

    With several devices, cache arrays and split weights get a leading axis of devices, and the rest is replicated.
    `mesh` is for devices that are only compiled for.
    """

    def __init__(self, manifest: Manifest, mesh: Mesh | AbstractMesh | None = None) -> None:
        kernels = manifest.kernels.restore()
        if kernels is None:
            raise TomlmError(
                f"This model was compiled for kernels that are not here ({manifest.kernels}). Compile it again."
            )
        self.manifest, self.kernels = manifest, kernels
        self.is_cpu = manifest.profile.is_host
        self.lockstep = mesh is None and jax.process_count() > 1
        """Whether other processes run the same steps, so that no decision may depend on timing or chance."""
        self._streams_experts = manifest.bytes_residing("host") > 0
        # JAX tells a traced function that an array is on the host only if the array is on a mesh.
        needs_mesh = manifest.devices > 1 or self.lockstep or self._streams_experts
        self.mesh: Any = mesh or (find_mesh(manifest) if needs_mesh else None)
        self.replicated: Sharding = (
            NamedSharding(self.mesh, PartitionSpec())
            if self.mesh
            else jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        )
        """How a step's inputs and results are laid out."""
        self.page_axis = int(manifest.devices > 1)
        """The axis of each cache array that counts pages."""

    @property
    def arithmetic(self) -> str:
        """Names the kernels, and the card or the build of the C++ that they run as. Any other may round differently."""
        choice = self.manifest.kernels
        build = library.register(self.kernels.cpu_build) if CPP in self.kernels.backends else None
        return repr((choice.name, choice.version, choice.platform, choice.dtype, choice.disabled, choice.card, build))

    def compile(self, lowered: jax.stages.Lowered, extra: Mapping[str, Any] | None = None) -> jax.stages.Compiled:
        overlap = OVERLAP_COPIES if self._streams_experts else {}
        reductions = NO_LIBRARY_REDUCTIONS if CPP in self.kernels.backends else {}
        return graphs.compile_program(lowered, self.kernels, {**overlap, **reductions, **(extra or {})})

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which functions are traced for these devices."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if self.mesh else contextlib.nullcontext()

    def lower(self, function: Any, *arguments: Any) -> jax.stages.Lowered:
        with self.tracing():
            lowered: jax.stages.Lowered = function.lower(*arguments)
        return lowered

    def abstract(self, shape: tuple[int, ...], dtype: Any, *, on_each: bool = False) -> jax.ShapeDtypeStruct:
        """`on_each` gives every device an array of its own, of this shape."""
        if on_each and self.manifest.devices > 1:
            sharding = NamedSharding(self.mesh, PartitionSpec(MESH_AXES))
            return jax.ShapeDtypeStruct((self.manifest.devices, *shape), dtype, sharding=sharding)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.replicated)

    def abstract_inputs(self, program: Program, counts: Counts) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: self.abstract(each.shape, each.dtype) for name, each in program.abstract_inputs(counts).items()}

    def put(self, arrays: Any) -> Any:
        if not self.lockstep:
            return jax.device_put(arrays, self.replicated)
        # `device_put` would first send each array to the other hosts, to compare.
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(array.shape, self.replicated, array.__getitem__), arrays
        )

    def abstract_weights(self) -> Weights:
        return {name: self._abstract_weight(info) for name, info in self.manifest.weights.items()}

    def weights(self, read_weight: WeightReader, progress: Progress, skipped: Collection[str] = ()) -> Weights:
        """Read one weight at a time, so that the host never holds more than one beside the devices' copies."""
        infos = {name: info for name, info in self.manifest.weights.items() if name not in skipped}
        residences = {info.residence for info in infos.values()}
        if "host" in residences:
            self._check_room_on_host()
        weights, done, total = {}, 0, sum(info.nbytes for info in infos.values())
        with contextlib.ExitStack() as open_files:
            place = dict.fromkeys(("device", "host"), self.place)
            if "disk" in residences:
                file = open_files.enter_context(contextlib.closing(self._expert_file()))
                place["disk"] = functools.partial(self._place_in_file, file)
            # The largest go first, while there is most room for their copies.
            for name, info in sorted(infos.items(), key=lambda item: -item[1].nbytes):
                progress("Loading weights", done, total)
                weights[name] = jax.block_until_ready(place[info.residence](read_weight, name, info))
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
            for name, site in self.manifest.slotted_sites.items()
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
            tuple(self.abstract((count, *array.shape), array.dtype, on_each=True) for array in group.arrays)
            for group, count in zip(self.manifest.cache_groups, pages, strict=True)
        )

    def cache(self, pages: tuple[int, ...]) -> Cache:
        cache: Cache = _allocator(self.abstract_cache(pages), self.is_cpu and self.mesh is None)()
        return cache

    def free_bytes(self) -> int:
        """How much the fullest device can still allocate."""
        devices = self.replicated.addressable_devices
        free = free_host_bytes() // len(devices) if self.is_cpu else min(map(_free_device_bytes, devices))
        if self.lockstep:  # In MiB, since JAX's integers have 32 bits.
            free = int(multihost_utils.process_allgather(np.int32(free >> 20)).min()) << 20
        return free

    def _abstract_weight(self, info: WeightInfo) -> Any:
        def abstract(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            whole = self.abstract(leaf.shape, leaf.dtype, on_each=bool(info.splits))
            if info.residence != "host":
                return whole
            # A card that is only compiled for has no memories, so its own mesh would drop the kind.
            on_host = NamedSharding(self.mesh.abstract_mesh, whole.sharding.spec, memory_kind=PINNED)
            return jax.ShapeDtypeStruct(whole.shape, whole.dtype, sharding=on_host)

        return jax.tree.map(abstract, self._tiled_share(info))

    def place(self, read_weight: WeightReader, name: str, info: WeightInfo) -> Any:
        """Put one weight where it resides, if that is not the disk."""
        if not info.splits and info.residence == "device":
            return self.put(self._tile(read_weight(name)))
        shard = shard_of(info, self.manifest, self._local_devices)
        weight = read_weight(name, shard) if shard else read_weight(name)
        return self._join_shares(info, lambda index: self._tile(cut(weight, info, self.manifest, index, shard)))

    def _place_in_file(self, file: ExpertFile, read_weight: WeightReader, name: str, info: WeightInfo) -> Any:
        def share_of(index: int) -> Any:
            runs = runs_of_experts(info, self.manifest, index)
            return file.add(self._tiled_share(info), (self._tile(read_weight(name, run)) for run in runs))

        return self._join_shares(info, share_of)

    def _join_shares(self, info: WeightInfo, share_of: Callable[[int], Any]) -> Any:
        """One weight, from the NumPy share of each of this host's devices."""
        kind = PINNED if info.residence == "host" else None

        def put(index: int, device: Any) -> Any:
            share = jax.tree.map(lambda leaf: leaf[None] if info.splits else leaf, share_of(index))
            return jax.device_put(share, jax.sharding.make_single_device_sharding(device, memory_kind=kind))

        def join(leaf: jax.ShapeDtypeStruct, *shares: jax.Array) -> jax.Array:
            whole = self.abstract(leaf.shape, leaf.dtype, on_each=bool(info.splits))
            sharding = whole.sharding.with_memory_kind(kind) if kind else whole.sharding
            return jax.make_array_from_single_device_arrays(whole.shape, sharding, list(shares))

        return jax.tree.map(join, self._tiled_share(info), *itertools.starmap(put, self._local_devices.items()))

    @functools.cached_property
    def _local_devices(self) -> dict[int, Any]:
        """This host's devices, by their place in the mesh."""
        devices = self.mesh.devices.flat if self.mesh else jax.local_devices()[:1]
        return {index: device for index, device in enumerate(devices) if device.process_index == jax.process_index()}

    def _expert_file(self) -> ExpertFile:
        stacks = [self._tiled_share(info) for info in self.manifest.weights.values() if info.residence == "disk"]
        devices = len(self._local_devices)
        return ExpertFile(stacks * devices, self.manifest.expert_buffer_bytes * devices, self.kernels.cpu_build)

    def _check_room_on_host(self) -> None:
        pinned = self.manifest.bytes_residing("host") * len(self._local_devices)
        if pinned > (free := free_host_bytes()):
            raise TomlmError(
                f"The offloaded experts take {pinned:,} bytes of the host's memory, and {free:,} are free. "
                "Free some, raise --expert-memory, or use --quantize."
            )

    def _tiled_share(self, info: WeightInfo) -> Any:
        return self._tile(info.share(self.manifest.tp, self.manifest.ep))

    def _tile(self, weight: Any) -> Any:
        return self.kernels.tile(weight) if isinstance(weight, Matrix) else weight


def _free_device_bytes(device: Any) -> int:
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        raise TomlmError(
            f"JAX does not report the memory of {device}, so the cache cannot be sized. "
            "Unset XLA_PYTHON_CLIENT_ALLOCATOR."
        )
    return int(stats["bytes_limit"] - stats["bytes_in_use"])


@functools.lru_cache(maxsize=8)
def _allocator(shapes: tuple[tuple[jax.ShapeDtypeStruct, ...], ...], is_one_cpu: bool) -> Any:
    """Make a program that never writes its outputs, so that the system backs only the pages that get used."""
    bare = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)

    def allocate() -> Any:
        if is_one_cpu:  # Here `lax.empty` writes zeros.
            return buffer_callback(lambda context, outputs: None, bare)()
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), bare)

    return jax.jit(allocate, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, shapes))
