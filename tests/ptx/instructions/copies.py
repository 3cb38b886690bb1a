"""Asynchronous copies: Ampere's `cp.async`, by each thread, and Hopper's tensor copies (TMA), by whole boxes."""

import dataclasses
import functools

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.barriers import mbarrier_at
from tests.ptx.instructions.elementwise import allow_only
from tests.ptx.memory import CHUNK, WORDS, swizzle
from tests.ptx.races import Access
from tests.ptx.registers import address_reader, reader
from tests.ptx.threads import Pending


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A tensor in global memory, and the box that one copy moves. The innermost axis is the last."""

    base: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    box: tuple[int, ...]
    swizzle: int

    def __post_init__(self):
        row_bytes, outer_strides = self.box[-1] * self.itemsize, np.array(self.strides[:-1]) * self.itemsize
        rules = {
            "at most five axes": len(self.shape) <= 5,
            "an aligned base": self.base % CHUNK == 0,
            "sizes from 1 to 2**32": all(0 < size <= 2**32 for size in self.shape),
            "a contiguous last axis": self.strides[-1] == 1,
            "strides that are multiples of 16 bytes": not (outer_strides % CHUNK).any(),
            "strides under 2**40 bytes": (outer_strides < 2**40).all(),
            "a box of 1 to 256 along each axis": all(0 < size <= 256 for size in self.box),
            "rows that are multiples of 16 bytes": row_bytes % CHUNK == 0,
            "rows no wider than the swizzle": self.swizzle == CHUNK or row_bytes <= self.swizzle,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise Fault(f"the driver wants {broken[0]} in {self}")

    @functools.cached_property
    def _chunk_indices(self) -> np.ndarray:
        """[chunks, axes]: the index within the box of each chunk's first element."""
        per_chunk = CHUNK // self.itemsize
        return np.indices(self.box)[..., ::per_chunk].reshape(len(self.box), -1).T

    def chunks(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For boxes at these corners: each chunk's global address, and whether it is inside the tensor."""
        if (corners[:, -1] * self.itemsize % CHUNK).any():
            raise Fault("a tensor copy's box does not start at a multiple of 16 bytes")
        if self.shape[-1] * self.itemsize % CHUNK:
            raise Fault("a tensor whose rows end inside a chunk is not modelled")
        indices = corners[:, None, :] + self._chunk_indices
        inside = ((indices >= 0) & (indices < self.shape)).all(axis=-1)
        return self.base + indices @ np.array(self.strides) * self.itemsize, inside


def copy(instruction):
    is_bulk = instruction.has("bulk")
    if instruction.has("commit_group"):
        return lambda threads: (threads.stores if is_bulk else threads.loads).commit()
    if instruction.has("wait_group"):
        return functools.partial(_finish_stores if is_bulk else _finish_loads, *instruction.operands)
    if instruction.has("wait_all"):
        return _finish_all_loads
    return _tensor_copy(instruction) if is_bulk else _thread_copy(instruction)


def _thread_copy(instruction):
    """A copy whose source size is zero reads nothing, and fills its target with zeros."""
    allow_only(instruction, "async", "ca", "cg", "shared", "shared::cta", "global", "L2::128B", "L2::256B")
    target, source, size, *source_size = instruction.operands
    targets, sources = address_reader(target), address_reader(source)
    read_source_size = reader(source_size[0] if source_size else size, "u32")

    def step(threads):
        registers = threads.registers
        offsets = threads.shared.locate(threads.of_active(threads.block), threads.of_active(targets(registers)), size)
        source_sizes = threads.of_active(read_source_size(registers))
        reads = source_sizes == size
        if (source_sizes[~reads] != 0).any():
            raise Fault("a cp.async of part of its size is not modelled")
        data = np.zeros(offsets.size, WORDS[size])
        data[reads] = threads.memory.load(threads.of_active(sources(registers))[reads], size)
        if threads.proxy:
            threads.proxy.check_not_in_use(offsets)
        threads.shared.poison(offsets, size)
        warps = threads.of_active(threads.warp)
        threads.races.writes.append(Access(offsets, size, warps))
        threads.loads.add(Pending(offsets, data, warps))

    return step


def _finish_loads(left_in_flight, threads):
    for load in threads.loads.wait(left_in_flight):
        threads.shared.store(load.offsets, load.payload)
        threads.races.writes.append(Access(load.offsets, load.payload.itemsize, load.warps))


def _finish_all_loads(threads):
    threads.loads.commit()
    _finish_loads(0, threads)


def _tensor_copy(instruction):
    spaces = ("shared::cluster", "shared::cta", "global")
    ranks = ("1d", "2d", "3d", "4d", "5d")
    allow_only(
        instruction, "async", "bulk", "tensor", "tile", "mbarrier::complete_tx::bytes", "bulk_group", *spaces, *ranks
    )
    is_load = not instruction.has("bulk_group")
    if is_load:
        shared, tensor, barrier = instruction.operands
        barriers = address_reader(barrier)
    else:
        tensor, shared = instruction.operands
    maps, starts = address_reader(tensor), address_reader(shared)
    coordinates = [reader(coordinate, "s32") for coordinate in reversed(tensor.coordinates)]

    def step(threads):
        def of_issuers(read):
            return threads.of_active(read(threads.registers))

        (tensor_map,) = {threads.tensor_maps[address] for address in of_issuers(maps).tolist()}
        addresses, inside = tensor_map.chunks(np.stack([of_issuers(read) for read in coordinates], axis=1))
        blocks, start = threads.of_active(threads.block), of_issuers(starts)
        if (start % 128).any():
            raise Fault("a tensor copy's shared address is not a multiple of 128")
        unswizzled = start[:, None] + CHUNK * np.arange(addresses.shape[1])
        offsets = threads.shared.locate(blocks[:, None], swizzle(unswizzled, tensor_map.swizzle), CHUNK)
        if not is_load:
            threads.proxy.begin_async_read(offsets[inside])
            threads.races.check_async_read(offsets[inside])
            threads.stores.add(Pending(offsets[inside], addresses[inside]))
            return
        threads.proxy.async_write(offsets)
        threads.races.check_async_write(offsets)
        threads.shared.poison(offsets, CHUNK)
        data = np.zeros(offsets.shape, WORDS[CHUNK])
        data[inside] = threads.memory.load(addresses[inside], CHUNK)
        for index, offset in enumerate(threads.shared.locate(blocks, of_issuers(barriers), 8).tolist()):
            mbarrier_at(threads, offset).copies.append(Pending(offsets[index], data[index]))

    return step


def _finish_stores(left_in_flight, threads):
    for store in threads.stores.wait(left_in_flight):
        threads.memory.store(store.payload, threads.shared.load(store.offsets, CHUNK))
        threads.proxy.end_async_read(store.offsets)


DECODERS = {"cp": copy}
