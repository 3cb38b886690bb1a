"""What the attention and recurrence kernels are told about a layer and a step."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Pool = tuple[Array, ...]
"""One layer's cache. Each array's first axis counts pages; the rest is private to the kernels that asked for it."""
PositionBias = Float[Array, "heads *distances"]
"""What a key's distance from the query adds to their score: ALiBi's slopes, or a table by distance."""
Mask = Literal["causal", "spans", "full"]


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    """One layer's attention on one device."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    cache_dtype: Literal["float32", "bfloat16", "int8"]
    latent: bool = False
    """The values are the first `value_dim` elements of the keys, and are not stored again."""
    window: int | None = None
    """A query sees this many keys, its own included."""
    aligned_window: bool = False
    """The window is the fixed chunk that the query falls in, and does not slide."""
    cap: float | None = None
    """Scaled scores pass through `cap * tanh(score / cap)`."""
    sinks: bool = False
    alibi: bool = False
    """Each head has a slope. That times (key's slot - query's slot) is added to each score."""
    bias_reach: int | None = None
    """Each head has a bias for each distance from minus this to plus this. Keys further off get the outermost."""
    mask: Mask = "causal"
    """A query sees keys up to its own, up to its `Batch.last_visible`, or on both sides as far as any window allows."""

    def first_visible(self, slots: Int[Array, "*tokens"]) -> Int[Array, "*tokens"]:
        """The earliest slot that a query in each of these slots sees."""
        if self.window is None:
            return jnp.zeros_like(slots)
        if self.aligned_window:
            return slots - slots % self.window
        return jnp.maximum(slots - self.window + 1, 0)

    def last_visible(self, batch: "Batch") -> Int[Array, " tokens"]:
        """The last slot that each row of a step sees."""
        if self.mask == "causal":
            return batch.slots
        if self.mask == "spans":
            return batch.last_visible
        last = batch.lengths[batch.owners] - 1
        if self.window is not None:
            origin = self.first_visible(batch.slots) if self.aligned_window else batch.slots
            last = jnp.minimum(last, origin + self.window - 1)
        return jnp.where(batch.is_live, last, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Which rows of a packed step belong to which sequence, and where each stands in it.

    Sequence `s` owns rows `offsets[s]` up to `offsets[s + 1]`, and they are the last of its `lengths[s]` tokens. Rows
    from `offsets[-1]` on are padding, as are sequences with no rows. When `decoding`, row `s` is sequence `s`.
    For causal text, `slots`, `last_visible` and `positions` are equal.
    """

    offsets: Int[Array, " bounds"]
    lengths: Int[Array, " sequences"]
    owners: Int[Array, " tokens"]
    """The sequence that each row belongs to."""
    slots: Int[Array, " tokens"]
    """Where each row is cached, counted from the start of its sequence."""
    last_visible: Int[Array, " tokens"]
    """The last slot that each row attends to. It never decreases along a sequence, and is below its length."""
    positions: Int[Array, " tokens"]
    """What the position scheme is told. No kernel reads it."""
    decoding: bool = dataclasses.field(metadata={"static": True})
    cache_only: bool = dataclasses.field(default=False, metadata={"static": True})
    """Attention runs only to store its keys and values, so its results need not mean anything."""

    @classmethod
    def of(
        cls, offsets: Int[Array, " bounds"], lengths: Int[Array, " sequences"], tokens: int, decoding: bool
    ) -> "Batch":
        """A batch of causal text."""
        rows = jnp.arange(tokens, dtype=jnp.int32)
        if decoding:
            owners, slots = rows, lengths - 1
        else:
            owners = jnp.sum(rows[:, None] >= offsets[None, 1:-1], axis=1, dtype=jnp.int32)
            slots = lengths[owners] - (offsets[owners + 1] - rows)
        slots = jnp.where(rows < offsets[-1], slots, 0)
        return cls(offsets, lengths, owners, slots, last_visible=slots, positions=slots, decoding=decoding)

    @property
    def live(self) -> Int[Array, ""]:
        """How many rows are not padding."""
        return self.offsets[-1]

    @property
    def is_live(self) -> Bool[Array, " tokens"]:
        return jnp.arange(self.slots.size) < self.live
