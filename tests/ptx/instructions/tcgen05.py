"""Blackwell's `tcgen05`: one thread issues a product, whose sum stays in tensor memory.

An address there holds a lane in its upper half and a column in its lower half. The product is computed at once, but
what it uses is out of bounds until the block has waited for the mbarrier to which it was committed.
"""

import functools

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.barriers import mbarrier_at
from tests.ptx.instructions.descriptors import read_operand
from tests.ptx.instructions.elementwise import allow_only
from tests.ptx.instructions.mma import as_floats
from tests.ptx.parser import Address
from tests.ptx.registers import address_reader, reader, vector
from tests.ptx.tensor_memory import Product
from tests.ptx.threads import WARP

SHAPES = {
    "32x32b": lambda thread, register, _: (thread, register),
    "16x32bx2": lambda thread, register, second_half: (thread % 16, register + thread // 16 * second_half),
}
"""For each shape of load or store: the lane and the column, from the given address, of a thread's register."""
OPERAND_KINDS = ("f16", "bf16")
F32_SUM = 1


def tcgen05(instruction):
    action = instruction.modifiers[0].partition("::")[0]
    if action in ("dealloc", "relinquish_alloc_permit", "wait", "fence"):
        return lambda threads: None
    return {"alloc": _allocate, "ld": _load, "st": _store, "mma": _multiply, "commit": _commit}[action](instruction)


def _allocate(instruction):
    addresses, columns = address_reader(instruction.operands[0]), instruction.operands[1]

    def step(threads):
        lanes = threads.of_active(np.arange(threads.registers.lanes))[::WARP]
        firsts = [threads.tensor_memory.allocate(block, columns) for block in threads.block[lanes]]
        threads.store_shared(lanes, addresses(threads.registers)[lanes], np.array(firsts, np.uint32))

    return step


def _locator(instruction, address: Address, second_half: int | None, registers: int):
    """Finds the [registers, active threads] words that a load or a store moves."""
    (shape,) = SHAPES.keys() & instruction.modifiers
    allow_only(instruction, "ld", "st", "sync", "aligned", shape, *(f"x{2**power}" for power in range(8)))
    addresses = address_reader(address)

    def locate(threads):
        thread = threads.of_active(np.arange(threads.registers.lanes) % threads.per_block)
        first_lane, first_column = np.divmod(threads.of_active(addresses(threads.registers)), 1 << 16)
        lane, column = SHAPES[shape](thread % WARP, np.arange(registers)[:, None], second_half)
        if ((first_lane + lane) // WARP != thread // WARP % 4).any():
            raise Fault("a warp reaches for another's quarter of tensor memory")
        indices = threads.tensor_memory.locate(
            threads.of_active(threads.block), first_lane + lane, first_column + column
        )
        threads.tensor_memory.check_not_in_use(indices)
        return indices

    return locate


def _load(instruction):
    targets, address, *second_half = instruction.operands
    locate = _locator(instruction, address, second_half[0] if second_half else None, len(vector(targets)))

    def step(threads):
        for target, words in zip(vector(targets), threads.tensor_memory.words[locate(threads)], strict=True):
            threads.registers[target.name] = threads.to_all_lanes(words)

    return step


def _store(instruction):
    address, *second_half, sources = instruction.operands
    readers = [reader(source, "b32") for source in vector(sources)]
    locate = _locator(instruction, address, second_half[0] if second_half else None, len(readers))

    def step(threads):
        threads.tensor_memory.words[locate(threads)] = [threads.of_active(read(threads.registers)) for read in readers]

    return step


def _multiply(instruction):
    allow_only(instruction, "mma", "cta_group::1", "kind::f16")
    total, left, right, description, accumulates = instruction.operands
    is_left_shared = not isinstance(left, Address)
    read_left = reader(left, "u64") if is_left_shared else address_reader(left)
    readers = (
        address_reader(total),
        read_left,
        reader(right, "u64"),
        reader(description, "u32"),
        reader(accumulates, "pred"),
    )

    def step(threads):
        columns = [threads.block, *(read(threads.registers) for read in readers)]
        for operands in zip(*(threads.of_active(column).tolist() for column in columns), strict=True):
            _multiply_in_block(threads, is_left_shared, *operands)

    return step


def _multiply_in_block(threads, is_left_shared, block, total, left, right, description, accumulates):
    def field(first_bit, bits):
        return description >> first_bit & (1 << bits) - 1

    rows, columns, memory = 16 * field(24, 5), 8 * field(17, 6), threads.tensor_memory
    left_kind, right_kind = OPERAND_KINDS[field(7, 3)], OPERAND_KINDS[field(10, 3)]
    if field(4, 2) != F32_SUM or field(0, 4) or field(13, 2):
        raise Fault("a product that is sparse, negated or not summed in float32 is not modelled")

    def words_at(address, width):
        # Each quarter of the lanes holds a quarter of the rows, so 64 rows use only half of the lanes.
        quarter, row = np.divmod(np.arange(rows)[:, None], rows // 4)
        return memory.locate(block, (address >> 16) + quarter * WARP + row, (address & 0xFFFF) + np.arange(width))

    blocks, sums = np.array([block]), words_at(total, columns)
    (right_matrix,), right_offsets = read_operand(threads, blocks, [right], right_kind, columns, bool(field(16, 1)))
    if is_left_shared:
        (left_matrix,), left_offsets = read_operand(threads, blocks, [left], left_kind, rows, bool(field(15, 1)))
        memory.issue(block, Product([sums], [left_offsets, right_offsets]))
    else:
        left_words = words_at(left, 8)
        left_matrix = as_floats(memory.words[left_words], left_kind)
        memory.issue(block, Product([sums, left_words], [right_offsets]))
    floats = memory.words.view(np.float32)
    floats[sums] = left_matrix @ right_matrix.T + (floats[sums] if accumulates else 0)


def _commit(instruction):
    (address,) = instruction.operands
    addresses = address_reader(address)

    def step(threads):
        memory, blocks = threads.tensor_memory, threads.of_active(threads.block)
        offsets = threads.shared.locate(blocks, threads.of_active(addresses(threads.registers)), 8)
        for block, offset in zip(blocks.tolist(), offsets.tolist(), strict=True):
            barrier = mbarrier_at(threads, offset)
            barrier.on_wait = functools.partial(memory.finish, block, memory.issued(block), threads.proxy)
            barrier.arrive(1)

    return step


DECODERS = {"tcgen05": tcgen05}
