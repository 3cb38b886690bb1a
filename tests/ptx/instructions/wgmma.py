"""Hopper's `wgmma`: four warps multiply asynchronously, with the right operand or both in shared memory.

The product is computed at once. Until it is waited for, its registers and its shared memory are out of bounds.
"""

import functools
import re

import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.instructions.descriptors import read_operand
from tests.ptx.instructions.mma import by_register, fragment_reader
from tests.ptx.parser import registers_in
from tests.ptx.registers import reader
from tests.ptx.threads import WARP, Pending

WARPGROUP = 4 * WARP
ROWS = 64


def wgmma(instruction):
    action = instruction.modifiers[0]
    if action == "mma_async":
        return _multiply(instruction)
    if action == "wait_group":
        return functools.partial(_wait, *instruction.operands)
    return {"fence": _fence, "commit_group": _commit}[action]


def check_ownership(threads, instruction, mentions) -> None:
    if instruction.opcode == "wgmma" or threads.in_wgmma.isdisjoint(mentions):
        return
    if instruction.opcode != "mov" or any(isinstance(operand, tuple) for operand in instruction.operands):
        raise Fault("a register is touched while a wgmma owns it")
    # A plain move only renames the register, and ptxas removes it.
    for group in threads.wgmma_registers.groups:
        for names in group:
            if not names.isdisjoint(mentions):
                names |= mentions
    threads.in_wgmma |= mentions


def _fence(threads):
    threads.wgmma_fenced = True


def _commit(threads):
    threads.wgmma_reads.commit()
    threads.wgmma_registers.commit()


def _wait(left_in_flight, threads):
    for read in threads.wgmma_reads.wait(left_in_flight):
        threads.proxy.end_async_read(read.offsets)
    threads.wgmma_registers.wait(left_in_flight)
    threads.in_wgmma = frozenset().union(*(names for group in threads.wgmma_registers.groups for names in group))
    threads.wgmma_fenced = threads.wgmma_fenced and bool(threads.in_wgmma)


def _multiply(instruction):
    total_kind, left_kind, right_kind = instruction.types
    totals, left, right, accumulates, *options = instruction.operands
    signs, transposes = options[:2], options[2:]
    if total_kind != "f32" or signs != [1, 1]:
        raise NotImplementedError
    columns = int(re.search(r"\.m64n(\d+)k", instruction.text)[1])
    if isinstance(left, tuple):
        read_left = fragment_reader(left, left_kind, 2)
    else:
        read_left = _shared_reader(left, left_kind, ROWS, transposed=transposes[:1] == [1])
    read_right = _shared_reader(right, right_kind, columns, transposed=transposes[-1:] == [1])
    read_accumulates, readers = reader(accumulates, "pred"), [reader(total, "f32") for total in totals]
    owned = {register.name for register in registers_in((totals, left if isinstance(left, tuple) else ()))}

    def step(threads):
        if not threads.wgmma_fenced:
            raise Fault("a wgmma with no wgmma.fence before it")
        if threads.active is not None:
            raise Fault("a wgmma in only some of a block's warps is not modelled")
        registers, right = threads.registers, read_right(threads)
        product = read_left(threads).reshape(len(right), ROWS, -1) @ right.mT
        keeps = read_accumulates(registers)
        keeps_all = keeps.all()
        for total, read, part in zip(totals, readers, by_register(product.reshape(-1, 16, columns)), strict=True):
            registers[total.name] = part + (read(registers) if keeps_all else np.where(keeps, read(registers), 0))
        threads.wgmma_registers.add(set(owned))
        threads.in_wgmma |= owned

    return step


def _shared_reader(descriptor, kind, rows, transposed):
    """Reads a [warpgroups, rows, depth] matrix through each warpgroup's descriptor."""
    read_descriptor = reader(descriptor, "u64")

    def read(threads):
        descriptors = read_descriptor(threads.registers)[::WARPGROUP].tolist()
        matrices, offsets = read_operand(threads, threads.block[::WARPGROUP], descriptors, kind, rows, transposed)
        threads.wgmma_reads.add(Pending(offsets))
        return matrices

    return read


DECODERS = {"wgmma": wgmma}
