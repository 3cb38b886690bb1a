"""Bind a block: read its equations from `out` backwards, infer their axes, and inline every call."""

import ast
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tomlm.compiler.expr import formulas
from tomlm.compiler.layers.equations.arguments import call_builtin, takes_no_arguments
from tomlm.compiler.layers.equations.branch_call import call_branch, refuse_residual_keys
from tomlm.compiler.layers.equations.builder import Builder
from tomlm.compiler.layers.equations.callback import call_back
from tomlm.compiler.layers.equations.definitions import EquationError, Instance, Written
from tomlm.compiler.layers.equations.functions import elementwise, inputs, norm, scan
from tomlm.compiler.layers.equations.operation import Operation
from tomlm.compiler.layers.equations.terms import BUILTINS, Argument, Call, Term, joint, show
from tomlm.compiler.plan.graph import Axes, Axis, Graph
from tomlm.core import expressions
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import Evaluator, ExpressionError, Lookup, parse

SCAN, NEXT = "scan.", "next."
_UNREAD: Any = object()


class Frame:
    """One call of a block: its arguments, and the equations that have been read so far."""

    def __init__(self, builder: Builder, block: str, instance: str, caller: "Frame | None") -> None:
        self.builder, self.block, self.instance = builder, block, instance
        self.callers: tuple[str, ...] = (*caller.callers, block) if caller else (block,)
        self.equations = {key: each for key, each in builder.definitions.blocks[block].items() if key != "inputs"}
        self.arguments: dict[str, Argument] = {}
        self.branch_keys: dict[str, Any] = {}
        """The norms and scale that this frame applies itself."""
        self._values: dict[str, Any] = {}
        self._result: Any = _UNREAD
        self._reading: list[str] = []
        self._states: dict[str, Term] = {}
        self._state_axes: dict[str, Axes] = {}
        self._scanned: dict[str, Term] | None = None

    @property
    def inputs(self) -> list[str]:
        stated = self.builder.definitions.blocks[self.block].get("inputs")
        return list(stated.value) if stated else ["x"]

    @property
    def first_line(self) -> Written:
        """Where a fault of the whole block is reported."""
        return next(iter(self.builder.definitions.blocks[self.block].values()), Written(None, None))

    def key_of(self, name: str) -> str | None:
        """The key of the equation that has this name, which may be one of the scan's."""
        return next((key for key in (name, SCAN + name) if key in self.equations), None)

    def result(self) -> Any:
        """The value of `out`, after the block's `post_norm` and `scale`."""
        if self._result is _UNREAD:
            if self.key_of("out") is None:
                raise EquationError(self.first_line.origin, f"the block '{self.block}' needs an equation called `out`.")
            reader = Reader(self, "out")
            value = settled(self.read("out", in_scan=False))
            if self.branch_keys:
                value = norm.branch_norm(reader, reader.as_term(value), "post_norm", self.branch_keys)
                if (scale := self.branch_keys.get("scale", 1)) != 1:
                    value = elementwise.apply(reader, "multiply", value, scale)
            self._result = value
        return self._result

    def hand_on(self) -> None:
        """Read the `next` equations, whose values later blocks see."""
        for key, written in self.equations.items():
            if key.startswith(NEXT) and (value := settled(self._equation(key))) is not None:
                with located(written):
                    self.builder.hand_on(key.removeprefix(NEXT), Reader(self, key).as_term(value))

    def read(self, name: str, in_scan: bool) -> Any:
        key = self.key_of(name)
        assert key is not None
        return self._scan()[name] if key.startswith(SCAN) and not in_scan else self._equation(key)

    def previous(self, reader: "Reader", name: str, start: Term) -> Term:
        if not reader.in_scan or SCAN + name not in self.equations:
            raise ExpressionError(f"prev belongs in a `scan` equation, and reads one. Write scan.{name} = ...")
        state = scan.previous(reader, name, start, joint(self._state_axes.get(name, ()), start.axes))
        if self._states.setdefault(name, state) is not state:
            raise ExpressionError(f"prev({name}, ...) is given two different starts. Give it one.")
        return state

    def _equation(self, key: str) -> Any:
        if key not in self._values:
            if key in self._reading:
                circle = " -> ".join([*self._reading[self._reading.index(key) :], key])
                raise ExpressionError(
                    f"equations read each other in a circle: {circle}. For the last token's value, use prev in a scan."
                )
            self._reading.append(key)
            with located(self.equations[key]):
                text = self.builder.definitions.value(self.equations[key].value)
                reader = Reader(self, key)
                value = reader(parse(text, keywords=True), reader.lookup) if isinstance(text, str) else text
                self._values[key] = value
                self.builder.label(reader.label, value)
            self._reading.pop()
        return self._values[key]

    def _scan(self) -> dict[str, Term]:
        """Bind the `scan` equations as one loop, and return each one's value at every token."""
        if self._scanned is not None:
            return self._scanned
        keys = [key for key in self.equations if key.startswith(SCAN)]
        if any(key in self._reading for key in keys):
            raise ExpressionError("this both reads the block's scan and feeds it. Make it a `scan` equation too.")
        while True:  # A state has the axes of its equation, which may itself gain axes from the state.
            values = {key.removeprefix(SCAN): Reader(self, key).as_term(self._equation(key)) for key in keys}
            grown = {name: joint(state.axes, values[name].axes) for name, state in self._states.items()}
            if all(len(grown[name]) == len(state.axes) for name, state in self._states.items()):
                break
            self._state_axes, self._states = grown, {}
            for key in keys:
                del self._values[key]
        self._scanned = scan.close_loop(Reader(self, "scan"), self._states, values)
        for name, value in self._scanned.items():
            self.builder.label(f"{self.instance}.{name}", value)
        return self._scanned


def settled(value: Any) -> Any:
    """The value itself, or for a call of a block, its result. Only `call.NAME` reads a call's other equations."""
    return value.result() if isinstance(value, Frame) else value


@contextlib.contextmanager
def located(written: Written) -> Iterator[None]:
    """Report at this line of the spec any fault that has no line yet."""
    try:
        yield
    except EquationError:
        raise
    except ExpressionError as error:
        raise EquationError(written.origin, str(error)) from None
    except RecursionError:
        raise EquationError(written.origin, "equations read each other too deeply. Use fewer in a row.") from None


@dataclasses.dataclass
class Given(Argument):
    """An argument that is a term already."""

    tensor: Term

    @property
    def name(self) -> str:
        raise ExpressionError(f"expected a name, not a tensor with axes {show(self.tensor.axes)}.")

    def value(self) -> Any:
        return self.tensor

    def is_null(self) -> bool:
        return False

    def is_layer(self) -> bool:
        return False

    def term(self) -> Term:
        return self.tensor

    def axes(self) -> Axes:
        raise ExpressionError(f"expected an axis, not a tensor with axes {show(self.tensor.axes)}.")

    def given(self, name: str, value: Any) -> Argument:
        return self


@dataclasses.dataclass
class Unread(Argument):
    """An argument as text, with the equation that it stands in. Its reader decides what kind of thing it is."""

    reader: "Reader"
    node: ast.expr
    lookup: Lookup
    _value: Any = _UNREAD

    @property
    def name(self) -> str:
        source = self.source()
        if source is not self:
            return source.name
        if not isinstance(self.node, ast.Name):
            raise ExpressionError(f"expected a name, not `{ast.unparse(self.node)}`.")
        return self.node.id

    def value(self) -> Any:
        if self._value is _UNREAD:
            with self.reader.located():
                self._value = settled(self.reader(self.node, self.lookup))
        return self._value

    def is_null(self) -> bool:
        source = self.source()
        if source is not self:
            return source.is_null()
        is_axis = isinstance(self.node, ast.Name) and self.node.id in self.reader.definitions.axes
        return not is_axis and not isinstance(self.node, ast.List) and self.value() is None

    def is_layer(self) -> bool:
        is_shadowed = "layer" in self.reader.frame.arguments or self.reader.frame.key_of("layer")
        return isinstance(self.node, ast.Name) and self.node.id == "layer" and not is_shadowed

    def term(self) -> Term:
        return self.reader.as_term(self.value())

    def axes(self) -> Axes:
        source = self.source()
        if source is not self:
            return source.axes()
        if isinstance(self.node, ast.List):
            return tuple(axis for item in self.node.elts for axis in self._inner(item).axes())
        if not isinstance(self.node, ast.Name):
            raise ExpressionError(f"expected an axis, not `{ast.unparse(self.node)}`. Name its size in [axes].")
        with self.reader.located():
            return (self.reader.frame.builder.axis(self.node.id),)

    def given(self, name: str, value: Any) -> Argument:
        return Unread(self.reader, self.node, expressions.with_variable(self.lookup, name, value))

    def _inner(self, node: ast.expr) -> "Unread":
        return Unread(self.reader, node, self.lookup)

    def source(self) -> Argument:
        """Follow a block's input to what its caller wrote, and a constant condition to the side that it takes."""
        match self.node:
            case ast.Name(name) if name in self.reader.frame.arguments:
                return self.reader.frame.arguments[name]
            case ast.IfExp(test, then, otherwise) if not isinstance(holds := self._inner(test).value(), Term):
                return self._inner(then if holds else otherwise)
        return self


class Reader(Evaluator, Call):
    """Reads one equation. What is constant is worked out as in any expression, and the rest becomes terms."""

    def __init__(self, frame: Frame, key: str) -> None:
        super().__init__()
        self.frame, self.key, self.definitions = frame, key, frame.builder.definitions
        self.in_scan, self.equation = key.startswith(SCAN), key.removeprefix(SCAN).removeprefix(NEXT)
        self.label = f"{frame.instance}.{key.removeprefix(SCAN)}"

    def located(self) -> contextlib.AbstractContextManager[None]:
        written = self.frame.equations.get(self.key)
        return located(written) if written else contextlib.nullcontext()

    def emit(self, operation: Operation, *operands: Term, axes: Iterable[Axis], per_token: bool = False) -> Term:
        line = list(self.frame.equations).index(self.key) if self.key in self.frame.equations else 0
        rank = (list(self.frame.builder.instances).index(self.frame.instance), line)
        return self.frame.builder.emit(operation, operands, axes, per_token, self.in_scan, rank)

    def as_term(self, value: Any) -> Term:
        value = settled(value)
        return value if isinstance(value, Term) else inputs.number(self, value)

    def role(self, stated: str | None, suffix: str = "") -> str:
        return f"{self.frame.instance}.{stated or self.equation + suffix}".removeprefix(".")

    def previous(self, name: str, start: Term) -> Term:
        return self.frame.previous(self, name, start)

    def spend(self, steps: int) -> None:
        self.definitions.evaluator.spend(steps)

    def lookup(self, name: str) -> Any:
        frame = self.frame
        if name in frame.arguments:
            return frame.arguments[name].value()
        if frame.key_of(name):
            return frame.read(name, self.in_scan)
        if name in self.definitions.constants:
            return self.definitions.lookup(name)
        if takes_no_arguments(name):
            return call_builtin(name, self, (), {})
        if name in self.definitions.axes:
            raise ExpressionError(f"'{name}' is an axis, and a value is needed. Write size({name}) or index({name}).")
        known = [*frame.arguments, *(key.removeprefix(SCAN) for key in frame.equations), *self.definitions.constants]
        hint = did_you_mean(name, known) or " Give it an equation, or declare it in [config] or [let]."
        raise ExpressionError(f"'{name}' is not defined.{hint}")

    def _evaluate(self, node: ast.expr, lookup: Lookup) -> Any:
        read = functools.partial(self._read, lookup)
        match node:
            case ast.UnaryOp(op, operand):
                return self._operate(op, read(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(op, read(left), read(right))
            case ast.Compare(first, ops, rest):
                links = zip([first, *rest], ops, rest, strict=False)
                return read(ast.BoolOp(ast.And(), [ast.Compare(left, [op], [right]) for left, op, right in links]))
            case ast.BoolOp(op, [first, *rest]):
                value = read(first)
                for operand in rest:
                    if isinstance(value, Term):
                        value = self._operate(op, value, read(operand))
                    elif bool(value) != isinstance(op, ast.Or):
                        value = read(operand)
                return value
            case ast.IfExp(test, then, otherwise):
                if isinstance(holds := read(test), Term):
                    return elementwise.apply(self, "where", holds, read(then), read(otherwise))
                return self(then if holds else otherwise, lookup)
            case ast.Attribute(ast.Name("carry"), name):
                return self.frame.builder.carried(self, name)
            case ast.Attribute(container, name) if isinstance(called := self(container, lookup), Frame):
                if not called.key_of(name):
                    hint = did_you_mean(name, called.equations)
                    raise ExpressionError(f"the block '{called.block}' has no equation '{name}'.{hint}")
                return called.read(name, in_scan=False)
            case ast.Subscript(container) if isinstance(read(container), Term):
                raise ExpressionError("a tensor has no order of axes to index. Write take(x, axis, index).")
            case ast.Call(ast.Name(name), positional, keywords):
                arguments = [Unread(self, each, lookup) for each in positional]
                return self._call(
                    name, arguments, {str(each.arg): Unread(self, each.value, lookup) for each in keywords}
                )
        return super()._evaluate(node, lookup)

    def _read(self, lookup: Lookup, node: ast.expr) -> Any:
        return settled(self(node, lookup))

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        if any(isinstance(each, Term) for each in operands):
            return elementwise.operate(self, op, *operands)
        if isinstance(op, ast.operator):
            return self._arithmetic(op, *operands)
        return self._apply(expressions.OPERATORS[type(op)], *operands)

    def _call(self, name: str, positional: list[Unread], keywords: dict[str, Unread]) -> Any:
        caller, definitions = self, self.definitions
        if name in self.frame.arguments:  # The callee was passed in, and belongs to the equation that named it.
            passed = self.frame.arguments[name]
            name = passed.name
            while isinstance(passed, Unread) and (source := passed.source()) is not passed:
                passed = source
            caller = passed.reader if isinstance(passed, Unread) else self
        if name in definitions.callbacks:
            results = {
                key: tuple(map(self.frame.builder.axis, axes)) for key, axes in definitions.callbacks[name].items()
            }
            return call_back(self, name, [each.term() for each in positional], results)
        if name in definitions.blocks or name in definitions.branches:
            call = str(keywords.pop("name").value()) if "name" in keywords else caller.equation
            if name in definitions.blocks:
                return self._call_block(Instance(name, call, caller.frame.instance), positional, keywords)
            return call_branch(self, self.frame.builder, Instance(name, call), positional, keywords)
        if name in expressions.FUNCTIONS and not keywords and not any(isinstance(x.value(), Term) for x in positional):
            return self._apply(expressions.FUNCTIONS[name], *(each.value() for each in positional))
        if name in BUILTINS:
            return call_builtin(name, self, positional, keywords)
        if name in definitions.constants and isinstance(text := definitions.lookup(name), str) and len(positional) == 1:
            formula = formulas.close(text, ("x",), definitions.evaluate)  # An activation that the config names.
            return self(parse(formula), {"x": positional[0].term()}.__getitem__)
        if name in expressions.FUNCTIONS:
            raise ExpressionError(f"{name} takes only constants.{did_you_mean(name, BUILTINS)}")
        known = [*BUILTINS, *definitions.blocks, *definitions.branches, *expressions.FUNCTIONS]
        raise ExpressionError(f"there is no function, block or branch '{name}'.{did_you_mean(name, known)}")

    def _call_block(self, instance: Instance, positional: list[Unread], keywords: Mapping[str, Unread]) -> Frame:
        block, builder = instance.table, self.frame.builder
        if block in self.frame.callers:
            raise ExpressionError(f"blocks call each other in a circle: {' -> '.join([*self.frame.callers, block])}.")
        frame = Frame(builder, block, builder.name(instance), self.frame)
        given = [*itertools.islice(frame.inputs, len(positional)), *keywords]
        if len(positional) > len(frame.inputs) or sorted(given) != sorted(frame.inputs):
            raise ExpressionError(f"the call does not fit {block}({', '.join(frame.inputs)}). Give each input once.")
        open_frame(frame, dict(zip(given, [*positional, *keywords.values()], strict=True)), applies_norms=True)
        return frame


def open_frame(frame: Frame, arguments: Mapping[str, Argument], applies_norms: bool) -> None:
    """Give a frame its arguments. A block in `layer.blocks` leaves its norms to the layer."""
    frame.arguments = dict(arguments)
    frame.branch_keys = frame.builder.definitions.branch_keys(frame.block) if applies_norms else {}
    refuse_residual_keys(frame.block, frame.branch_keys)
    if frame.branch_keys.get("pre_norm"):
        first = frame.inputs[0]
        normed = norm.branch_norm(Reader(frame, "pre_norm"), arguments[first].term(), "pre_norm", frame.branch_keys)
        frame.arguments[first] = Given(normed)
    frame.hand_on()


def bind_block(builder: Builder, instance: Instance, given: Mapping[str, Axes], applies_norms: bool = True) -> Graph:
    """Bind a block on inputs that have these axes, flattened in this order. The block may rename its inputs."""
    block = instance.table
    frame = Frame(builder, block, builder.name(instance), None)
    with located(builder.definitions.blocks[block].get("inputs", frame.first_line)):
        if len(frame.inputs) != len(given):
            raise ExpressionError(f"here the block '{block}' is given {', '.join(given)}, and nothing else.")
        reader = Reader(frame, "inputs")
        names = list(given) if set(given) == set(frame.inputs) else frame.inputs
        terms = [inputs.block_input(reader, name, axes) for name, axes in given.items()]
        open_frame(frame, {name: Given(term) for name, term in zip(names, terms, strict=True)}, applies_norms)
        out = Reader(frame, "out").as_term(frame.result())
    with located(frame.equations[frame.key_of("out") or "out"]):
        return builder.close(frame.instance, out)
