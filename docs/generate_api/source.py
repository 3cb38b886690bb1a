"""Read declarations from the source, since the docstrings of fields and the names of type aliases exist only there."""

import ast
import functools
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple


class Member(NamedTuple):
    """A function, a method or a field."""

    name: str
    code: str
    """A function's signature, or a field's type."""
    doc: str
    is_field: bool
    module: str


@functools.cache
def parse(module: str) -> tuple[str, ast.Module]:
    source = inspect.getsource(importlib.import_module(module))
    return source, ast.parse(source)


def definition(thing: Any) -> Any:
    return next(node for node in parse(thing.__module__)[1].body if getattr(node, "name", "") == thing.__name__)


def text_of(node: ast.AST, module: str) -> str:
    return ast.get_source_segment(parse(module)[0], node) or ""


def function_member(node: ast.FunctionDef | ast.AsyncFunctionDef, module: str) -> Member:
    doc = ast.get_docstring(node) or ""
    if node.returns and "property" in map(ast.unparse, node.decorator_list):
        return Member(node.name, text_of(node.returns, module), doc, True, module)
    lines = parse(module)[0].splitlines()[node.lineno - 1 : node.body[0].lineno - 1]
    return Member(node.name, textwrap.dedent("\n".join(lines)).removesuffix(":"), doc, False, module)


def public_members(cls: type) -> list[Member]:
    """What a class itself declares. A special method, such as `__init__`, is public only if it has a docstring."""
    members = _members(definition(cls).body, cls.__module__)
    return [each for each in members if not each.name.startswith("_") or (each.name.endswith("__") and each.doc)]


def _members(body: list[ast.stmt], module: str) -> Iterator[Member]:
    for node, following in itertools.pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign):
            name = ast.unparse(node.target).removeprefix("self.")
            yield Member(name, text_of(node.annotation, module), _docstring(following), True, module)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield function_member(node, module)
            if node.name == "__init__":
                yield from _members(node.body, module)


def _docstring(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(ast.Constant(str(doc))):
            return inspect.cleandoc(doc)
    return ""


def aliases_in(member: Member) -> Iterator[Member]:
    """The type aliases that a member's code names, and those that they name in turn."""
    for name in re.findall(r"\b[A-Z][a-z]\w*", member.code):
        if alias := _alias(name, member.module):
            yield alias
            yield from aliases_in(alias)


def _alias(name: str, module: str) -> Member | None:
    tree = parse(module)[1]
    for node, following in itertools.pairwise([*tree.body, None]):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            is_type_variable = isinstance(node.value, ast.Call)
            alias = Member(name, text_of(node.value, module), _docstring(following), True, module)
            return None if is_type_variable else alias
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
            return _alias(name, node.module) if node.module and node.module.startswith("tomlm") else None
    return None
