"""Moves, logic, shifts and bit fields."""

import numpy as np

from tests.ptx.instructions.elementwise import allow_only, elementwise
from tests.ptx.registers import DTYPES, UNSIGNED, interleave, reader, vector, writer

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


def move(instruction):
    """`mov` copies a register, packs several into one, or unpacks one into several. The first piece is the lowest."""
    targets, sources = map(vector, instruction.operands)
    kind = instruction.types[-1]
    if len(targets) == len(sources) == 1:
        return elementwise(instruction, lambda value: value)
    piece = f"b{int(kind[1:]) // max(len(targets), len(sources))}"
    readers = [reader(source, kind if len(sources) == 1 else piece) for source in sources]
    writers = [writer(target) for target in targets]
    dtype = DTYPES[kind if len(targets) == 1 else piece]

    def step(threads):
        pieces = interleave([read(threads.registers) for read in readers]).view(dtype)
        for index, write in enumerate(writers):
            write(threads.registers, pieces[:, index])

    return step


def logic(instruction):
    return elementwise(instruction, LOGIC[instruction.opcode])


def three_input_logic(instruction):
    """`lop3`, whose last operand is a truth table."""
    allow_only(instruction)
    rows = [row for row in range(8) if instruction.operands[4] >> row & 1]

    def compute(a, b, c, _):
        result = np.zeros_like(a)
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(instruction, compute)


def shift(instruction):
    """NumPy, like PTX, shifts everything out when the count is the width or more."""
    (kind,), count = instruction.types, instruction.operands[2]
    function = np.left_shift if instruction.opcode == "shl" else np.right_shift
    if isinstance(count, int):
        return elementwise(instruction, function)
    return elementwise(instruction, lambda a, by: function(a, np.minimum(by, 64).astype(a.dtype)), kind, "u32")


def funnel_shift(instruction):
    is_left, clamps = instruction.has("l"), instruction.has("clamp")

    def compute(low, high, count):
        count = np.minimum(count, 32) if clamps else count & 31
        both = high.astype(np.uint64) << 32 | low
        return (both << count >> 32 if is_left else both >> count).astype(np.uint32)

    return elementwise(instruction, compute)


def extract_field(instruction):
    """`bfe`. A signed field is extended with its top bit."""
    (kind,) = instruction.types
    width = int(kind[1:])

    def compute(value, position, length):
        spare = (width - np.minimum(length & 0xFF, width)).astype(value.dtype)
        return (value >> (position & 0xFF).astype(value.dtype)) << spare >> spare

    return elementwise(instruction, compute, kind, "u32", "u32")


def insert_field(instruction):
    (kind,) = instruction.types

    def compute(field, base, position, length):
        mask = ~(~np.zeros_like(base) << (length & 0xFF)) << (position & 0xFF)
        return base & ~mask | field << (position & 0xFF) & mask

    return elementwise(instruction, compute, kind, kind, "u32", "u32")


def permute(instruction):
    """`prmt`: each nibble of the selector picks one of eight bytes, or with its top bit set, that byte's sign."""
    allow_only(instruction)
    selector = instruction.operands[3]

    def by_constant(a, b, _):
        sources, result = interleave([a, b]).view(np.int8), np.empty((a.size, 4), np.int8)
        for index in range(4):
            nibble = selector >> 4 * index & 15
            result[:, index] = sources[:, nibble & 7] >> 7 if nibble & 8 else sources[:, nibble]
        return result.view(np.uint32)[:, 0]

    def by_register(a, b, selectors):
        nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
        picked = np.take_along_axis(interleave([a, b]).view(np.int8), nibbles & 7, axis=1)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    return elementwise(instruction, by_constant if isinstance(selector, int) else by_register)


def count_ones(instruction):
    return elementwise(instruction, lambda value: np.bitwise_count(value).astype(np.uint32))


def count_leading_zeros(instruction):
    def compute(value):
        for distance in (1, 2, 4, 8, 16, 32):
            value = value | value >> distance
        return np.bitwise_count(~value).astype(UNSIGNED[4])

    return elementwise(instruction, compute)


DECODERS = dict.fromkeys(LOGIC, logic) | {
    "bfe": extract_field,
    "bfi": insert_field,
    "clz": count_leading_zeros,
    "cvta": move,  # Shared and global addresses do not overlap here, so each is its own generic address.
    "lop3": three_input_logic,
    "mov": move,
    "popc": count_ones,
    "prmt": permute,
    "shf": funnel_shift,
    "shl": shift,
    "shr": shift,
}
