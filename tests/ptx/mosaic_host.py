"""Runs the host code that Mosaic generates for a kernel: straight-line LLVM that builds tensor maps and launches."""

import re

from tests.ptx.fault import Fault
from tests.ptx.instructions.copies import TensorMap
from tests.ptx.launch import Launch

ITEMSIZES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 8: 1, 9: 4, 10: 8}
"""By Mosaic's number for each element type."""
TENSOR_MAPS = 1 << 60
"""The address at which the kernel sees its tensor maps."""

_FUNCTION = re.compile(r"define i32 @\w+\(ptr %0, ptr %1, ptr %2\) \{\n(.*?)\n\}", re.DOTALL)
_LINE = re.compile(r"\s*(?:(%\d+) = )?(\w+) (.*)")
_NOT_VALUES = re.compile(r"\{.*?\}|\[.*?\]|, align \d+")
_VALUE = re.compile(r"(?<![\w@])(?:%\d+|-?\d+|undef|poison)\b")


def prepare(ptx: str, host_code: str, inputs: list[int], outputs: list[int]) -> Launch:
    """A device's address is an integer here, and the host's is a pair: an allocation and an index into it."""
    values = {"%0": "kernel", "%1": "stream", "%2": ("buffers", 0), "undef": {}, "poison": {}}
    memory = {("buffers", index): address for index, address in enumerate(inputs + outputs)}
    tensor_maps = {}

    def array_at(pointer) -> tuple:
        return tuple(memory[place] for place in sorted(place for place in memory if place[0] == pointer[0]))

    for line in _FUNCTION.search(host_code)[1].splitlines():
        name, opcode, rest = _LINE.match(line).groups()
        words = _VALUE.findall(_NOT_VALUES.sub("", rest))
        operands = [values[word] if word in values else int(word) for word in words]
        match opcode, operands:
            case "alloca", _:
                values[name] = (name, 0)
            case "load", [pointer]:
                values[name] = memory[pointer]
            case "store", [value, pointer]:
                memory[pointer] = value
            case "getelementptr", [(allocation, index), *_, step]:
                values[name] = (allocation, index + step)
            case "insertvalue", [aggregate, value, *path]:
                values[name] = aggregate | {tuple(path): value}
            case "extractvalue", [aggregate, *path]:
                values[name] = aggregate.get(tuple(path))
            case "ptrtoint" | "inttoptr", [value]:
                values[name] = value
            case "call", [place, base, kind, _, shape, strides, swizzle, box] if "init_tma_desc" in rest:
                shape, strides, box = map(array_at, (shape, strides, box))
                memory[place] = TENSOR_MAPS + place[1]
                tensor_maps[memory[place]] = TensorMap(base, ITEMSIZES[kind], shape, strides, box, swizzle)
            case "call", [_, x, y, z, 0, 0, 0, threads, 1, 1, shared_bytes, _, _, table] if "launch_kernel" in rest:
                arguments = [memory[pointer] for pointer in array_at(table)]
                return Launch(ptx, (x, y, z), threads, shared_bytes, arguments, tensor_maps)
            case _:
                raise Fault(f"unknown host code: `{line.strip()}`")
    raise Fault("the host code launches nothing")
