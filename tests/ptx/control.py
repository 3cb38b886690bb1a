"""Runs a program: guards, branches and divergence.

When whole blocks disagree about a branch, they part for good, and each side runs on at full speed. When the threads of
one block disagree, the paths take turns under masks until they meet again.
"""

import numpy as np

from tests.ptx.instructions.barriers import check_nothing_in_flight
from tests.ptx.instructions.wgmma import check_ownership
from tests.ptx.program import Operation, Program
from tests.ptx.registers import reinterpret
from tests.ptx.threads import Threads


def run(program: Program, threads: Threads) -> None:
    unfinished = [(threads, 0)]
    while unfinished:
        unfinished += _run_together(program.operations, *unfinished.pop())


def _run_together(operations: list[Operation], threads: Threads, counter: int) -> list[tuple[Threads, int]]:
    """Run to the end, or until the blocks part. Returns the parts, each with the place at which it goes on."""
    registers, end = threads.registers, len(operations)
    while counter < end:
        operation = operations[counter]
        counter += 1
        lanes = operation.guard and operation.guard(registers)
        count = registers.lanes if lanes is None else np.count_nonzero(lanes)
        if count == 0:
            continue
        if operation.step:
            _execute(operation, threads, None if count == registers.lanes else lanes)
            for name in operation.dead:
                registers.pop(name, None)
        elif count == registers.lanes:
            counter = operation.destination
        elif _are_whole_blocks(threads, lanes):
            return [(threads.only(lanes), operation.destination), (threads.only(~lanes), counter)]
        else:
            paths = {counter: ~lanes}
            _join(paths, operation.destination, lanes)
            counter = _run_diverged(operations, threads, paths)
    threads.races.barrier()
    check_nothing_in_flight(threads)
    return []


def _run_diverged(operations: list[Operation], threads: Threads, paths: dict[int, np.ndarray]) -> int:
    """Advance `paths`, which holds the lanes that stand at each place, until all are at one. Returns that place."""
    while len(paths) > 1:
        running = [counter for counter in paths if counter < len(operations)]
        # The path that is furthest behind goes first, but one that needs its whole warp or block waits for the others.
        counter = min(running, key=lambda each: (operations[each].scope, each))
        operation, lanes = operations[counter], paths.pop(counter)
        chosen = lanes & operation.guard(threads.registers) if operation.guard else lanes
        if operation.step is None:
            _join(paths, operation.destination, chosen)
            lanes = lanes & ~chosen
        elif chosen.any():
            _execute(operation, threads, chosen)
        _join(paths, counter + 1, lanes)
    return next(iter(paths))


def _join(paths: dict[int, np.ndarray], counter: int, lanes: np.ndarray) -> None:
    if lanes.any():
        paths[counter] = paths.get(counter, False) | lanes


def _execute(operation: Operation, threads: Threads, lanes: np.ndarray | None) -> None:
    """Instructions compute in every lane. The lanes that are switched off get their old values back here."""
    registers, threads.active = threads.registers, lanes
    try:
        if threads.in_wgmma:
            check_ownership(threads, operation.instruction, operation.mentions)
        if lanes is None:
            operation.step(threads)
            return
        before = [registers[name] for name in operation.targets]
        operation.step(threads)
        for name, old in zip(operation.targets, before, strict=True):
            new = registers[name]
            registers[name] = np.where(lanes, new, reinterpret(old, new.dtype))
    except Exception as error:
        error.add_note(f"at `{operation.instruction.text[:200]}`")
        raise


def _are_whole_blocks(threads: Threads, lanes: np.ndarray) -> bool:
    by_block = lanes.reshape(-1, threads.per_block)
    return bool((by_block == by_block[:, :1]).all())
