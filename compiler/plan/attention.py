"""Softmax attention, and the layout of its cache."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tomlm.compiler.plan.base import (
    NORMED,
    OVER_DEFAULT_NORM,
    Branch,
    Formula,
    Node,
    Norm,
    NormSlot,
    Positive,
    Size,
    formula_of,
)

KvLayout = Literal["paged", "contiguous", "ring"]


class Kv(Node):
    """How a layer's keys and values are held."""

    layout: KvLayout = "paged"
    """Any pages; one run of pages a sequence; or pages reused behind the window (paged, if there is no window)."""


class QkNorm(Norm):
    """A norm on queries and another on keys."""

    scope: Literal["head", "each_head", "projection"] = "head"
    """Normalise each head with one shared gain, each head with a gain of its own, or all heads together."""
    after_rope: bool = False
    """Normalise after the rotation, not before."""


class BaseAttention(Branch):
    heads: Size
    """Query heads."""
    bias: bool = False
    """The maps that read the input have biases."""
    out_bias: bool | None = None
    """The output map has a bias. By default, as `bias`."""
    score_scale: Positive | None = None
    """Multiplies the scores. By default, one over the square root of a query's width."""
    query_scale: Annotated[str, formula_of("position")] | None = None
    """A formula of `position` that multiplies each query."""
    cap: Positive | None = None
    """Scaled scores pass through `cap * tanh(score / cap)`."""
    window: Size | None = None
    """A query sees this many keys, its own included."""
    window_type: Literal["sliding", "chunked"] = "sliding"
    """The window ends at the query, or is the fixed chunk that the query falls in."""
    sinks: bool = False
    """A learned logit for each head joins the softmax and adds no value."""
    gate: Literal["none", "element", "head"] = "none"
    """Multiply each element, or each head, of the result by a projection of the input."""
    gate_activation: Formula = "sigmoid(x)"
    """A formula of `x`, applied to that projection."""
    gate_bias: bool = False
    """That projection has a bias."""
    inner_norm: NormSlot = None
    """A norm on the input of the output map."""


class GroupedAttention(BaseAttention):
    """Multi-head, grouped-query or multi-query attention."""

    type: Literal["mha", "gqa", "mqa"]
    head_dim: Size
    """The width of a query and of a key."""
    kv_heads: Size | None = None
    """Key and value heads, for `gqa`."""
    value_dim: Size | None = None
    """The width of a value. By default, `head_dim`."""
    clip: Positive | None = None
    """Clip queries, keys and values to this magnitude, after any norm that comes before the rotation."""
    qk_norm: Annotated[QkNorm | None, OVER_DEFAULT_NORM] = None
    """Norms on queries and keys."""
    value_norm: NormSlot = None
    """A norm on each head of the values."""
    values_from_keys: bool = False
    """There is no value map: the key map's raw output serves."""
    kv_from: Annotated[int, Field(ge=0)] | None = None
    """Read the keys and values of this earlier layer, and make none."""

    @property
    def key_heads(self) -> int:
        return self.kv_heads or (1 if self.type == "mqa" else self.heads)

    @model_validator(mode="after")
    def _heads_agree(self) -> Self:
        if (self.kv_heads is None) == (self.type == "gqa"):
            raise ValueError("kv_heads is needed for type 'gqa', and only there.")
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.key_heads}).")
        if self.values_from_keys and self.value_dim not in (None, self.head_dim):
            raise ValueError("values_from_keys needs value_dim to equal head_dim.")
        return self


class LatentAttention(BaseAttention):
    """Keys and values expand from one low-rank latent. Only that and one shared rotary key are cached."""

    type: Literal["mla"]
    kv_rank: Size
    """The width of the latent."""
    query_rank: Size | None = None
    """If set, queries too pass through a latent."""
    plain_dim: Size
    """The part of a query and a key that is not rotated."""
    rotary_dim: Size
    """The part that is."""
    value_dim: Size
    """The width of a value."""
    latent_norm: NormSlot = NORMED
    """The norm on each latent."""


Attention = Annotated[GroupedAttention | LatentAttention, Field(discriminator="type")]
