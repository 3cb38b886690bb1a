"""The register file, and the closures through which instructions read and write it.

A register is an array with one element for each thread. No array is changed in place, so registers may share one.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tests.ptx.fault import Fault
from tests.ptx.parser import Address, Operand, Register

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
FLOATS = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
DTYPES = {
    "pred": np.dtype(bool),
    "tf32": FLOATS["f32"],
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **FLOATS,
    **{f"{name}x2": UNSIGNED[2 * dtype.itemsize] for name, dtype in FLOATS.items() if name != "f64"},
}
ALL_BITS = 2**64 - 1


class Registers(dict):
    """Values by the register's name. Immediates are kept here too, as `(bits, dtype)`, once they have been used."""

    def __init__(self, lanes: int, values: dict):
        super().__init__(values)
        self.lanes = lanes

    def __missing__(self, key):
        # Compilers do read registers that they never wrote, and then throw the result away.
        bits, dtype = key if isinstance(key, tuple) else (ALL_BITS, UNSIGNED[8])
        self[key] = value = np.full(self.lanes, reinterpret(np.array([bits & ALL_BITS], np.uint64), dtype)[0])
        return value


Reader = Callable[[Registers], np.ndarray]


def reinterpret(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The low bits of `value`, seen as `dtype`."""
    if value.itemsize != dtype.itemsize:
        value = value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[dtype.itemsize])
        if dtype.kind == "b":
            return value != 0
    return value.view(dtype)


def reader(operand: Operand, kind: str) -> Reader:
    dtype = DTYPES[kind]
    if isinstance(operand, tuple):
        (operand,) = operand
    if isinstance(operand, int):
        key = (operand, dtype)
        return lambda registers: registers[key]
    name = operand.name
    if operand.negated:
        return lambda registers: ~reinterpret(registers[name], dtype)

    def read(registers):
        value = registers[name]
        return value if value.dtype is dtype else reinterpret(value, dtype)

    return read


def address_reader(address: Address) -> Reader:
    if not isinstance(address, Address):
        raise Fault("an address is expected")
    if isinstance(address.base, int):
        return reader(address.base + address.offset, "s64")
    # A 32-bit address wraps around at 32 bits.
    read, offset = reader(address.base, f"s{8 * address.base.size}"), address.offset
    return lambda registers: (read(registers) + offset).astype(np.int64, copy=False)


def writer(target: Register | None) -> Callable[[Registers, np.ndarray], None]:
    """A value that is narrower than its register is extended: with its sign if it is a signed integer."""

    def write(registers, value):
        if value.itemsize != target.size:
            integer = value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize])
            value = integer.astype(UNSIGNED[target.size])
        registers[target.name] = value

    return write if target else lambda registers, value: None


def vector(operand: Operand) -> tuple:
    return operand if isinstance(operand, tuple) else (operand,)


def interleave(columns: list[np.ndarray]) -> np.ndarray:
    """`np.stack(columns, axis=1)`, at a fraction of its overhead."""
    rows = np.empty((columns[0].size, len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows
