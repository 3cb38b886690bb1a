"""The Mosaic kernel of paged attention: an online softmax over the pages of one split, with TMA loads and `wgmma`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tomlm.core.kernels.cuda.mosaic import warpgroup
from tomlm.core.kernels.cuda.mosaic.warpgroup import ROWS, SHARED_BYTES, Ref, largest_divisor, multiply_add, spread
from tomlm.core.kernels.operands import AttentionShape
from tomlm.core.kernels.xla.attention import MASKED

PAGE = 64
LOG2_E = math.log2(math.e)
MAX_STAGES = 4
MAX_VALUE_COLUMNS = 256
"""A wider sum does not fit in a warpgroup's registers, so several blocks each take a part of the values."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionOperands:
    """The kernel's inputs: arrays outside it, and references to global memory inside it."""

    queries: Ref
    """[tiles, head_blocks, rows, key_dim], where a head block is the heads that one block takes."""
    entries: Ref
    """[pages * PAGE, kv_heads * width]: the pool, with each head's key before its value."""
    table: Ref
    """[sequences, table_width]"""
    splits: Ref
    """[splits, 4]: each split's tile, its sequence, and the start and the stop of its keys."""
    row_slots: Ref
    """[tiles, 3, ROWS]: for each row, the start and the stop of the keys that it sees, and its own slot."""
    slopes: Ref | None
    """[head_blocks, ROWS]"""


def value_parts(shape: AttentionShape) -> int:
    """Returns how many blocks share out a head's values."""
    return shape.value_dim // _value_columns(shape)


def page_bytes(shape: AttentionShape) -> int:
    """Returns the shared memory that one stage of the pipeline takes."""
    value_columns = 0 if shape.latent else _value_columns(shape)
    return PAGE * (shape.key_dim + value_columns) * 2


def query_bytes(shape: AttentionShape) -> int:
    return ROWS * shape.key_dim * 2


def launch(shape: AttentionShape, operands: AttentionOperands) -> tuple[Array, Array]:
    """Returns each split's output, and the log of the sum that it was divided by. An empty split writes neither."""
    splits = operands.splits.shape[0]
    _, head_blocks, rows, _ = operands.queries.shape
    stages = min(max((SHARED_BYTES - query_bytes(shape)) // page_bytes(shape), 2), MAX_STAGES)

    def kernel(operands: AttentionOperands, *refs: Ref) -> None:
        tile, sequence, start, stop = (operands.splits[lax.axis_index("split"), index] for index in range(4))

        @pl.when(start < stop)
        def attend() -> None:
            _attend(shape, tile, sequence, start, stop, operands, *refs)

    outputs, log_sums = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((splits, head_blocks, rows, shape.value_dim), jnp.bfloat16),
            jax.ShapeDtypeStruct((splits, head_blocks, ROWS), jnp.float32),
        ),
        scratch_types=(
            warpgroup.shared((ROWS, shape.key_dim), jnp.bfloat16),
            warpgroup.shared((stages, PAGE, shape.key_dim), jnp.bfloat16),
            None if shape.latent else warpgroup.shared((stages, PAGE, _value_columns(shape)), jnp.bfloat16),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=1 if shape.latent else 2, num_barriers=stages),
        ),
        # Blocks that read the same pages are neighbours, and so meet in the L2 cache.
        grid=(splits, head_blocks * value_parts(shape)),
        grid_names=("split", "heads_and_part"),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(operands)
    return outputs, log_sums


def _attend(
    shape: AttentionShape,
    tile: Array,
    sequence: Array,
    start: Array,
    stop: Array,
    operands: AttentionOperands,
    outputs: Ref,
    log_sums: Ref,
    queries: Ref,
    keys: Ref,
    values: Ref | None,
    queries_arrived: Ref,
    pages_arrived: Ref,
) -> None:
    """Does one block's work. The references up to `log_sums` are in global memory, and the rest are shared."""
    _, head_blocks, rows, _ = operands.queries.shape
    columns = _value_columns(shape)
    split, heads_and_part = lax.axis_index("split"), lax.axis_index("heads_and_part")
    head_block, part = lax.div(heads_and_part, value_parts(shape)), lax.rem(heads_and_part, value_parts(shape))
    kv_head = lax.div(head_block, head_blocks // shape.kv_heads)
    key_column = kv_head * (operands.entries.shape[1] // shape.kv_heads)
    plgpu.copy_gmem_to_smem(operands.queries.at[tile, head_block], queries.at[:rows], queries_arrived)

    first_page = lax.div(start, PAGE)
    row_starts, row_stops, own_slots = (warpgroup.load(operands.row_slots.at[tile, index]) for index in range(3))
    slopes = None if operands.slopes is None else warpgroup.load(operands.slopes.at[head_block])

    def fetch(step: Array, stage: Array) -> None:
        page = operands.table[sequence, lax.rem(first_page + step, operands.table.shape[1])]
        slots = pl.ds(page * PAGE, PAGE)
        source = operands.entries.at[slots, pl.ds(key_column, shape.key_dim)]
        plgpu.copy_gmem_to_smem(source, keys.at[stage], pages_arrived.at[stage])
        if values is not None:
            source = operands.entries.at[slots, pl.ds(key_column + shape.key_dim + part * columns, columns)]
            plgpu.copy_gmem_to_smem(source, values.at[stage], pages_arrived.at[stage])

    def visit(step: Array, stage: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        output, row_max, row_sum = carry
        page_start = (first_page + step) * PAGE
        page_values = keys.at[stage, :, pl.ds(part * columns, columns)] if values is None else values.at[stage]

        @pl.when((page_start < start) | (page_start + PAGE > stop))
        def clear_unseen_values() -> None:
            _clear_outside(page_values, start - page_start, stop - page_start)

        products = multiply_add(warpgroup.full((ROWS, PAGE), 0), queries, keys.at[stage].transpose((1, 0)))
        scores = _scores(shape, products)
        key = warpgroup.iota((ROWS, PAGE), 1)
        if slopes is not None:
            distance = key - spread(own_slots - page_start, PAGE)
            scores += spread(slopes * LOG2_E, PAGE) * distance.astype(jnp.float32)
        is_visible = (key < spread(row_stops - page_start, PAGE)) & (key >= spread(row_starts - page_start, PAGE))
        scores = jnp.where(is_visible, scores, MASKED)

        new_max = jnp.maximum(row_max, scores.max(1))
        weights, decay = jnp.exp2(scores - spread(new_max, PAGE)), jnp.exp2(row_max - new_max)
        row_sum = row_sum * decay + weights.sum(1)
        output = multiply_add(output * spread(decay, columns), weights.astype(jnp.bfloat16), page_values)
        return output, new_max, row_sum

    # A row that sees no key keeps a log-sum near MASKED, and so counts for nothing when the splits are merged.
    empty = warpgroup.full((ROWS, columns), 0), warpgroup.full((ROWS,), MASKED), warpgroup.full((ROWS,), 1)
    plgpu.barrier_wait(queries_arrived)
    steps = lax.div(stop + PAGE - 1, PAGE) - first_page
    output, row_max, row_sum = warpgroup.pipeline(steps, pages_arrived, fetch, visit, empty)

    @pl.when(part == 0)
    def store_log_sums() -> None:
        log_sums[split, head_block] = (row_max + jnp.log2(row_sum)) / LOG2_E

    # The queries are no longer needed, so the output leaves through their shared memory.
    queries[:, :columns] = (output * spread(1 / row_sum, columns)).astype(jnp.bfloat16)
    plgpu.commit_smem()
    for row in range(0, rows, 8):  # A copy's source must be contiguous, and eight rows are.
        target = outputs.at[split, head_block, row : row + 8, pl.ds(part * columns, columns)]
        plgpu.copy_smem_to_gmem(queries.at[row : row + 8, :columns], target)
    plgpu.wait_smem_to_gmem(0)


def _scores(shape: AttentionShape, products: Array) -> Array:
    """Scales and caps the products of queries and keys. The scores are in base 2."""
    if shape.cap is None:
        return products * (shape.scale * LOG2_E)
    # The hardware's tanh has only 11 bits, which the cap would magnify.
    tanh = 1 - 2 / (jnp.exp2(products * (2 * LOG2_E * shape.scale / shape.cap)) + 1)
    return tanh * (shape.cap * LOG2_E)


def _clear_outside(page: Ref, start: Array, stop: Array) -> None:
    """Zeroes the slots outside `start:stop`. They may hold NaN, which a zero weight would not cancel."""
    slot = warpgroup.iota((PAGE, 64), 0)
    for column in range(0, page.shape[1], 64):
        piece = page.at[:, column : column + 64]
        piece[...] = jnp.where((slot >= start) & (slot < stop), piece[...], 0)
    plgpu.commit_smem()


def _value_columns(shape: AttentionShape) -> int:
    return 64 * largest_divisor(shape.value_dim // 64, at_most=MAX_VALUE_COLUMNS // 64)
