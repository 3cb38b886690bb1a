"""Paged attention in plain XLA: an online softmax over blocks of pages, so that scratch does not grow with context."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.xla.blocks import for_each_block, set_rows
from tomlm.core.kernels.xla.linear import contract
from tomlm.core.kernels.xla.loops import loop

QUERY_BLOCK, BLOCK_PAGES = 128, 16
MASKED = -1e30  # Finite, so that a block with no visible key makes no NaN.

Sums = tuple[Array, Array, Array]
"""An online softmax so far: the weighted values, the top score, and the sum of the weights."""


def page_shapes(shape: AttentionShape, page_size: int, platform: str) -> tuple[jax.ShapeDtypeStruct, ...]:
    """A page holds each token's key and then its value, and for int8 a scale for each of the two."""
    parts = 1 if shape.latent else 2
    width = shape.key_dim + (0 if shape.latent else shape.value_dim)
    # XLA:CPU rewrites the whole pool to scatter into bfloat16, so the bits are kept as integers.
    stored = "uint16" if (shape.cache_dtype, platform) == ("bfloat16", "cpu") else shape.cache_dtype
    entries = jax.ShapeDtypeStruct((page_size, shape.kv_heads, width), stored)
    scales = jax.ShapeDtypeStruct((page_size, shape.kv_heads, parts), jnp.float32)
    return (entries, scales) if stored == "int8" else (entries,)


def write(
    shape: AttentionShape,
    keys: Float[Array, "tokens kv_heads key_dim"],
    values: Float[Array, "tokens kv_heads value_dim"] | None,
    pool: Pool,
    table: Int[Array, "sequences width"],
    batch: Batch,
) -> Pool:
    """Store each live row's key and value in its slot."""
    pages, page_size = pool[0].shape[:2]
    page = table[batch.owners, batch.slots // page_size % table.shape[1]]
    page, slot = jnp.where(batch.is_live, page, pages), batch.slots % page_size
    stored = _encode(shape, [keys] if values is None else [keys, values])
    return tuple(
        array.at[page, slot].set(new.view(array.dtype), mode="drop") for array, new in zip(pool, stored, strict=True)
    )


def read(
    shape: AttentionShape,
    queries: Float[Array, "tokens heads key_dim"],
    pool: Pool,
    table: Int[Array, "sequences width"],
    batch: Batch,
    sinks: Float[Array, " heads"] | None,
    position_bias: PositionBias | None,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend to what the pool holds. `Kernels.attend` gives the meaning of the arguments."""
    grouped = queries.reshape(queries.shape[0], shape.kv_heads, -1, shape.key_dim)
    if batch.decoding:
        decoded = _read_by_page(shape, grouped, batch.slots, batch.is_live, pool, table, sinks, position_bias)
        return decoded.astype(queries.dtype)

    def visit(sequence: Int[Array, ""], rows: Int[Array, " size"], inside: Bool[Array, " size"], out: Array) -> Array:
        slots, last_visible = batch.slots[rows], batch.last_visible[rows]
        attended = _read_sequence(
            shape, grouped[rows], slots, last_visible, pool, table[sequence], sinks, position_bias
        )
        return set_rows(out, rows, inside, attended)

    # The sequences that have one row in this step decode together, and the loop takes the rest.
    rows, is_single = batch.offsets[1:] - 1, jnp.diff(batch.offsets) == 1
    decoded = _read_by_page(shape, grouped[rows], batch.slots[rows], is_single, pool, table, sinks, position_bias)
    out = set_rows(jnp.zeros((*queries.shape[:2], shape.value_dim), queries.dtype), rows, is_single, decoded)
    return for_each_block(batch.offsets, len(queries), min(QUERY_BLOCK, len(queries)), visit, out, shortest=2)


def _read_sequence(
    shape: AttentionShape,
    queries: Float[Array, "rows kv_heads group key_dim"],
    slots: Int[Array, " rows"],
    last_visible: Int[Array, " rows"],
    pool: Pool,
    pages: Int[Array, " width"],
    sinks: Float[Array, " heads"] | None,
    position_bias: PositionBias | None,
) -> Float[Array, "rows heads value_dim"]:
    """Attention for consecutive rows of one sequence."""
    block_pages = min(BLOCK_PAGES, pages.size)
    block = block_pages * pool[0].shape[1]
    firsts = shape.first_visible(slots)

    def visit(index: Int[Array, ""], sums: Sums) -> Sums:
        mixed, top, total = sums
        chosen = pages[(index * block_pages + jnp.arange(block_pages)) % pages.size]
        at = index * block + jnp.arange(block)
        stored = [array[chosen].reshape(block, shape.kv_heads, -1) for array in pool]
        keys, values = _decode(shape, stored, (at >= firsts[0]) & (at <= last_visible[-1]), queries.dtype)
        ahead = at[None, :] - slots[:, None]
        visible = (at[None, :] <= last_visible[:, None]) & (at[None, :] >= firsts[:, None])
        scores = _scores(shape, contract("rhgd,khd->rhgk", queries, keys), ahead, visible, position_bias)
        new_top = running_max(top, scores.max(-1))
        weights, decay = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        mixed = mixed * decay[..., None] + contract("rhgk,khd->rhgd", weights.astype(values.dtype), values)
        return mixed, new_top, total * decay + weights.sum(-1)

    blocks = firsts[0] // block, last_visible[-1] // block + 1, -(-pages.size // block_pages)
    return _accumulate(shape, slots.size, sinks, *blocks, visit)


def _read_by_page(
    shape: AttentionShape,
    queries: Float[Array, "rows kv_heads group key_dim"],
    slots: Int[Array, " rows"],
    is_live: Bool[Array, " rows"],
    pool: Pool,
    table: Int[Array, "rows width"],
    sinks: Float[Array, " heads"] | None,
    position_bias: PositionBias | None,
) -> Float[Array, "rows heads value_dim"]:
    """Attention for the last token of each sequence.

    The pages that any row sees form one list, so short sequences do not pay for a long one.
    """
    rows, page_size = queries.shape[0], pool[0].shape[1]
    block_pages = min(page_size, table.size)  # A GPU has larger pages than a CPU, and needs more of them to be busy.
    firsts = shape.first_visible(slots)
    counts = jnp.where(is_live, slots // page_size - firsts // page_size + 1, 0)
    ends = jnp.cumsum(counts)

    def visit(index: Int[Array, ""], sums: Sums) -> Sums:
        mixed, top, total = sums
        listed = index * block_pages + jnp.arange(block_pages)
        owners = jnp.sum(listed[:, None] >= ends[None, :-1], axis=1)
        pages = listed + (firsts // page_size - ends + counts)[owners]
        at = pages[:, None] * page_size + jnp.arange(page_size)[None, :]
        ahead = at - slots[owners, None]
        visible = (ahead <= 0) & (at >= firsts[owners, None]) & (listed < ends[-1])[:, None]
        stored = [array[table[owners, pages % table.shape[1]]] for array in pool]
        keys, values = _decode(shape, stored, visible, queries.dtype)
        scores = _scores(shape, contract("phgd,pkhd->phgk", queries[owners], keys), ahead, visible, position_bias)

        def by_row(of_pages: Array, otherwise: float) -> Array:
            is_own = jnp.arange(rows)[:, None] == owners[None, :]
            return jnp.where(is_own.reshape(*is_own.shape, *[1] * (of_pages.ndim - 1)), of_pages[None], otherwise)

        new_top = running_max(top, by_row(scores.max(-1), MASKED).max(1))
        weights, decay = jnp.exp(scores - new_top[owners][..., None]), jnp.exp(top - new_top)
        products = contract("phgk,pkhd->phgd", weights.astype(values.dtype), values)
        mixed = mixed * decay[..., None] + by_row(products, 0.0).sum(1)
        return mixed, new_top, total * decay + by_row(weights.sum(-1), 0.0).sum(1)

    return _accumulate(shape, rows, sinks, 0, -(-ends[-1] // block_pages), -(-table.size // block_pages), visit)


def running_max(top: Float[Array, "*rows"], largest: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    """The softmax's running maximum, which cancels in the result and so needs no gradient.

    The gradient of `max` looks for the score that equals it. It is NaN if XLA recomputes the scores a bit differently.
    """
    return jax.lax.stop_gradient(jnp.maximum(top, largest))


def _accumulate(
    shape: AttentionShape,
    rows: int,
    sinks: Float[Array, " heads"] | None,
    start: Int[Array, ""] | int,
    stop: Int[Array, ""],
    most: int,
    visit: Callable[[Array, Sums], Sums],
) -> Float[Array, "rows heads value_dim"]:
    """The softmax starts from a sink. A head that has none gets one at MASKED, which its first real score erases."""
    zeros = jnp.zeros((rows, shape.kv_heads, shape.heads // shape.kv_heads), jnp.float32)
    top = zeros + (MASKED if sinks is None else sinks.reshape(1, shape.kv_heads, -1))
    mixed, _, total = loop(start, stop, most, visit, (jnp.zeros((*top.shape, shape.value_dim)), top, zeros + 1))
    out: Array = (mixed / total[..., None]).reshape(rows, shape.heads, shape.value_dim)
    return out


def _scores(
    shape: AttentionShape,
    products: Float[Array, "rows kv_heads group keys"],
    ahead: Int[Array, "rows keys"],
    visible: Bool[Array, "rows keys"],
    position_bias: PositionBias | None,
) -> Float[Array, "rows kv_heads group keys"]:
    scores = products * shape.scale
    if shape.cap is not None:
        scores = shape.cap * jnp.tanh(scores / shape.cap)
    if position_bias is not None and shape.bias_reach is not None:
        by_key = position_bias.T[jnp.clip(ahead, -shape.bias_reach, shape.bias_reach) + shape.bias_reach]
        scores += by_key.swapaxes(1, 2).reshape(scores.shape)
    elif position_bias is not None:
        scores += position_bias.reshape(1, shape.kv_heads, -1, 1) * ahead[:, None, None, :].astype(jnp.float32)
    return jnp.where(visible[:, None, None, :], scores, MASKED)


def _encode(shape: AttentionShape, parts: list[Array]) -> Pool:
    if shape.cache_dtype == "int8":
        scales = [jnp.maximum(jnp.abs(part).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / 127 for part in parts]
        codes = [jnp.round(part.astype(jnp.float32) / scale) for part, scale in zip(parts, scales, strict=True)]
        return jnp.concatenate(codes, -1).astype(jnp.int8), jnp.concatenate(scales, -1)
    return (jnp.concatenate(parts, -1).astype(shape.cache_dtype),)


def _decode(shape: AttentionShape, stored: list[Array], used: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Keys and values. Unused slots become zeros, since they may hold NaN, which a zero weight would not cancel."""
    if shape.cache_dtype == "int8":
        codes, scales = stored
        is_key = jnp.broadcast_to(jnp.arange(codes.shape[-1]) < shape.key_dim, codes.shape)
        entries = codes.astype(jnp.float32) * jnp.where(is_key, scales[..., :1], scales[..., -1:])
    else:
        entries = stored[0].view(shape.cache_dtype)
    entries = jnp.where(used[..., None, None], entries, 0).astype(dtype)
    values = entries[..., : shape.value_dim] if shape.latent else entries[..., shape.key_dim :]
    return entries[..., : shape.key_dim], values
