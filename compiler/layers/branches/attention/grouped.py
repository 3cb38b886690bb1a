"""Multi-head, grouped-query and multi-query attention, which cache each key and value whole."""

from collections.abc import Sequence
from typing import Annotated, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from tomlm.compiler.layers.branch import (
    BranchSite,
)
from tomlm.compiler.layers.branches.attention.base import AttentionModule, BaseAttention, Heads, HeadSizes
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part
from tomlm.compiler.plan.base import (
    OVER_DEFAULT_NORM,
    Norm,
    NormSlot,
    Positive,
    Size,
)
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.settings import ModelSettings


class QkNorm(Norm):
    """A norm on queries and another on keys."""

    scope: Literal["head", "each_head", "projection"] = "head"
    """Normalise each head with one shared gain, each head with a gain of its own, or all heads together."""
    after_rope: bool = False
    """Normalise after the rotation, not before."""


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

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return (self.head_dim,)

    @property
    def cache_from(self) -> int | None:
        return self.kv_from

    def traits(self) -> list[str]:
        return ["attention", *super().traits()]

    def check_in_model(self, model: ModelSettings, earlier: Sequence[BranchPlan | None]) -> None:
        if self.kv_from is None:
            return
        if self.mask == "full":
            raise ValueError("kv_from reads a cache, which a layer with a full mask does not have.")
        lender = earlier[self.kv_from] if self.kv_from < len(earlier) else None
        if (
            not isinstance(lender, GroupedAttention)
            or lender.kv_from is not None
            or lender.mask == "full"
            or lender._cache_form() != self._cache_form()
        ):
            raise ValueError(
                f"layer {len(earlier)} reads the keys of layer {self.kv_from}, which must come earlier, make its own, "
                "and have the same KV heads, widths and window."
            )

    def _cache_form(self) -> tuple[object, ...]:
        return self.key_heads, self.head_dim, self.value_dim or self.head_dim, self.window, self.window_type

    @model_validator(mode="after")
    def _heads_agree(self) -> "GroupedAttention":
        if (self.kv_heads is not None) != (self.type == "gqa"):
            raise ValueError("kv_heads is needed for type 'gqa', and only there.")
        if self.heads % self.key_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.key_heads}).")
        if self.values_from_keys and self.value_dim not in (None, self.head_dim):
            raise ValueError("values_from_keys needs value_dim to equal head_dim.")
        return self


class GroupedAttentionModule(AttentionModule):
    def __init__(self, plan: GroupedAttention, site: BranchSite):
        value_dim, makes_keys = plan.value_dim or plan.head_dim, plan.kv_from is None
        sizes = HeadSizes(plan.key_heads, plan.head_dim, value_dim, query=plan.head_dim, result=value_dim)
        super().__init__(plan, sizes, site)
        self.plan = plan
        self.qkv = _qkv_maps(plan, site)
        self.q_norm = _head_norm(plan.qk_norm, site.role("q_norm"), plan.heads, plan.head_dim)
        self.k_norm = _head_norm(
            plan.qk_norm if makes_keys else None, site.role("k_norm"), plan.key_heads, plan.head_dim
        )

    def project(self, x: Float[Array, "tokens hidden"], step: StepContext) -> tuple[Heads, Heads | None, Heads | None]:
        queries, *keys_and_values = self.qkv.by_part(x, step)
        queries = self._norm_and_rotate(queries, self.q_norm, step)
        if not keys_and_values:
            return queries, None, None
        keys, values = keys_and_values
        values = values.reshape(x.shape[0], -1, self.shape.value_dim)
        return queries, self._norm_and_rotate(keys, self.k_norm, step), self._clip(values)

    def _norm_and_rotate(self, flat: Float[Array, "tokens width"], norm: NormModule, step: StepContext) -> Heads:
        heads = flat.reshape(flat.shape[0], -1, self.plan.head_dim)
        if self.plan.qk_norm and self.plan.qk_norm.after_rope:
            return norm(self.rotate(self._clip(heads), step), step)
        return self.rotate(self._clip(norm(heads, step)), step)

    def _clip(self, heads: Heads) -> Heads:
        return heads if self.plan.clip is None else jnp.clip(heads, -self.plan.clip, self.plan.clip)


def _qkv_maps(plan: GroupedAttention, site: BranchSite) -> Linear | GraphModule:
    """What makes the queries, and the keys and values unless another layer lends those."""
    parts = [Part(site.role("q"), plan.heads * plan.head_dim, plan.heads)]
    if plan.kv_from is None:
        if plan.values_from_keys or plan.value_norm:
            graph = expand(
                "qkv", site.name, plan, site.model, norm=plan.value_norm, constants={"key_heads": plan.key_heads}
            )
            return GraphModule(graph, site.devices)
        parts.append(Part(site.role("k"), plan.key_heads * plan.head_dim, plan.key_heads))
        parts.append(Part(site.role("v"), plan.key_heads * (plan.value_dim or plan.head_dim), plan.key_heads))
    return Linear(site.hidden, *parts, bias=plan.bias)


def _head_norm(plan: QkNorm | None, role: str, heads: int, head_dim: int) -> NormModule:
    if plan is None or plan.scope == "head":
        return NormModule(plan, role, head_dim)
    return NormModule(plan, role, heads * head_dim, span=head_dim if plan.scope == "each_head" else None, units=heads)
