"""The plan of one layer: its branches, and how it joins them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, model_validator
from pydantic_core import PydanticKnownError

from tomlm.compiler.plan.base import Node, NormSlot, binding_of
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.position import NoPosition, Position, Rope

KvLayout = Literal["paged", "contiguous", "ring"]


class Kv(Node):
    """How a layer's keys and values are held."""

    layout: KvLayout = "paged"
    """`paged` takes any free pages, and `contiguous` one run of pages for each sequence. `ring` reuses the pages that
    fall behind the window, and without a window is `paged`."""


def _split_block(block: Any) -> Any:
    return [name.strip() for name in block.split("+")] if isinstance(block, str) else block


def _check_branch_name(name: Any, info: ValidationInfo) -> Any:
    known = binding_of(info).branch_names
    if known is not None and name not in known:
        *others, last = map(repr, known)
        raise PydanticKnownError("literal_error", {"expected": f"{', '.join(others)} or {last}"})
    return name


BranchName = Annotated[str, BeforeValidator(_check_branch_name)]
Block = Annotated[tuple[BranchName, ...], BeforeValidator(_split_block, json_schema_input_type=str)]


class Wiring(Node):
    """How a layer joins its branches."""

    blocks: Annotated[tuple[Block, ...], Field(min_length=1)] = (("attention",), ("ffn",))
    """Branches in order, each added to the residual. Those joined by `+` read the same residual and are summed."""
    body: str | None = None
    """A block that takes the stream and gives the next one. It stands in for `blocks`, and calls branches itself."""
    sum_norm: NormSlot = None
    """A norm on the sum of branches joined by `+`."""
    gain: bool = False
    """The layer's result is multiplied by a learned scalar."""

    @property
    def branches(self) -> list[str]:
        return [name for block in self.blocks for name in block]

    @model_validator(mode="before")
    @classmethod
    def _body_is_the_one_block(cls, table: Any) -> Any:
        has_body = isinstance(table, dict) and isinstance(table.get("body"), str)
        return table | {"blocks": [[table["body"]]]} if has_body else table

    @model_validator(mode="after")
    def _branches_are_distinct(self) -> Self:
        if len(set(self.branches)) < len(self.branches) or not all(self.blocks):
            raise ValueError("each block needs a branch, and a layer may use each branch once.")
        return self


def _validate_by_kind(table: Any, info: ValidationInfo) -> Any:
    if not isinstance(table, dict):
        return table
    validators = binding_of(info).branch_validators
    kind = str(table.get("kind"))
    if kind not in validators:
        raise ValueError(f"there is no kind of branch called '{kind}'")
    return validators[kind](table, context=info.context)


class LayerPlan(Node):
    """One layer. It has the branches that its wiring names, and those that their equations call."""

    layer: Wiring = Wiring()
    position: Position = NoPosition()
    kv: Kv = Kv()
    branches: dict[str, Annotated[SerializeAsAny[BranchPlan], BeforeValidator(_validate_by_kind)]]

    def __hash__(self) -> int:
        return hash((self.layer, self.position, self.kv, frozenset(self.branches.items())))

    @property
    def tables(self) -> dict[str, Node]:
        """The tables that matter to this layer, under the names that a spec gives them."""
        tables: dict[str, Node] = {"layer": self.layer, **self.branches}
        for branch in self.branches.values():
            tables |= {name: getattr(self, name) for name in branch.layer_tables}
        return tables

    @property
    def rotations(self) -> list[tuple[Rope, int]]:
        """The layer's RoPE, with each width of vector that it is applied to."""
        if not isinstance(self.position, Rope):
            return []
        return [(self.position, width) for branch in self.branches.values() for width in branch.rotary_widths]

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        for name in self.layer.branches:
            if name not in self.branches:
                raise ValueError(f"layer.blocks names '{name}', so the spec needs a [{name}] table.")
            if operands := self.branches[name].operand_widths:
                raise ValueError(f"'{name}' needs {' and '.join(operands)}, so a block must call it and pass those.")
        called = {name for branch in self.branches.values() for name in branch.calls}
        if self.branches.keys() != {*self.layer.branches, *called}:
            raise ValueError("a layer's branches must be those that layer.blocks names and that its blocks call.")
        for rope, head_dim in self.rotations:
            rope.check_width(head_dim)
        return self
