"""Rewrite the generated parts of the docs: `python docs/generate.py`. A test fails while they are stale."""

import inspect
import json
import statistics
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from tomlm.authoring import Golden
from tomlm.authoring.catalog import describe_part
from tomlm.compiler.expr import formulas
from tomlm.compiler.layers.branches import BRANCH_KINDS, kind_called
from tomlm.compiler.plan.base import Node, Norm
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.model import KINDS
from tomlm.compiler.spec.reader import read_spec, shipped_parts, shipped_specs
from tomlm.compiler.spec.tables import settings_tables, weight_roles
from tomlm.compiler.spec.tower import tower_named
from tomlm.core import expressions

REFERENCE = Path(__file__).parent / "reference"
GOLDENS = Path(__file__).parents[1] / "tests" / "goldens"
MARK = "<!-- Everything below is written by docs/generate.py. -->\n"
TYPE_NAMES = {bool: "true or false", int: "integer", float: "number", str: "formula", tuple: "list"}


def table(heading: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(heading)
    lines = [names, ["---"] * len(names), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def alternatives(annotation: Any) -> list[Any]:
    """List the types that an annotation allows, without None."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return alternatives(arguments[0])
    if origin is tuple:
        return [tuple]
    if arguments and origin is not Literal:
        return [each for argument in arguments for each in alternatives(argument)]
    return [] if annotation is type(None) else [annotation]


def nodes(field: FieldInfo) -> list[type[Node]]:
    return [each for each in alternatives(field.annotation) if inspect.isclass(each) and issubclass(each, Node)]


def row(name: str, field: FieldInfo) -> list[str]:
    first, default = alternatives(field.annotation)[0], field.default
    if typing.get_origin(first) is Literal:
        kind = code(typing.get_args(first))
    elif field.annotation == str | None:  # A formula's annotation would also hold its validator.
        kind = "block name"
    else:
        kind = TYPE_NAMES.get(first) or ("norm" if issubclass(first, Norm) else "table")
    if name == "kind":
        return ["`kind`", code(BRANCH_KINDS), "", field.description or ""]
    if name == "blocks":
        default = ["+".join(block) for block in default]
    if field.is_required():
        shown = "required"
    else:
        shown = "" if default is None or isinstance(default, Node) else f"`{json.dumps(default)}`"
    return [f"`{name}`", kind, shown, " ".join((field.description or "").split())]


def sections(node: type[Node], path: str, described: dict[tuple[type, str], str], title: str = "") -> Iterator[str]:
    """Describe a node's keys, then its inner tables. A key that several nodes inherit is described once."""
    fields = dict(node.model_fields)
    if not title:
        title = f"`[{path}]`"
        if kind := next((key for key in KINDS if key in fields and not issubclass(node, Norm)), None):
            title += f" with `{kind}` {code(typing.get_args(fields.pop(kind).annotation))}"
    own, inherited = {}, dict[str, list[str]]()
    for name, field in fields.items():
        owner = next(base for base in node.__mro__ if name in inspect.get_annotations(base))
        if (where := described.setdefault((owner, name), title)) == title:
            own[name] = field
        else:
            inherited.setdefault(where, []).append(name)
    yield f"### {title}"
    if node.__doc__:
        yield inspect.cleandoc(node.__doc__)
    if own:
        yield table(["Key", "Value", "Default", "Meaning"], [row(name, field) for name, field in own.items()])
    yield from (f"As in {where}: {code(names)}." for where, names in inherited.items())
    for name, field in own.items():
        for inner in nodes(field):
            if inner is not Norm:
                yield from sections(inner, f"{path}.{name}", described)


def parts() -> Iterator[list[str]]:
    users = {name: read_spec(path).parts for name, path in shipped_specs().items()}
    for name, path in shipped_parts().items():
        used_by = ", ".join(spec for spec, used in users.items() if name in used)
        yield [f"[{name}](../../model_specs/parts/{path.name})", describe_part(path), used_by]


def spec_reference() -> Iterator[str]:
    yield "## Shipped parts"
    yield table(["Part", "What it says", "Used by"], parts())
    yield "## Functions"
    yield table(
        ["Where", "Functions"],
        [
            ["Expressions", code(expressions.FUNCTIONS)],
            ["Formulas", code(sorted(formulas.FUNCTIONS))],
            ["Other names of activations", ", ".join(f"`{a}` = `{b}`" for a, b in formulas.SPELLINGS.items())],
        ],
    )
    yield "## Settings"
    described: dict[tuple[type, str], str] = {}
    for name in dict.fromkeys(["model", "norm", *settings_tables().model_fields]):
        for node in nodes(settings_tables().model_fields[name]):
            if issubclass(node, BranchPlan) and (BranchPlan, "scale") not in described:
                yield from sections(BranchPlan, "", described, title="Every branch")
            yield from sections(node, name, described)
    yield "## Weight roles"
    for name, roles in weight_roles().items():
        yield f"### `[{'.'.join(filter(None, ['weights', name]))}]`"
        yield table(["Role", "Tensor"], [[f"`{role}`", meaning] for role, meaning in roles.items()])


def summary(plans: list[Plan]) -> list[str]:
    layers = [layer for plan in plans for layer in plan.layers]
    branches = [branch for layer in layers for branch in layer.branches.values()]
    columns = [
        {trait for branch in branches if kind_called(branch.kind).mixes_tokens for trait in branch.traits()},
        {layer.position.scheme for layer in layers if "position" in layer.tables},
        {trait for branch in branches if not kind_called(branch.kind).mixes_tokens for trait in branch.traits()},
    ]
    return [", ".join(sorted(column)) for column in columns]


def count_lines(path: Path) -> int:
    return len(path.read_text("utf-8").splitlines())


def models() -> Iterator[str]:
    rows, own_lines, all_lines, wrappers = [], [], [], []
    encoders: list[list[object]] = []
    for name, path in shipped_specs().items():
        spec, link = read_spec(path), f"[{name}](../../model_specs/{path.name})"
        if spec.wraps:
            with_tower = [each for each in spec.model_types if tower_named(spec, {"model_type": each})]
            wrappers.append([link, code(spec.model_types), spec.extends, code(with_tower)])
            continue
        lines = [count_lines(path), sum(count_lines(each.path) for each in spec.chain)]
        if not any(GOLDENS.glob(f"{name}.*json")):
            encoders.append([link, code(spec.model_types), spec.extends or "", *lines])
            continue
        configs = [Golden.read(golden).config for golden in GOLDENS.glob(f"{name}.*json")]
        plans = [bind(find_spec(config), config).plan for config in configs]
        own_lines.append(lines[0])
        all_lines.append(lines[1])
        made_of = [spec.extends or "", ", ".join(spec.parts), *lines]
        rows.append([link, code(spec.model_types), *made_of, *summary(plans)])
    yield (
        f"{len(rows)} specs describe decoders. The median spec has {statistics.median(own_lines):g} lines of its own, "
        f"and {statistics.median(all_lines):g} with its ancestors and parts, counting comments and blank lines."
    )
    yield "## Decoders"
    made_of_heading = ["Extends", "Uses", "Own lines", "All lines"]
    yield table(["Spec", "`model_type`", *made_of_heading, "Mixers", "Position", "Feed-forward"], rows)
    yield "## Encoders"
    yield "These models [embed, rerank or classify](../guides/embeddings.md) text. Any decoder can do that too."
    yield table(["Spec", "`model_type`", "Extends", "Own lines", "All lines"], encoders)
    if wrappers:
        yield "## Multimodal wrappers"
        yield (
            "A wrapper's config holds the config of a decoder. The types in the last column take "
            "[images](../guides/images.md), and the others run on text alone."
        )
        yield table(["Spec", "`model_type`", "Extends", "Takes images"], wrappers)


PAGES = {"spec-reference.md": spec_reference, "models.md": models}


def render(page: Path) -> str:
    """Return the page's own words, and then the generated part."""
    return page.read_text("utf-8").partition(MARK)[0] + MARK + "\n" + "\n\n".join(PAGES[page.name]()) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (REFERENCE / name).write_text(render(REFERENCE / name), "utf-8")
