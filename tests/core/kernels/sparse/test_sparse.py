"""Selection and sparse reads against their definitions in NumPy, in tiles so small that every loop turns."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.kernels.cpu import sparse as cpu_sparse
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.sparse.attention import PagedAttention
from tomlm.core.kernels.sparse.pages import PagedRows, RowFormat, closing_tokens
from tomlm.core.kernels.sparse.selection import Indexer, KeyChoice, Shortlist, select_keys
from tomlm.core.kernels.sparse.tiles import PairTiling

PAGE, KV_HEADS, GROUP, DIM = 16, 2, 18, 21
TILING = PairTiling(shared_rows=4, separate_rows=2, scored_keys=6, read_keys=3)
LENGTHS = [31, 9, 20, 1, 14]
NEW_TOKENS = {"prefill": [11, 9, 1, 1, 1], "decode": [1] * 5}
KERNELS = {"xla": Kernels("cpu", "float32"), "fastest": Kernels("cpu", "float32", only=None)}
full = pytest.mark.full


def batch_of(counts, decoding=False):
    """There are two rows of padding, and two sequences."""
    offsets = np.cumsum([0, *counts, 0, 0], dtype=np.int32)
    return Batch.of(jnp.array(offsets), jnp.array([*LENGTHS, 0, 0]), sum(counts) + 2, decoding)


def tokens_of(counts):
    return [(s, slot) for s, length in enumerate(LENGTHS) for slot in range(length - counts[s], length)]


def store(values, every=1, dtype="float32"):
    """Write `values[sequence, slot]` to shuffled pages, in which every other place holds NaN."""
    form = RowFormat(values.shape[2:], dtype, every)
    table = np.random.default_rng(0).permutation(56)[:21].reshape(7, 3).astype(np.int32)
    pages = form.page_shapes(PAGE, "cpu")
    pool = tuple(jnp.full((56, *page.shape), np.nan if page.dtype.kind == "f" else 127, page.dtype) for page in pages)
    _, batch = closing_tokens(batch_of(LENGTHS), every)
    return PagedRows(form, PAGE, pool, jnp.array(table)).write(jnp.array(values)[batch.owners, batch.slots], batch)


@pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
def test_a_shortlist_gives_ties_to_the_earlier_and_never_takes_nan(kernels):
    random = np.random.default_rng(0)
    scores = random.normal(size=(6, 150)).astype(np.float32)
    scores[:4] = random.choice([-np.inf, np.nan, -1, -0.0, 0, 1, np.inf], (4, 150), p=[0.3, 0.2, 0.2] + [0.075] * 4)
    scores[0, 20:] = -np.inf
    best = Shortlist(jnp.full((6, 37), -jnp.inf), jnp.zeros((6, 37), jnp.int32))
    for first in range(0, 150, 30):
        best = jax.jit(kernels.sparse().keep_best)(best, scores[:, first : first + 30], first)
    for row, top, numbers in zip(scores, *map(np.asarray, best), strict=True):
        expected = [number for number in np.argsort(-row, kind="stable")[:37] if row[number] > -np.inf]
        assert sorted(numbers[top > -np.inf]) == sorted(expected)


SELECTIONS = [
    pytest.param(KeyChoice(7, KV_HEADS), "prefill", id="keys", marks=full),
    pytest.param(KeyChoice(3, KV_HEADS, block=4), "prefill", id="blocks", marks=full),
    pytest.param(KeyChoice(3, KV_HEADS, every=3), "decode", id="groups", marks=full),
    pytest.param(KeyChoice(2, KV_HEADS, every=2, block=4), "decode", id="blocks_of_groups"),
    pytest.param(KeyChoice(3, KV_HEADS, 3, 3, math.inf), "prefill", id="the_open_group_is_forced", marks=full),
]


@pytest.mark.parametrize(("selection", "phase"), SELECTIONS)
@pytest.mark.parametrize("kernels", [pytest.param("xla", marks=full), "fastest"])
def test_selection(selection, phase, kernels):
    random, every, block = np.random.default_rng(0), selection.every, selection.block
    batch = batch_of(NEW_TOKENS[phase], phase == "decode")
    keys = random.integers(-2, 3, (5, 32, DIM)).astype(np.float32)  # Whole numbers make ties, and exact ones.
    queries = random.integers(-2, 3, (batch.slots.size, KV_HEADS, DIM)).astype(np.float32)

    @jax.jit
    def run(queries):
        kept, kernel = store(keys, every), KERNELS[kernels].sparse()

        def score(row, sequence, slot):
            return kernel.key_products(queries[row], kept, sequence, slot, batch.decoding) + jnp.float32(slot % 2)

        return select_keys(selection, score, batch, TILING, kernel.keep_best)

    picks = np.asarray(run(queries))
    assert (picks[-2:] == -1).all()
    for row, (sequence, slot) in enumerate(tokens_of(NEW_TOKENS[phase])):
        for head in range(KV_HEADS):
            scores = np.full(36, -np.inf)
            closers = np.arange(every - 1, slot + 1, every)
            scores[closers] = keys[sequence, closers] @ queries[row, head] + closers % 2
            scores[(len(closers) + 1) * every - 1] = selection.open_score
            by_block = scores.reshape(-1, block).max(1)
            taken = [each for each in np.argsort(-by_block, kind="stable")[: selection.count] if by_block[each] > -99]
            expected = [at for each in taken for at in range(each * block, (each + 1) * block) if at <= slot]
            assert sorted(at for at in picks[row, head].ravel() if at >= 0) == sorted(expected)


INDEXERS = [
    pytest.param(KeyChoice(9, every=2), 11, "float32", id="groups"),
    pytest.param(KeyChoice(70), 1, "bfloat16", id="keys", marks=full),
    pytest.param(KeyChoice(3, every=3, block=3, open_score=5), 8, "float32", id="blocks_and_the_open_one", marks=full),
]


@pytest.mark.parametrize(("selection", "heads", "dtype"), INDEXERS)
def test_the_indexer_kernel_chooses_as_its_twin_does(selection, heads, dtype):
    """The sequences cross several runs of keys and blocks of tokens, and one has no key yet."""
    random, form = np.random.default_rng(0), RowFormat((DIM,), dtype, selection.every)
    batch = Batch.of(jnp.array([0, 37, 38, 39, 39]), jnp.array([3100, 1, 512, 0]), 41, False)

    def whole_numbers(*shape):
        return jnp.array(random.integers(-2, 3, shape).astype(np.float32))

    (page,) = form.page_shapes(PAGE, "cpu")
    pool = whole_numbers(800, *page.shape).at[::7, 0, 0].set(np.nan).astype(dtype).view(page.dtype)
    keys = PagedRows(form, PAGE, (pool,), jnp.array(random.permutation(800).reshape(4, 200)))
    indexer = Indexer(whole_numbers(41, heads, DIM), whole_numbers(41, heads), keys)
    twin, fastest = (
        np.sort(jax.jit(lambda each=each: each.sparse().select_indexed(selection, indexer, batch))().reshape(41, -1))
        for each in KERNELS.values()
    )
    assert (twin[:37, -1] >= 0).all()
    np.testing.assert_array_equal(fastest, twin)


@dataclasses.dataclass(frozen=True)
class Read:
    phase: str = "prefill"
    every: int = 1
    window: int | None = None
    pick_heads: int = 0
    latent: bool = False
    dtype: str = "float32"


READS = [
    pytest.param(Read(window=6), id="window", marks=full),
    pytest.param(Read(pick_heads=KV_HEADS), id="picks_for_each_head"),
    pytest.param(Read(every=3, latent=True), id="groups", marks=full),
    pytest.param(Read("decode", every=17), id="groups_longer_than_a_page", marks=full),
    pytest.param(Read("decode", every=2, pick_heads=1, window=12), id="picked_groups", marks=full),
    pytest.param(Read("decode", dtype="bfloat16"), id="bfloat16", marks=full),
    pytest.param(Read("decode", dtype="int8", pick_heads=1), id="int8", marks=full),
]


@pytest.mark.parametrize("case", READS)
@pytest.mark.parametrize("kernels", [pytest.param("xla", marks=full), "fastest"])
def test_attention_with_sinks_and_in_xla_a_bias(case, kernels, monkeypatch):
    monkeypatch.setattr(cpu_sparse, "LEAST_TASKS", 50)
    monkeypatch.setattr(cpu_sparse, "SHORTEST_SPAN", 1)
    random, batch = np.random.default_rng(0), batch_of(NEW_TOKENS[case.phase], case.phase == "decode")
    rows, heads, value_dim = batch.slots.size, KV_HEADS * GROUP, 3
    keys, values, gains, queries, sinks = (
        random.normal(size=size).astype(np.float32)
        for size in [(5, 32, KV_HEADS, DIM), (5, 32, KV_HEADS, 3), (5, 32, heads), (rows, heads, DIM), (rows, heads)]
    )
    values = keys[..., :value_dim] if case.latent else values
    picks = np.argsort(random.random((rows, case.pick_heads, 32 // case.every)))[..., :8] * case.every - case.every
    shape = AttentionShape(heads, KV_HEADS, DIM, value_dim, 0.5, case.dtype, case.latent, case.window, cap=3)

    @jax.jit
    def run(queries):
        kept = store(gains, case.every)

        def bias(row, sequence, slot):
            return kept.read(sequence, slot, jnp.float32) * jnp.float32(batch.slots[row] - slot) / 9

        stored = [store(each, case.every, case.dtype) for each in (keys, values)]
        chosen = jnp.array(picks) if case.pick_heads else None
        read = PagedAttention(shape, stored[0], None if case.latent else stored[1], chosen, None, jnp.array(sinks))
        if kernels == "xla":
            return dataclasses.replace(read, bias=bias)(queries, batch, TILING)
        return KERNELS[kernels].sparse().attend(read, queries, batch)

    out, logsum = map(np.asarray, run(queries))
    tolerance = 1e-5 if case.dtype == "float32" else 6e-2
    assert np.isfinite(out).all()
    for row, (sequence, slot) in enumerate(tokens_of(NEW_TOKENS[case.phase])):
        for head in range(heads):
            seen = np.arange(case.every - 1, slot + 1, case.every)
            seen = seen[seen > slot - (case.window or 99)]
            if case.pick_heads:
                seen = np.intersect1d(seen, picks[row, head // GROUP % case.pick_heads] + case.every - 1)
            scores = 3 * np.tanh(keys[sequence, seen, head // GROUP] @ queries[row, head] * 0.5 / 3)
            scores = scores + (kernels == "xla") * gains[sequence, seen, head] * (slot - seen) / 9
            total = np.logaddexp.reduce([*scores, sinks[row, head]])
            expected = np.exp(scores - total) @ values[sequence, seen, head // GROUP]
            np.testing.assert_allclose([*out[row, head], logsum[row, head]], [*expected, total], atol=tolerance)
