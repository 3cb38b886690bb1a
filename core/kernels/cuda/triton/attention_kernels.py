"""The Triton code of paged attention: one kernel attends to each split of the keys, and a second merges the splits.

`attention.read` says what the pointers point to. A pointer is `None` where the layer has no use for it. Scores are kept
in base 2, because the hardware's exponential is `exp2`.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

from tomlm.core.kernels.xla import attention as twin

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

LOG2_E = tl.constexpr(math.log2(math.e))
MASKED = tl.constexpr(twin.MASKED)
WORK_FIELDS = tl.constexpr(6)


@triton.jit
def paged_attention(
    queries: Pointer,
    entries: Pointer,
    scales: Pointer,
    table: Pointer,
    table_width: Scalar,
    work: Pointer,
    first_visible: Pointer,
    last_visible: Pointer,
    slots: Pointer,
    position_bias: Pointer,
    first_partial: Pointer,
    partials: Pointer,
    log_sums: Pointer,
    shape: tl.constexpr,
    blocks: tl.constexpr,
    page_size: tl.constexpr,
) -> None:
    """A program takes one fold of heads (axis 0) and one split (axis 1), and does nothing if the split is empty."""
    # Later tokens see more keys. Starting with them leaves the short splits to fill the gaps at the end.
    work += (tl.num_programs(1) - 1 - tl.program_id(1)) * WORK_FIELDS
    sequence, first_token, tokens = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    start, stop, turn = tl.load(work + 3), tl.load(work + 4), tl.load(work + 5)

    cache = (entries, scales, table + sequence * table_width, table_width)
    masks = (first_visible, last_visible, slots, position_bias)
    results = (first_partial, partials, log_sums)
    split = (first_token, tokens, start, stop, turn)
    if start < stop:
        # The decoding rows of a mixed step would leave most of a full tile's arithmetic idle.
        if blocks.rows > blocks.fewest_rows and tokens * blocks.fold > blocks.fewest_rows:
            _attend(queries, cache, masks, results, split, shape, blocks, page_size, blocks.rows)
        else:
            _attend(queries, cache, masks, results, split, shape, blocks, page_size, blocks.fewest_rows)


@triton.jit
def _attend(
    queries: Pointer,
    cache: tl.tuple,
    masks: tl.tuple,
    results: tl.tuple,
    split: tl.tuple,
    shape: tl.constexpr,
    blocks: tl.constexpr,
    page_size: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """Runs an online softmax over the split's keys, and stores its result and the logarithm of its sum."""
    entries, scales, pages, table_width = cache
    first_visible, last_visible, slots, position_bias = masks
    first_partial, partials, log_sums = results
    first_token, tokens, start, stop, turn = split

    # Each row is one head of one token.
    group: tl.constexpr = shape.heads // shape.kv_heads
    kv_head, fold = tl.program_id(0) // blocks.folds, tl.program_id(0) % blocks.folds
    row = tl.arange(0, rows)
    head_in_group = fold * blocks.fold + row % blocks.fold
    is_real = (row // blocks.fold < tokens) & (head_in_group < group)
    token, head = first_token + row // blocks.fold, kv_head * group + head_in_group

    query = queries + (token.to(tl.int64) * shape.heads + head) * shape.key_dim
    query_front = _load_rows(query, is_real, blocks.front, shape.key_dim)
    if blocks.back:
        query_back = _load_rows(query + blocks.front, is_real, blocks.back, shape.key_dim - blocks.front)
    last = tl.load(last_visible + token, mask=is_real, other=0)
    partial = (tl.load(first_partial + token, mask=is_real, other=0) + turn) * shape.heads + head
    if shape.window is not None:
        first = tl.load(first_visible + token, mask=is_real, other=0)
    if shape.alibi:
        slope = tl.load(position_bias + head, mask=is_real, other=0.0).to(tl.float32) * LOG2_E
    if position_bias is not None:
        own_slot = tl.load(slots + token, mask=is_real, other=0)

    mixed = tl.zeros((rows, blocks.values), tl.float32)
    top, total = tl.full((rows,), MASKED, tl.float32), tl.zeros((rows,), tl.float32)
    first_origin = start - start % blocks.keys
    page = _page_of(pages, table_width, first_origin, page_size)
    for origin in range(first_origin, stop, blocks.keys):
        slot, is_used, stored = _key_block(page, origin, start, stop, blocks.keys, page_size)
        # The next page is looked up a step early, so that the pipeline's stages all go to the keys and values.
        page = _page_of(pages, table_width, origin + blocks.keys, page_size)
        stored = stored * shape.kv_heads + kv_head
        key = entries + stored * (shape.key_dim if shape.latent else shape.key_dim + shape.value_dim)

        key_front = _widen(_load_rows(key, is_used, blocks.front, shape.key_dim))
        products = tl.dot(query_front, key_front.T)
        if blocks.back:
            key_back = _widen(_load_rows(key + blocks.front, is_used, blocks.back, shape.key_dim - blocks.front))
            products = tl.dot(query_back, key_back.T, products)
        if scales is not None:  # The 8-bit codes are exact in bfloat16, so their scales can wait until now.
            scale = scales + stored * (1 if shape.latent else 2)
            key_scale = tl.load(scale, mask=is_used, other=0.0)
            products *= key_scale[None, :]

        scores = _scale(products, shape)
        if shape.alibi:
            scores += slope[:, None] * (slot[None, :] - own_slot[:, None]).to(tl.float32)
        if shape.bias_reach is not None:
            reach: tl.constexpr = shape.bias_reach
            distance = tl.minimum(tl.maximum(slot[None, :] - own_slot[:, None], -reach), reach)
            own_bias = position_bias + tl.where(is_real, head, 0) * (2 * reach + 1) + reach
            scores += tl.load(own_bias[:, None] + distance) * LOG2_E
        is_visible = slot[None, :] <= last[:, None]
        if shape.window is not None:
            is_visible &= slot[None, :] >= first[:, None]
        scores = tl.where(is_visible, scores, MASKED)

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        if scales is not None:
            value_scale = key_scale if shape.latent else tl.load(scale + 1, mask=is_used, other=0.0)
            weights *= value_scale[None, :]
        if shape.latent:
            values = key_front
        else:
            values = _widen(_load_rows(key + shape.key_dim, is_used, blocks.values, shape.value_dim))
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])

    # A row that sees none of these keys keeps a log-sum near MASKED, and so counts for nothing in the merge.
    tl.store(log_sums + partial, top + tl.log2(total), mask=is_real)
    column = tl.arange(0, blocks.values)[None, :]
    target = partials + partial.to(tl.int64)[:, None] * shape.value_dim + column
    tl.store(target, mixed * (1 / total)[:, None], mask=is_real[:, None] & (column < shape.value_dim))


@triton.jit
def _page_of(pages: Pointer, table_width: Scalar, slot: Scalar, page_size: tl.constexpr) -> Scalar:
    """Looks up the page that holds a slot of the sequence. A ring is a table that is too short, and wraps round."""
    return tl.load(pages + slot // page_size % table_width)


@triton.jit
def _key_block(
    page: Scalar, origin: Scalar, start: Scalar, stop: Scalar, size: tl.constexpr, page_size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Chooses the keys of one step: their slots in the sequence, which of them to read, and their places in the pool.

    Slots outside `start:stop` are not read. They may hold NaN, which a weight of zero would not cancel.
    """
    slot = origin + tl.arange(0, size)
    stored = page.to(tl.int64) * page_size + origin % page_size + tl.arange(0, size)
    return slot, (slot >= start) & (slot < stop), stored


@triton.jit
def _load_rows(starts: tl.tensor, is_wanted: tl.tensor, width: tl.constexpr, length: tl.constexpr) -> tl.tensor:
    """Loads `width` elements from each start, with zeros from `length` on and in the rows that are not wanted."""
    column = tl.arange(0, width)[None, :]
    return tl.load(starts[:, None] + column, mask=is_wanted[:, None] & (column < length), other=0)


@triton.jit
def _widen(entries: tl.tensor) -> tl.tensor:
    """Turns 8-bit codes into bfloat16, four at a time, without the hardware's slow conversion.

    Under a high byte of 0x43, a code's low seven bits read as 128 more than they are, and its sign bit alone reads as
    128 or 256. The code is the difference.
    """
    if entries.dtype == tl.int8:
        entries = tl.inline_asm_elementwise(
            """{
            .reg .b32 pair<2>, low<2>, sign<2>, minus_one;
            mov.b32 minus_one, 0xbf80bf80;
            prmt.b32 pair0, $2, 0x43, 0x4140;
            prmt.b32 pair1, $2, 0x43, 0x4342;
            and.b32 low0, pair0, 0xff7fff7f;
            and.b32 low1, pair1, 0xff7fff7f;
            and.b32 sign0, pair0, 0xff80ff80;
            and.b32 sign1, pair1, 0xff80ff80;
            fma.rn.bf16x2 $0, sign0, minus_one, low0;
            fma.rn.bf16x2 $1, sign1, minus_one, low1;
            }""",
            "=r,=r,r",
            [entries],
            tl.bfloat16,
            is_pure=False,  # Triton would move a pure one to where every warp repeats it for the whole block.
            pack=4,
        )
    return entries


@triton.jit
def _scale(products: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Turns the products of queries and keys into scores."""
    if shape.cap is None:
        scores = products * (shape.scale * LOG2_E)
    else:  # The hardware's tanh has only 11 bits, which the cap would magnify.
        tanh = 1 - 2 / (tl.exp2(products * (2 * LOG2_E * shape.scale / shape.cap)) + 1)
        scores = tanh * (shape.cap * LOG2_E)
    return scores


@triton.jit
def merge_splits(
    partials: Pointer,
    log_sums: Pointer,
    first_partial: Pointer,
    partial_counts: Pointer,
    sinks: Pointer,
    out: Pointer,
    shape: tl.constexpr,
    splits_at_once: tl.constexpr,
    heads_at_once: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A program takes one token (axis 0) and some heads (axis 1), and weighs the splits' results by their sums.

    A sink is one more split, whose result is zero. A head with no sink has one at MASKED, so padding comes out as zero.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * heads_at_once + tl.arange(0, heads_at_once)
    column = tl.arange(0, columns)
    is_head, is_column = head < shape.heads, column < shape.value_dim
    first, count = tl.load(first_partial + token).to(tl.int64), tl.load(partial_counts + token)

    if shape.sinks:
        top = tl.load(sinks + head, mask=is_head, other=0.0).to(tl.float32) * LOG2_E
    else:
        top = tl.full((heads_at_once,), MASKED, tl.float32)
    mixed, total = tl.zeros((heads_at_once, columns), tl.float32), tl.full((heads_at_once,), 1, tl.float32)
    for origin in range(0, count, splits_at_once):
        turn = origin + tl.arange(0, splits_at_once)[:, None]
        partial, is_real = (first + turn) * shape.heads + head[None, :], (turn < count) & is_head[None, :]
        log_sum = tl.load(log_sums + partial, mask=is_real, other=MASKED)
        source = partials + partial[:, :, None] * shape.value_dim + column[None, None, :]
        results = tl.load(source, mask=is_real[:, :, None] & is_column[None, None, :], other=0.0)

        new_top = tl.maximum(top, tl.max(log_sum, 0))
        weights, decay = tl.exp2(log_sum - new_top[None, :]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 0)
        mixed = mixed * decay[:, None] + tl.sum(weights[:, :, None] * results.to(tl.float32), 0)

    target = out + (token * shape.heads + head[:, None]) * shape.value_dim + column[None, :]
    tl.store(target, mixed * (1 / total)[:, None], mask=is_head[:, None] & is_column[None, :])
