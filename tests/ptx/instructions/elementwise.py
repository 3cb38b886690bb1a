"""Makes a step from a function of each thread's own operands."""

from collections.abc import Callable

from tests.ptx.parser import Instruction
from tests.ptx.registers import reader, vector
from tests.ptx.threads import Step


def elementwise(instruction: Instruction, function: Callable, *kinds: str) -> Step:
    """The sources are read as `kinds`, which are by default all the instruction's last type."""
    target, *sources = instruction.operands
    name = vector(target)[0].name
    kinds = kinds or [instruction.types[-1]] * len(sources)
    readers = [reader(source, kind) for source, kind in zip(sources, kinds, strict=True)]

    if len(readers) == 2:  # Most instructions are binary, and this form of the call is the fastest.
        left, right = readers

        def step(threads):
            registers = threads.registers
            registers[name] = function(left(registers), right(registers))
    else:

        def step(threads):
            registers = threads.registers
            registers[name] = function(*[read(registers) for read in readers])

    return step


def allow_only(instruction: Instruction, *modifiers: str) -> None:
    """Refuse an instruction with a modifier that would otherwise be ignored."""
    if unknown := set(instruction.modifiers) - {*instruction.types, *modifiers}:
        raise NotImplementedError(unknown)
