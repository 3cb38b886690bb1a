"""`mma.sync`: each warp multiplies matrices that are spread over its registers.

One register of a warp holds eight rows of 16 bytes, four lanes to a row. Such tiles make up the operands.
"""

import numpy as np

from tests.ptx.instructions.elementwise import allow_only
from tests.ptx.registers import DTYPES, reader
from tests.ptx.threads import WARP

MAX_KEPT_FRAGMENTS = 64
TF32_BITS = 0xFFFFE000


def as_floats(words: np.ndarray, kind: str) -> np.ndarray:
    """The elements in `words`, as the tensor cores read them. The last axis grows to hold them."""
    if kind == "tf32":
        return (words.view(np.uint32) & TF32_BITS).view(np.float32)
    if kind == "bf16":  # This is several times faster than a cast.
        return np.left_shift(words.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return words.view(DTYPES[kind]).astype(np.float64 if kind[0] in "su" else np.float32)


def fragment_reader(operand: tuple, kind: str, tiles_down: int):
    """Reads a [warps, 8 * tiles_down, depth] matrix, whose registers go down first and then along the depth."""
    readers = [reader(register, "b32") for register in operand]
    names = [getattr(register, "name", (register, DTYPES["b32"])) for register in operand]

    def read(threads):
        # One fragment meets many others in turn, so its floats are kept. The entry keeps the ids from being reused.
        values = [threads.registers[name] for name in names]
        key = (kind, tiles_down, *map(id, values))
        if key not in threads.fragments:
            if len(threads.fragments) > MAX_KEPT_FRAGMENTS:
                threads.fragments.clear()
            warps = threads.registers.lanes // WARP
            words = np.empty((warps, tiles_down, 8, len(readers) // tiles_down, 4), np.uint32)
            for index, read_tile in enumerate(readers):
                words[:, index % tiles_down, :, index // tiles_down] = read_tile(threads.registers).reshape(-1, 8, 4)
            threads.fragments[key] = values, as_floats(words.reshape(warps, 8 * tiles_down, -1), kind)
        return threads.fragments[key][1]

    return read


def by_register(product: np.ndarray) -> np.ndarray:
    """From [warps, 16, columns] to [registers, lanes]. A lane holds two neighbours in each of two rows of 8 columns."""
    warps, _, columns = product.shape
    tiles = product.reshape(warps, 2, 8, columns // 8, 4, 2)
    return tiles.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, warps * WARP)


def multiply(instruction):
    allow_only(instruction, "sync", "aligned", "row", "col", "satfinite", "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
    total_kind, left_kind, right_kind, _ = instruction.types
    if total_kind not in ("f32", "s32"):
        raise NotImplementedError
    targets, left, right, addends = instruction.operands
    read_left, read_right = fragment_reader(left, left_kind, 2), fragment_reader(right, right_kind, 1)
    readers, dtype = [reader(addend, total_kind) for addend in addends], DTYPES[total_kind]

    def step(threads):
        registers = threads.registers
        product = by_register(read_left(threads) @ read_right(threads).mT).astype(dtype, copy=False)
        totals = [read(registers) + part for read, part in zip(readers, product, strict=True)]
        for target, total in zip(targets, totals, strict=True):
            registers[target.name] = total

    return step


DECODERS = {"mma": multiply}
