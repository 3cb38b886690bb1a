"""`cvt`, between integers, floats and packed pairs of floats."""

import ml_dtypes
import numpy as np

from tests.ptx.instructions.arithmetic import flush_to_zero, round_once, saturate, truncate
from tests.ptx.instructions.elementwise import allow_only
from tests.ptx.registers import DTYPES, FLOATS, interleave, reader, writer

TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def convert(instruction):
    to, source = instruction.types
    target, *operands = instruction.operands
    readers = [reader(operand, "b8" if source == "e2m1x2" else source) for operand in operands]
    write, conversion = writer(target), _conversion(instruction, to.removesuffix("x2"), source.removesuffix("x2"))

    def step(threads):
        values = [read(threads.registers) for read in readers]
        if len(values) == 2:  # The first source goes to the upper half.
            elements = interleave(values[::-1]).ravel()
        else:
            elements = _unpack(values[0], source) if source.endswith("x2") else values[0]
        write(threads.registers, conversion(elements).view(DTYPES[to]))

    return step


def _unpack(pairs, kind):
    if kind == "e2m1x2":
        return E2M1[interleave([pairs & 15, pairs >> 4]).ravel()]
    return np.ascontiguousarray(pairs).view(FLOATS[kind.removesuffix("x2")])


def _conversion(instruction, to, source):
    dtype = DTYPES[to]
    if source[0] in "su":
        allow_only(instruction, "rn")
        return lambda values: values.astype(dtype)
    if to == "tf32":
        allow_only(instruction, "rna")
        return lambda values: (values.view(np.uint32) + 0x1000) & 0xFFFFE000
    allow_only(instruction, "rn", "rz", "ftz", "sat", "satfinite", *TO_INTEGRAL)
    stages = [lambda values: values.astype(np.float64 if source == "f64" else np.float32, copy=False)]
    if instruction.has("ftz"):
        stages.append(flush_to_zero)
    stages += [function for modifier, function in TO_INTEGRAL.items() if instruction.has(modifier)]
    if to[0] in "su":
        stages.append(lambda values: _clamp_to_integer(values, dtype))
    else:
        if instruction.has("sat"):
            stages.append(saturate)
        if instruction.has("satfinite"):
            largest = float(ml_dtypes.finfo(dtype).max)
            stages.append(lambda values: np.clip(values, -largest, largest))
        narrow = truncate if instruction.has("rz") else round_once
        stages.append(lambda values: narrow(values, dtype))

    def conversion(values):
        for stage in stages:
            values = stage(values)
        return values

    return conversion


def _clamp_to_integer(values, dtype):
    limits, values = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
    return np.where(values >= limits.max, dtype.type(limits.max), np.maximum(values, limits.min).astype(dtype))


DECODERS = {"cvt": convert}
