"""Multi-head latent attention (MLA), which caches one low-rank latent and one rotary key for each token."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import (
    BranchSite,
)
from tomlm.compiler.layers.branches.attention.base import AttentionModule, BaseAttention, Heads, HeadSizes
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.lora import latent_update
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.base import (
    NORMED,
    NormSlot,
    Size,
)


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
    """The part of a query and a key that is rotated."""
    value_dim: Size
    """The width of a value."""
    latent_norm: NormSlot = NORMED
    """The norm on each latent."""

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return (self.rotary_dim,)

    def traits(self) -> list[str]:
        return ["latent attention", *super().traits()]


class LatentAttentionModule(AttentionModule):
    """Latent attention in its absorbed form: the maps up from the latent act on the queries and the results."""

    def __init__(self, plan: LatentAttention, site: BranchSite):
        sizes = HeadSizes(
            kv_heads=1,
            cached_key=plan.kv_rank + plan.rotary_dim,
            cached_value=plan.kv_rank,
            query=plan.plain_dim + plan.rotary_dim,
            result=plan.value_dim,
            is_latent=True,
        )
        super().__init__(plan, sizes, site)
        self.plan, heads = plan, plan.heads
        parts = [Part(site.role("kv_down"), plan.kv_rank), Part(site.role("k_rotary"), plan.rotary_dim)]
        if plan.query_rank:
            parts.append(Part(site.role("q_down"), plan.query_rank))
        self.down = Linear(site.hidden, *parts, bias=plan.bias)
        query_norm = plan.latent_norm if plan.query_rank else None
        self.q_norm = NormModule(query_norm, site.role("q_latent_norm"), plan.query_rank or 0)
        self.kv_norm = NormModule(plan.latent_norm, site.role("kv_latent_norm"), plan.kv_rank)
        self.q = Linear(
            plan.query_rank or site.hidden, Part(site.role("q"), heads * (plan.plain_dim + plan.rotary_dim), heads)
        )
        self.k_part = Part(site.role("k_up"), heads * plan.plain_dim, heads)
        self.v_part = Part(site.role("v_up"), heads * plan.value_dim, heads)
        self.k_up = Weight(Slot("operand", (self.k_part,), plan.kv_rank, is_adapted_operand=True))
        self.v_up = Weight(Slot("operand", (self.v_part,), plan.kv_rank, is_adapted_operand=True))

    def project(self, x: Float[Array, "tokens hidden"], step: StepContext) -> tuple[Heads, Heads | None, Heads | None]:
        plan = self.plan
        latent, rotary_key, *query_latent = self.down.by_part(x, step)
        queries = self.q(self.q_norm(query_latent[0], step) if query_latent else x, step)
        plain, rotary = jnp.split(queries.reshape(x.shape[0], self.shape.heads, -1), [plan.plain_dim], axis=-1)
        k_up = self.k_up.get_value().reshape(-1, plan.plain_dim, plan.kv_rank)
        in_latent = _by_head(step.as_operand(plain), k_up, step, transposed=True)
        if self.k_part.role in step.adapters:
            in_latent += latent_update(plain, self.k_part, step, transposed=True)
        queries = jnp.concatenate([in_latent, self.rotate(rotary, step)], axis=-1)
        keys = [self.kv_norm(latent, step)[:, None], self.rotate(rotary_key[:, None], step)]
        return queries, jnp.concatenate(keys, axis=-1), None

    def expand(self, mixed: Heads, step: StepContext) -> Heads:
        v_up = self.v_up.get_value().reshape(-1, self.plan.value_dim, self.plan.kv_rank)
        expanded = _by_head(mixed, v_up, step, transposed=False)
        if self.v_part.role in step.adapters:
            expanded += latent_update(mixed, self.v_part, step, transposed=False)
        return expanded


def _by_head(x: Heads, maps: Float[Array, "heads width rank"], step: StepContext, transposed: bool) -> Heads:
    """Apply each head's own map."""
    # A batched product puts heads first. A GPU moves them back for free only if the last axis stays last.
    return step.devices.kernels.block_linear(x, maps, step.batch.live, transposed).swapaxes(0, 1)
