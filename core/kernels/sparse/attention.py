"""Attention to rows in pages: to all that a query sees, or only to those chosen for it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.sparse.pages import PagedRows, group_end
from tomlm.core.kernels.sparse.tiles import PairFunction, PairTiling, QueryBlock, map_pairs, map_query_blocks
from tomlm.core.kernels.xla.attention import MASKED, Sums, running_max
from tomlm.core.kernels.xla.linear import contract
from tomlm.core.kernels.xla.loops import loop


class Attended(NamedTuple):
    values: Float[Array, "tokens heads value_dim"]
    """Zero for a query that has no key."""
    logsum: Float[Array, "tokens heads"]
    """The log of the softmax's denominator, sink included. With no key and no sink it is `MASKED`."""


@dataclasses.dataclass(frozen=True)
class PagedAttention:
    """Causal attention with an online softmax. Given `picks`, its work follows them and not the context's length."""

    shape: AttentionShape
    keys: PagedRows
    """Rows of `[kv_heads, key_dim]`. If they are kept for groups, a query sees a group from its last token on."""
    values: PagedRows | None
    """Rows of `[kv_heads, value_dim]`, or None if the shape is latent."""
    picks: Int[Array, "tokens _kv_heads count"] | None = None
    """The slots that each query attends to, for all KV heads or for each. Any that it does not see are left out."""
    bias: PairFunction | None = None
    """Its results, one for each head, are added to the scores."""
    sinks: Float[Array, "tokens heads"] | None = None

    def __call__(self, queries: Float[Array, "tokens heads key_dim"], batch: Batch, tiling: PairTiling) -> Attended:
        tokens, heads, _ = queries.shape
        padding = Attended(jnp.zeros((tokens, heads, self.shape.value_dim)), jnp.zeros((tokens, heads)))

        def attend(block: QueryBlock) -> Attended:
            return self._attend(queries[block.rows], batch.slots[block.rows], block, tiling.read_keys)

        return map_query_blocks(attend, padding, batch, tiling, share_keys=self.picks is None)

    def _attend(
        self, queries: Float[Array, "rows heads key_dim"], slots: Int[Array, " rows"], block: QueryBlock, most_keys: int
    ) -> Attended:
        shape, every, rows = self.shape, self.keys.format.every, slots.size
        grouped = queries.reshape(rows, shape.kv_heads, -1, shape.key_dim)
        first, last = shape.first_visible(slots)[:, None, None], slots[:, None, None]

        def is_visible(key_slots: Int[Array, "_rows _kv_heads keys"]) -> Array:
            return (key_slots >= first) & (key_slots <= last)

        if self.picks is None:
            # Rows that share their keys go from the first row's first key. The others each go from their own.
            start = first[: block.sequences.size] // every
            most = self._most_visible(1 if block.sequences.size == rows else rows)
            width = min(most_keys, most)
            count = ((last + 1) // every - start).max()

            def tile_slots(tile: Int[Array, ""]) -> Array:
                return (start + tile * width + jnp.arange(width)[None, None]) * every + every - 1
        else:
            picks = group_end(self.picks[block.rows], every)
            most = picks.shape[-1]
            width = min(most_keys, most)
            count = jnp.where(is_visible(picks), jnp.arange(most)[None, None] + 1, 0).max()
            picks = jnp.pad(picks, ((0, 0), (0, 0), (0, -most % width)), constant_values=-1)

            def tile_slots(tile: Int[Array, ""]) -> Array:
                return jax.lax.dynamic_slice_in_dim(picks, tile * width, width, axis=2)

        def visit(tile: Int[Array, ""], sums: Sums) -> Sums:
            mixed, top, total = sums
            key_slots = tile_slots(tile)
            visible = is_visible(key_slots)
            used = visible if len(key_slots) == rows else visible.any(0, keepdims=True)
            keys, values = self._read(block, key_slots, used, queries.dtype)
            scores = jnp.where(visible[:, :, None], self._scores(grouped, keys, block, key_slots), -jnp.inf)
            new_top = running_max(top, scores.max(-1))
            weights, decay = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
            mixed = mixed * decay[..., None] + contract("rhgk,rhkd->rhgd", weights.astype(values.dtype), values)
            return mixed, new_top, total * decay + weights.sum(-1)

        # The softmax starts from a sink. A head that has none gets one at MASKED, which its first real score erases.
        top = jnp.full(grouped.shape[:3], MASKED, jnp.float32)
        if self.sinks is not None:
            top = jnp.maximum(top, self.sinks[block.rows].reshape(top.shape))
        empty = (jnp.zeros((*top.shape, shape.value_dim)), top, jnp.ones_like(top))
        mixed, top, total = loop(0, -(-count // width), -(-most // width), visit, empty)
        values = (mixed / total[..., None]).reshape(rows, shape.heads, shape.value_dim)
        return Attended(values, (top + jnp.log(total)).reshape(rows, shape.heads))

    def _most_visible(self, rows: int) -> int:
        """A bound on the keys that this many consecutive queries see between them."""
        tokens = self.keys.capacity if self.shape.window is None else self.shape.window + rows - 1
        return -(-tokens // self.keys.format.every)

    def _read(self, block: QueryBlock, key_slots: Array, used: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
        """Keys and values. Unused ones become zeros, since they may hold NaN, which a zero weight would not cancel."""

        def read(rows: PagedRows) -> Float[Array, "_rows kv_heads keys width"]:
            heads = jnp.arange(self.shape.kv_heads)[None, :, None]
            return jnp.where(used[..., None], rows.read(block.sequences[:, None, None], key_slots, dtype, heads), 0)

        keys = read(self.keys)
        return keys, keys[..., : self.shape.value_dim] if self.values is None else read(self.values)

    def _scores(
        self, queries: Array, keys: Array, block: QueryBlock, key_slots: Int[Array, "_rows _kv_heads keys"]
    ) -> Float[Array, "rows kv_heads group keys"]:
        scores = contract("rhgd,rhkd->rhgk", queries, keys) * self.shape.scale
        if self.shape.cap is not None:
            scores = self.shape.cap * jnp.tanh(scores / self.shape.cap)
        if self.bias is None:
            return scores
        rows, kv_heads, group, width = scores.shape
        bias = map_pairs(self.bias, block, key_slots.reshape(len(key_slots), -1))
        bias = bias.reshape(rows, -1, width, kv_heads, group)
        if key_slots.shape[1] == 1:
            return scores + bias[:, 0].transpose(0, 2, 3, 1)
        # Each KV head has its own keys, and takes only its own heads' biases for them.
        biased: Array = scores + jnp.diagonal(bias, axis1=1, axis2=3).transpose(0, 3, 2, 1)
        return biased
