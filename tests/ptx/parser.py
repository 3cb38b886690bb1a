"""Turns the text of a PTX kernel into a list of instructions, with every name resolved."""

import dataclasses
import re
from collections import ChainMap

from tests.ptx.fault import Fault

SHARED_START = 1024
"""The address of a block's shared memory. It is not zero, so that a null pointer faults."""

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|(b?f16|f32|e\dm\d|ue8m0)(x2)?|tf32|f64")
_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\b[^\n]*", re.MULTILINE | re.DOTALL)
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+)\s*:(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w]+) )?([\w.:]+) ?(.*)")
_DYNAMIC_SHARED = re.compile(r"\.shared \.align \d+ \.b8 ([$\w]+)(?:\[\])?;")
_SPECIAL_REGISTER = re.compile(r"%(laneid|warpid|n?(tid|ctaid)\.[xyz])")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


@dataclasses.dataclass(frozen=True)
class Register:
    """A register, a special register such as `%tid.x`, or a kernel's parameter."""

    name: str
    size: int
    negated: bool = False


@dataclasses.dataclass(frozen=True)
class Address:
    base: Register | int
    offset: int = 0
    coordinates: tuple = ()
    """Where a tensor copy starts in the tensor whose map is at this address."""


Operand = Register | Address | int | tuple | None
"""An `int` holds an immediate's bits, a tuple is a vector or a pair `d|p`, and `None` is the sink `_`."""


@dataclasses.dataclass
class Instruction:
    text: str
    guard: Register | None
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    """A branch's operand is the index of the instruction that it leads to."""

    def __post_init__(self):
        self.types = [modifier for modifier in self.modifiers if _TYPE.fullmatch(modifier)]

    def has(self, *modifiers: str) -> bool:
        """Whether the instruction has any of these modifiers."""
        return any(modifier in self.modifiers for modifier in modifiers)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    parameters: list[str]
    instructions: list[Instruction]


def parse(ptx: str) -> Kernel:
    ptx = _IGNORED.sub("", ptx)
    entry = re.search(r"\.entry\s+([$\w]+)\s*\((.*?)\)[^{]*", ptx, re.DOTALL)
    parameters = re.findall(r"([$\w]+)(?:\[\d+\])?\s*(?:,|$)", entry[2].strip())
    symbols = dict.fromkeys(_DYNAMIC_SHARED.findall(ptx), SHARED_START)
    symbols |= {name: Register(name, 8) for name in parameters}
    # Names are resolved only once all are known, since a branch may lead forward.
    instructions = [_instruction(text, scope) for text, scope in _statements(ptx, entry.end(), symbols)]
    return Kernel(entry[1], re.search(r"\.target\s+(\w+)", ptx)[1], parameters, instructions)


def registers_in(operand: Operand) -> list[Register]:
    if isinstance(operand, tuple):
        return [register for each in operand for register in registers_in(each)]
    if isinstance(operand, Address):
        return registers_in((operand.base, operand.coordinates))
    return [operand] if isinstance(operand, Register) else []


def _statements(ptx: str, position: int, symbols: dict) -> list[tuple[str, ChainMap]]:
    """The instructions of the body that opens at `position`, each with the names that are in its scope."""
    outermost = scope = ChainMap(symbols)
    statements = []
    while True:
        match = _STATEMENT.match(ptx, position)
        position, text = match.end(), " ".join((match["text"] or "").split())
        if match["brace"] == "{":
            scope = scope.new_child()
        elif match["brace"] == "}":
            scope = scope.parents
            if len(scope.maps) == len(outermost.maps):
                return statements
        elif match["label"]:
            scope[match["label"]] = len(statements)
        elif text.startswith(".reg"):
            scope.update(_declared(text, suffix=f"@{position}" if len(scope.maps) > 2 else ""))
        elif text and not text.startswith((".pragma", ".shared")):
            statements.append((text, scope))


def _declared(declaration: str, suffix: str) -> dict[str, Register]:
    """The registers of `.reg .b32 a, %r<3>`. The suffix sets them apart from those of other scopes."""
    kind, listed = re.match(r"\.reg ?\.(\w+) (.*)", declaration).groups()
    size = 1 if kind == "pred" else 4 if kind.endswith("16x2") else int(kind.lstrip("bsuf")) // 8
    names = []
    for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", listed):
        names += [f"{name}{index}" for index in range(int(count))] if count else [name]
    return {name: Register(name + suffix, size) for name in names}


def _instruction(text: str, scope: ChainMap) -> Instruction:
    guard, operation, operands = _INSTRUCTION.match(text).groups()
    opcode, *modifiers = operation.split(".")
    try:
        parsed = [_operand(each, scope) for each in _OPERAND.findall(operands)]
        return Instruction(text, guard and _operand(guard, scope), opcode, modifiers, parsed)
    except ValueError as error:
        raise Fault(f"cannot parse `{text}`") from error


def _operand(text: str, scope: ChainMap) -> Operand:
    text = text.strip()
    if (known := scope.get(text)) is not None:
        return known
    if text[0] == "{" or "|" in text:
        return tuple(_operand(each, scope) for each in re.split("[,|]", text.strip("{}")))
    if text[0] == "[":
        location, _, coordinates = text[1:-1].partition(",")
        base, _, offset = location.partition("+")
        return Address(
            _operand(base, scope), int(offset or "0", 0), _operand(coordinates, scope) if coordinates else ()
        )
    if text[0] == "!":
        return dataclasses.replace(_operand(text[1:], scope), negated=True)
    if _SPECIAL_REGISTER.fullmatch(text):
        return Register(text, 4)
    if text == "_":
        return None
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "+" in text:
        return sum(_operand(each, scope) for each in text.split("+"))
    return int(text.rstrip("U"), 0)
