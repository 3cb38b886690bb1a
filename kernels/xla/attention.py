"""Paged attention in plain XLA: an online softmax over blocks of pages, so that scratch does not grow with context."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tomlm.kernels.operands import AttentionShape, Batch, Pool
from tomlm.kernels.xla.blocks import for_each_block, set_rows
from tomlm.kernels.xla.linear import contract

QUERY_BLOCK, KEY_BLOCK = 128, 256
MASKED = -1e30  # Finite, so that a block with no visible key makes no NaN.


def page_shapes(shape: AttentionShape, page_size: int, platform: str = "cpu") -> tuple[jax.ShapeDtypeStruct, ...]:
    """Each token's key then its value, and for int8 a scale for each of the two."""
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
    pages, page_size = pool[0].shape[:2]
    page = table[batch.owners, batch.positions // page_size % table.shape[1]]
    page, slot = jnp.where(batch.is_live, page, pages), batch.positions % page_size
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
    slopes: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads value_dim"]:
    def attend(queries: Array, positions: Array, pages: Array) -> Array:
        return _attend(shape, queries, positions, pool, pages, sinks, slopes)

    if batch.decoding:
        out = jax.vmap(attend)(queries[:, None], batch.positions[:, None], table)[:, 0]
        return jnp.where(batch.is_live[:, None, None], out, 0).astype(queries.dtype)

    def visit(sequence: Int[Array, ""], rows: Int[Array, " size"], inside: Bool[Array, " size"], out: Array) -> Array:
        return set_rows(out, rows, inside, attend(queries[rows], batch.positions[rows], table[sequence]))

    out = jnp.zeros((*queries.shape[:2], shape.value_dim), queries.dtype)
    return for_each_block(batch.offsets, min(QUERY_BLOCK, queries.shape[0]), visit, out)


def _attend(
    shape: AttentionShape,
    queries: Float[Array, "rows heads key_dim"],
    positions: Int[Array, " rows"],
    pool: Pool,
    pages: Int[Array, " width"],
    sinks: Float[Array, " heads"] | None,
    slopes: Float[Array, " heads"] | None,
) -> Float[Array, "rows heads value_dim"]:
    """Attention for rows of one sequence, in rising order of position."""
    rows, page_size = queries.shape[0], pool[0].shape[1]
    block_pages = min(max(KEY_BLOCK // page_size, 1), pages.size)
    block = block_pages * page_size
    grouped = queries.reshape(rows, shape.kv_heads, -1, shape.key_dim)
    firsts = shape.first_visible(positions)
    per_head = (1, shape.kv_heads, -1)

    def visit(index: Int[Array, ""], carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, top, total = carry
        chosen = pages[(index * block_pages + jnp.arange(block_pages)) % pages.size]
        entries = _decode(shape, [array[chosen].reshape(block, shape.kv_heads, -1) for array in pool])
        at = index * block + jnp.arange(block)
        # Unused slots may hold NaN, which a zero weight would not cancel.
        used = (at >= firsts[0]) & (at <= positions[-1])
        entries = jnp.where(used[:, None, None], entries, 0).astype(queries.dtype)
        values = entries[..., : shape.value_dim] if shape.latent else entries[..., shape.key_dim :]

        scores = contract("rhgd,khd->rhgk", grouped, entries[..., : shape.key_dim]) * shape.scale
        if shape.cap is not None:
            scores = shape.cap * jnp.tanh(scores / shape.cap)
        ahead = (at[None, :] - positions[:, None])[:, None, None, :]
        if slopes is not None:
            scores += slopes.reshape(*per_head, 1) * ahead
        visible = (ahead <= 0) & (at[None, :] >= firsts[:, None])[:, None, None, :]
        new_top = jnp.maximum(top, jnp.where(visible, scores, MASKED).max(-1))
        weights, decay = jnp.where(visible, jnp.exp(scores - new_top[..., None]), 0), jnp.exp(top - new_top)
        mixed = mixed * decay[..., None] + contract("rhgk,khd->rhgd", weights.astype(values.dtype), values)
        return mixed, new_top, total * decay + weights.sum(-1)

    zeros = jnp.zeros(grouped.shape[:-1], jnp.float32)
    top, total = (zeros + MASKED, zeros) if sinks is None else (zeros + sinks.reshape(per_head), zeros + 1)
    start = (jnp.zeros((*zeros.shape, shape.value_dim), jnp.float32), top, total)
    mixed, _, total = jax.lax.fori_loop(firsts[0] // block, positions[-1] // block + 1, visit, start)
    out: Array = (mixed / total[..., None]).reshape(rows, shape.heads, shape.value_dim)
    return out


def _encode(shape: AttentionShape, parts: list[Array]) -> Pool:
    if shape.cache_dtype == "int8":
        scales = [jnp.maximum(jnp.abs(part).max(-1, keepdims=True).astype(jnp.float32), 1e-30) / 127 for part in parts]
        codes = [jnp.round(part.astype(jnp.float32) / scale) for part, scale in zip(parts, scales, strict=True)]
        return jnp.concatenate(codes, -1).astype(jnp.int8), jnp.concatenate(scales, -1)
    return (jnp.concatenate(parts, -1).astype(shape.cache_dtype),)


def _decode(shape: AttentionShape, stored: list[Array]) -> Array:
    if shape.cache_dtype == "int8":
        codes, scales = stored
        is_key = (jnp.arange(codes.shape[-1]) < shape.key_dim)[None, None, :]
        return codes.astype(jnp.float32) * jnp.where(is_key, scales[..., :1], scales[..., -1:])
    return stored[0].view(shape.cache_dtype)
