"""Instructions in which the lanes of a warp exchange values, among them the moves of 8 x 8 matrices."""

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.elementwise import allow_only, elementwise
from tests.ptx.memory import CHUNK, WORDS
from tests.ptx.registers import address_reader, reader, vector, writer
from tests.ptx.threads import WARP

REDUCTIONS = {
    "add": np.add,
    "and": np.bitwise_and,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def shuffle(instruction):
    """`shfl`. Its third operand holds a limit in bits 0 to 4, and in bits 8 to 12 a mask that cuts the warp up."""
    (mode,) = {"up", "down", "bfly", "idx"}.intersection(instruction.modifiers)
    writers = [writer(target) for target in vector(instruction.operands[0])]
    readers = [reader(source, "s32") for source in instruction.operands[1:4]]

    def step(threads):
        value, operand, control = (read(threads.registers) for read in readers)
        index = np.arange(value.size)
        lane, operand, segment = index % WARP, operand % WARP, control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        if mode == "idx":
            source = lane & segment | operand & ~segment
        else:
            source = lane ^ operand if mode == "bfly" else lane + operand if mode == "down" else lane - operand
        in_range = source >= limit if mode == "up" else source <= limit
        shuffled = value[np.where(in_range, index - lane + source, index)]
        for write, result in zip(writers, (shuffled, in_range), strict=False):
            write(threads.registers, result)

    return step


def elect(instruction):
    write_lane, write_is_leader = map(writer, instruction.operands[0])

    def step(threads):
        write_lane(threads.registers, np.zeros(threads.registers.lanes, np.uint32))
        write_is_leader(threads.registers, np.arange(threads.registers.lanes) % WARP == 0)

    return step


def vote(instruction):
    (mode,) = {"all", "any", "ballot"}.intersection(instruction.modifiers)

    def compute(votes, members):
        ballot = np.repeat(np.packbits(votes, bitorder="little").view(np.uint32), WARP) & members
        return {"ballot": ballot, "all": ballot == members, "any": ballot != 0}[mode]

    return elementwise(instruction, compute, "pred", "b32")


def reduce(instruction):
    (name,) = REDUCTIONS.keys() & instruction.modifiers
    allow_only(instruction, "sync", name, "NaN")
    ignores_nan = instruction.types == ["f32"] and not instruction.has("NaN")
    function = {"max": np.fmax, "min": np.fmin}[name] if ignores_nan else REDUCTIONS[name]

    def compute(values, members):
        if (members != -1).any():
            raise Fault("a reduction over part of a warp is not modelled")
        return np.repeat(function.reduce(values.reshape(-1, WARP), axis=1, dtype=values.dtype), WARP)

    return elementwise(instruction, compute, instruction.types[0], "s32")


def _transposed(matrices):
    """Transposes matrices of 8 x 8 halves, each held as 32 words, of which four make a row."""
    halves = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
    return halves.swapaxes(1, 2).copy().view(np.uint32).reshape(matrices.shape)


def move_matrix(instruction):
    return elementwise(instruction, _transposed, "b32")


def _row_addresses(threads, addresses, matrices):
    """Each eight lanes give the rows of one matrix. Returns those lanes and their addresses, as [warps, rows]."""
    if threads.active is not None:
        by_warp = threads.active.reshape(-1, WARP)
        if (by_warp != by_warp[:, :1]).any():
            raise Fault("only part of a warp moves a matrix")
    lanes = threads.of_active(np.arange(addresses.size)).reshape(-1, WARP)[:, : 8 * matrices]
    return lanes, addresses[lanes]


def load_matrix(instruction):
    allow_only(instruction, "sync", "aligned", "m8n8", "m16n16", "x1", "x2", "x4", "trans", "shared", "shared::cta")
    names = [target.name for target in vector(instruction.operands[0])]
    addresses, transposes = address_reader(instruction.operands[1]), instruction.has("trans")
    is_of_bytes = instruction.has("m16n16")

    def step(threads):
        rows = threads.load_shared(*_row_addresses(threads, addresses(threads.registers), len(names)), CHUNK)
        if is_of_bytes:  # Matrices of 16 x 16 bytes, always transposed. Each fills two registers.
            rows = rows.view(np.uint8).reshape(-1, 16, 16).swapaxes(1, 2).copy()
        words = rows.view(np.uint32).reshape(-1, len(names), WARP)
        if transposes and not is_of_bytes:
            words = _transposed(words)
        for index, name in enumerate(names):
            threads.registers[name] = threads.to_all_lanes(words[:, index].ravel())

    return step


def store_matrix(instruction):
    allow_only(instruction, "sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta")
    readers = [reader(source, "b32") for source in vector(instruction.operands[1])]
    addresses, transposes = address_reader(instruction.operands[0]), instruction.has("trans")

    def step(threads):
        lanes, at = _row_addresses(threads, addresses(threads.registers), len(readers))
        words = np.hstack([threads.of_active(read(threads.registers)).reshape(-1, WARP) for read in readers])
        threads.store_shared(lanes, at, (_transposed(words) if transposes else words).view(WORDS[CHUNK]))

    return step


DECODERS = {
    "elect": elect,
    "ldmatrix": load_matrix,
    "movmatrix": move_matrix,
    "redux": reduce,
    "shfl": shuffle,
    "stmatrix": store_matrix,
    "vote": vote,
}
