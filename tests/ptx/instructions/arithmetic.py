"""Arithmetic and comparisons, on integers, floats and packed pairs of floats."""

import functools

import numpy as np

from tests.ptx.instructions.elementwise import allow_only, elementwise
from tests.ptx.registers import DTYPES, FLOATS, reader, vector, writer

SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _fused_multiply_add(a, b, c):
    return np.multiply(a, b, dtype=np.float64) + c  # The product is exact, so it is not rounded by itself.


def _truncating_divide(a, b):
    return (a - np.fmod(a, b)) // b


INTEGER_FUNCTIONS = {
    "abs": np.abs,
    "add": np.add,
    "div": _truncating_divide,
    "mad": lambda a, b, c: a * b + c,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "rem": np.fmod,
    "sub": np.subtract,
}
FLOAT_FUNCTIONS = {
    "abs": np.abs,
    "add": np.add,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "cos": np.cos,
    "div": np.divide,
    "ex2": np.exp2,
    "fma": _fused_multiply_add,
    "lg2": np.log2,
    "max": lambda *values: functools.reduce(np.fmax, values),
    "min": lambda *values: functools.reduce(np.fmin, values),
    "mul": np.multiply,
    "neg": np.negative,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}
NAN_PROPAGATING = {
    "max": lambda *values: functools.reduce(np.maximum, values),
    "min": lambda *values: functools.reduce(np.minimum, values),
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
FLOAT_COMPARISONS = COMPARISONS | {  # A final `u` makes the result true if either side is NaN.
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def arithmetic(instruction):
    if len(instruction.types) == 2:
        return _mixed_precision(instruction)
    is_float = instruction.types[-1].removesuffix("x2") in FLOATS
    return _float(instruction) if is_float else _integer(instruction)


def _integer(instruction):
    allow_only(instruction, "lo", "hi", "wide")
    (kind,) = instruction.types
    if not instruction.has("hi", "wide"):
        return elementwise(instruction, INTEGER_FUNCTIONS[instruction.opcode])
    bits = int(kind[1:])
    wide_kind = f"{kind[0]}{2 * bits}"
    wide = DTYPES.get(wide_kind, object)  # Python's own integers hold 128 bits.

    def whole(a, b, c=0):
        return np.multiply(a, b, dtype=wide) + c

    def high_half(a, b, c=0):
        return ((a.astype(wide) * b.astype(wide)) >> bits).astype(a.dtype) + c

    function, sum_kind = (whole, wide_kind) if instruction.has("wide") else (high_half, kind)
    return elementwise(instruction, function, kind, kind, *([sum_kind] if instruction.opcode == "mad" else []))


def _float(instruction):
    allow_only(instruction, "rn", "rm", "approx", "full", "ftz", "sat", "NaN")
    (kind,) = instruction.types
    element = FLOATS[kind.removesuffix("x2")]
    function = (NAN_PROPAGATING if instruction.has("NaN") else FLOAT_FUNCTIONS)[instruction.opcode]
    if kind == "f32" and instruction.opcode != "fma" and not instruction.has("rm", "ftz", "sat"):
        return elementwise(instruction, function)
    rounds_down, flushes, saturates = instruction.has("rm"), instruction.has("ftz"), instruction.has("sat")
    working = np.float64 if rounds_down or kind == "f64" else np.float32

    def compute(*operands):
        values = [_elements(operand, element).astype(working, copy=False) for operand in operands]
        exact = function(*map(flush_to_zero, values)) if flushes else function(*values)
        result = round_once(exact, element)
        if rounds_down:
            result = np.where(result > exact, np.nextafter(result, element.type(-np.inf)), result)
        if flushes:
            result = flush_to_zero(result)
        return (saturate(result) if saturates else result).view(DTYPES[kind])

    return elementwise(instruction, compute)


def _mixed_precision(instruction):
    """As in `fma.f32.bf16`, where all the sources but the last are narrow."""
    allow_only(instruction, "rn")
    (wide, narrow), function = instruction.types, FLOAT_FUNCTIONS[instruction.opcode]

    def compute(*operands):
        return function(*(operand.astype(np.float32) for operand in operands)).astype(np.float32)

    return elementwise(instruction, compute, *[narrow] * (len(instruction.operands) - 2), wide)


def _elements(operand, element):
    """A pair's two halves become neighbours in an array that is twice as long."""
    return operand if operand.dtype is element else np.ascontiguousarray(operand).view(element)


def round_once(values, dtype):
    """A cast from float64 to a narrow float would round twice, since it goes through float32."""
    if values.itemsize == 8 and dtype.itemsize < 4:
        # Rounding to odd keeps the trace of what was lost, so the second rounding cannot be misled.
        truncated = truncate(values, FLOATS["f32"])
        values = (truncated.view(np.uint32) | (truncated != values)).view(np.float32)
    return values.astype(dtype, copy=False)


def truncate(values, dtype):
    """Round towards zero: where the nearest float is too large, take the one before it."""
    nearest = values.astype(dtype)
    too_large = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return (nearest.view(f"u{dtype.itemsize}") - too_large).view(dtype)


def flush_to_zero(values):
    return values * (np.abs(values) >= SMALLEST_NORMAL)  # NaN times zero is still NaN.


def saturate(values):
    return np.fmin(np.fmax(values, 0), 1).astype(values.dtype)


def set_predicate(instruction):
    """`setp` compares. Of a packed pair, each half gives one predicate."""
    test, (kind,) = instruction.modifiers[0], instruction.types
    allow_only(instruction, test, "ftz")
    element = FLOATS.get(kind.removesuffix("x2"))
    compare = (COMPARISONS if element is None else FLOAT_COMPARISONS)[test]
    if not kind.endswith("x2"):
        (_,) = vector(instruction.operands[0])
        return elementwise(instruction, compare)
    writers = [writer(target) for target in instruction.operands[0]]
    readers = [reader(source, kind) for source in instruction.operands[1:]]

    def step(threads):
        results = compare(*(_elements(read(threads.registers), element) for read in readers))
        for half, write in enumerate(writers):
            write(threads.registers, results[half::2])

    return step


def select(instruction):
    (kind,) = instruction.types
    return elementwise(instruction, lambda a, b, condition: np.where(condition, a, b), kind, kind, "pred")


DECODERS = dict.fromkeys([*INTEGER_FUNCTIONS, *FLOAT_FUNCTIONS], arithmetic) | {"setp": set_predicate, "selp": select}
