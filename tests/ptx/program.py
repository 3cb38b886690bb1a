"""Decodes a kernel once, so that running it is a loop over closures."""

import dataclasses
import functools

from tests.ptx.fault import Fault
from tests.ptx.instructions import DECODERS
from tests.ptx.parser import Address, Instruction, Kernel, parse, registers_in
from tests.ptx.registers import Reader, reader
from tests.ptx.threads import Step

THREAD, WARP, BLOCK = range(3)
SCOPES = {
    **dict.fromkeys(["elect", "ldmatrix", "mma", "movmatrix", "redux", "shfl", "stmatrix", "tcgen05", "vote"], WARP),
    **dict.fromkeys(["bar", "barrier", "wgmma"], BLOCK),
}
JUMPS = {"bra", "exit", "ret"}


@dataclasses.dataclass(slots=True)
class Operation:
    instruction: Instruction
    guard: Reader | None
    step: Step | None
    """None for a jump."""
    destination: int | None
    """Where a jump leads. Leaving the kernel is a jump past its last operation."""
    scope: int
    """Who must arrive before it can run: one thread, its warp or its block."""
    targets: list[str]
    mentions: frozenset[str]
    dead: list[str] = dataclasses.field(default_factory=list)
    """Registers that nothing reads after this. Dropping them keeps the register file within the CPU's caches."""


@dataclasses.dataclass(frozen=True)
class Program:
    kernel: Kernel
    operations: list[Operation]
    uses_async_proxy: bool


@functools.lru_cache(maxsize=32)
def load(ptx: str) -> Program:
    kernel = parse(ptx)
    operations = [_decode(instruction, len(kernel.instructions)) for instruction in kernel.instructions]
    _mark_dead_registers(operations)
    uses_async_proxy = any(each.opcode in ("wgmma", "tcgen05") or each.has("bulk") for each in kernel.instructions)
    return Program(kernel, operations, uses_async_proxy)


def _decode(instruction: Instruction, end: int) -> Operation:
    opcode, operands = instruction.opcode, instruction.operands
    step = destination = None
    if opcode in JUMPS:
        destination = operands[0] if opcode == "bra" else end
    else:
        try:
            step = DECODERS[opcode](instruction)
        except (KeyError, ValueError, NotImplementedError) as error:
            raise Fault(f"an unknown instruction: `{instruction.text}`") from error
    has_target = operands and not isinstance(operands[0], Address)
    return Operation(
        instruction,
        guard=instruction.guard and reader(instruction.guard, "pred"),
        step=step,
        destination=destination,
        scope=WARP if instruction.has("warp") else SCOPES.get(opcode, THREAD),
        targets=[register.name for register in registers_in(operands[0])] if has_target else [],
        mentions=frozenset(register.name for register in registers_in((instruction.guard, *operands))),
    )


def _mark_dead_registers(operations: list[Operation]) -> None:
    """A register dies at its last mention, unless a loop may come back and need its value."""
    first, last, loops, entries = {}, {}, [], set()
    for index, operation in enumerate(operations):
        for name in operation.mentions:
            first.setdefault(name, index)
            last[name] = index
        if operation.destination is not None:
            entries.add(operation.destination)
            if operation.destination <= index:
                loops.append(range(operation.destination, index + 1))

    def is_made_afresh(name: str) -> bool:
        """Whether every path to a use of the register goes through its first mention, which overwrites it."""
        maker = operations[first[name]]
        is_read = any(register.name == name for register in registers_in(tuple(maker.instruction.operands[1:])))
        overwrites = name in maker.targets and not is_read and not maker.guard and maker.instruction.opcode != "wgmma"
        return overwrites and not any(first[name] < entry <= last[name] for entry in entries)

    for name, index in last.items():
        if not any(index in loop for loop in loops) or is_made_afresh(name):
            operations[index].dead.append(name)
