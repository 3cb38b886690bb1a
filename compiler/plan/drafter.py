"""The plan of a drafter: its `[drafter]` table, ordinary layers, and blocks for what goes in and what comes out."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tomlm.compiler.plan.base import Node, Size
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.model import Plan

FEATURES, MEMORY, CONFIDENCE = "features", "memory", "confidence"
"""The names under which a drafter's blocks are handed values, or hand them on."""
MAX_BLOCK = 64

Tap = Annotated[int, Field(ge=0, strict=True)] | Literal["final_norm"]
"""A hidden state: the residual stream after so many layers, or what the head reads."""


class ExpectedTarget(Node):
    """What a drafter's checkpoint records of the model that it was trained for."""

    hidden: Size | None = None
    layers: Size | None = None
    architectures: tuple[str, ...] = ()
    name: str | None = None


class BlockSettings(Node):
    """How a drafter fills a whole block in one pass."""

    size: Annotated[Size, Field(le=MAX_BLOCK)]
    mask_id: Annotated[int, Field(ge=0)]
    first_draft: Literal[0, 1] = 0

    @property
    def drafts(self) -> int:
        return self.size - self.first_draft


class DrafterSettings(Node):
    """What a drafter reads of its target, and how it drafts. docs/reference/drafters.md describes each key."""

    taps: Annotated[tuple[Tap, ...], Field(min_length=1, max_length=64)]
    fuse: str | None = None
    feeds_back: Literal["stream", "final_norm"] = "final_norm"
    block: BlockSettings | None = None
    adjust: str | None = None
    memory: str | None = None
    vocab: Size | None = None
    tokens: Size | None = None
    first_layer: Annotated[int, Field(ge=0)] = 0
    target: ExpectedTarget = ExpectedTarget()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.block is not None and self.block.drafts < 1:
            raise ValueError("the block has no place for a draft. Give it a size of 2 or more.")
        if self.adjust is not None and self.block is None:
            raise ValueError("adjust is for a drafter of blocks. One that steps has model.logits.")
        if self.memory is not None and self.adjust is None:
            raise ValueError("memory is what the block `adjust` hands on, and there is no such block.")
        return self


class DrafterPlan(Node):
    """Everything that a drafter's programs depend on."""

    format: Literal[1] = 1
    name: str
    identity: str = ""
    is_from_target: bool = False
    settings: DrafterSettings
    body: Plan
    """The embedding, the layers and the head."""
    features: Size
    """How many numbers `fuse` gives for a token."""
    fuse: Graph | None = None
    adjust: Graph | None = None
    memory: int = 0
    """How many numbers `adjust` hands from one draft to the next."""
    borrowed: tuple[tuple[str, str], ...] = ()
    """Each weight that the drafter takes from its target, and the name that it has there."""

    @property
    def vocab(self) -> int:
        """How many rows the head has."""
        return self.settings.vocab or self.body.model.vocab

    @property
    def has_reduced_vocab(self) -> bool:
        return self.vocab < self.body.model.vocab

    @property
    def has_confidence(self) -> bool:
        return self.adjust is not None and f"next.{CONFIDENCE}" in dict(self.adjust.outputs)

    @property
    def tapped_states(self) -> tuple[str, ...]:
        """The taps, by the names that `Network.forward` gives them."""
        return tuple(
            "hidden" if tap == "final_norm" else f"layers.{tap - 1}" if tap else "embedding"
            for tap in self.settings.taps
        )
