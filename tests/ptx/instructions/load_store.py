"""Loads, stores and atomics."""

import numpy as np

from tests.ptx.memory import BUFFER_BITS, WORDS
from tests.ptx.registers import DTYPES, FLOATS, address_reader, interleave, reader, vector, writer

ATOMICS = {
    "add": np.add,
    "and": np.bitwise_and,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "exch": lambda old, new: new,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Space:
    """The state space that an instruction names. If it names none, its addresses tell."""

    def __init__(self, instruction):
        named = {modifier.partition("::")[0] for modifier in instruction.modifiers}
        if named & {"local", "const"}:
            raise NotImplementedError
        self._is_generic, self._is_shared = not named & {"shared", "global"}, "shared" in named

    def is_shared(self, addresses) -> bool:
        return addresses[0] >> BUFFER_BITS == 0 if self._is_generic else self._is_shared

    def load(self, threads, addresses, size):
        if self.is_shared(addresses):
            return threads.load_shared(threads.active_lanes, addresses, size)
        return threads.memory.load(addresses, size)

    def store(self, threads, addresses, data):
        if self.is_shared(addresses):
            threads.store_shared(threads.active_lanes, addresses, data)
        else:
            threads.memory.store(addresses, data)


def load(instruction):
    targets, address = vector(instruction.operands[0]), instruction.operands[1]
    kind, writers = instruction.types[0], [writer(target) for target in targets]
    if instruction.has("param", "param::entry"):
        if address.offset or len(targets) > 1:
            raise NotImplementedError
        parameter = reader(address.base, kind)
        return lambda threads: writers[0](threads.registers, parameter(threads.registers))
    space, addresses, dtype = Space(instruction), address_reader(address), DTYPES[kind]
    size = WORDS[dtype.itemsize * len(targets)].itemsize

    def step(threads):
        at = threads.of_active(addresses(threads.registers))
        data = threads.to_all_lanes(space.load(threads, at, size)).view(dtype)
        for write, column in zip(writers, data.reshape(-1, len(writers)).T.copy(), strict=True):
            write(threads.registers, column)

    return step


def store(instruction):
    space, addresses, kind = Space(instruction), address_reader(instruction.operands[0]), instruction.types[0]
    readers = [reader(source, kind) for source in vector(instruction.operands[1])]
    word = WORDS[DTYPES[kind].itemsize * len(readers)]

    def step(threads):
        data = interleave([read(threads.registers) for read in readers]).view(word)[:, 0]
        space.store(threads, threads.of_active(addresses(threads.registers)), threads.of_active(data))

    return step


def atomic(instruction):
    """`atom` returns the old value and `red` does not. Lanes that share an address take turns, in order."""
    targets, address, *sources = instruction.operands if instruction.opcode == "atom" else [(), *instruction.operands]
    (function,) = [ATOMICS[modifier] for modifier in instruction.modifiers if modifier in ATOMICS]
    space, addresses, kind = Space(instruction), address_reader(address), instruction.types[0]
    element = FLOATS.get(kind.removesuffix("x2"), DTYPES[kind])
    readers = [[reader(piece, kind) for piece in vector(source)] for source in sources]
    writers = [writer(target) for target in vector(targets)]
    word = WORDS[DTYPES[kind].itemsize * len(readers[0])]

    def step(threads):
        blocks, at = threads.of_active(threads.block), threads.of_active(addresses(threads.registers))
        operands = [interleave([read(threads.registers) for read in each]).view(word)[:, 0] for each in readers]
        operands = [threads.of_active(operand) for operand in operands]
        memory = threads.memory
        if space.is_shared(at):  # Atomics do not race, so they go straight to the memory.
            memory, at = threads.shared, threads.shared.locate(blocks, at, word.itemsize)
        old, waiting = np.empty(at.size, word), np.arange(at.size)
        while waiting.size:
            _, first = np.unique(at[waiting], return_index=True)
            turn, waiting = waiting[first], np.delete(waiting, first)
            old[turn] = memory.load(at[turn], word.itemsize)
            new = function(*(values[turn].view(element) for values in (old, *operands)))
            memory.store(at[turn], new.view(word))
        returned = threads.to_all_lanes(old).view(DTYPES[kind])
        for index, write in enumerate(writers):
            write(threads.registers, returned[index :: len(writers)])

    return step


def prefetch(instruction):
    return lambda threads: None


DECODERS = {"ld": load, "st": store, "atom": atomic, "red": atomic, "prefetch": prefetch}
