import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch

TWIN = Kernels("cpu", "float32")
PAGES, WIDTH, ROWS = 121, 40, 640
# New tokens for each of three sequences: long and ragged, then across a page's edge, then a decode in spans.
STEPS = [(530, 15, 1), (41, 3, 0), (1, 1, 1)]


def shape_of(heads=6, kv_heads=2, key_dim=20, value_dim=12, cache_dtype="float32", **features):
    return AttentionShape(heads, kv_heads, key_dim, value_dim, 0.3, cache_dtype, **features)


CASES = {
    "grouped": shape_of(key_dim=32, value_dim=80, cache_dtype="bfloat16"),
    "window_sinks": shape_of(heads=7, kv_heads=1, window=37, sinks=True),
    "aligned_cap": shape_of(heads=2, window=24, aligned_window=True, cap=2.0),
    "int8_alibi_sinks": shape_of(key_dim=7, value_dim=19, cache_dtype="int8", alibi=True, sinks=True),
    "latent": shape_of(heads=5, kv_heads=1, key_dim=27, value_dim=18, latent=True, cache_dtype="bfloat16"),
    "latent_int8": shape_of(heads=2, kv_heads=1, latent=True, cache_dtype="int8", window=1),
}


def poisoned_pool(kernels, shape):
    """All bits set is NaN in float32 and in bfloat16."""
    pages = kernels.page_shapes(shape)
    return tuple(np.full((PAGES, *page.shape), -1, f"i{page.dtype.itemsize}").view(page.dtype) for page in pages)


def step(kernels, shape, queries, keys, values, pool, table, offsets, lengths, sinks=None, slopes=None):
    batch = Batch.of(offsets, lengths, len(queries), decoding=False)
    return kernels.attend(shape, queries, keys, values, pool, table, batch, sinks, slopes)


def run(kernels, shape, steps, table):
    random, attend = np.random.RandomState(0), jax.jit(functools.partial(step, kernels, shape))

    def draw(*size):
        return random.standard_normal(size).astype(np.float32)

    pool, lengths, outputs = poisoned_pool(kernels, shape), np.zeros(3, np.int32), []
    extras = draw(shape.heads) if shape.sinks else None, abs(draw(shape.heads)) / 50 if shape.alibi else None
    for counts in steps:
        offsets, lengths = np.cumsum([0, *counts], dtype=np.int32), lengths + np.int32(counts)
        queries, keys = draw(ROWS, shape.heads, shape.key_dim), draw(ROWS, shape.kv_heads, shape.key_dim)
        values = None if shape.latent else draw(ROWS, shape.kv_heads, shape.value_dim)
        queries[offsets[-1] :] = keys[offsets[-1] :] = np.nan
        out, pool = attend(queries, keys, values, pool, table, offsets, lengths, *extras)
        assert np.isfinite(out).all()
        outputs.append(np.asarray(out)[: offsets[-1]])
    return np.concatenate(outputs)


def shuffled_table(width):
    return np.random.RandomState(1).permutation(PAGES)[: 3 * width].reshape(3, width).astype(np.int32)


@pytest.mark.parametrize("case", CASES)
def test_attention_equals_its_twin_with_nan_in_unused_slots(builds, case):
    expected = run(TWIN, CASES[case], STEPS, shuffled_table(WIDTH))
    for kernels in builds:
        np.testing.assert_allclose(run(kernels, CASES[case], STEPS, shuffled_table(WIDTH)), expected, atol=5e-6, rtol=0)


def test_a_ring_of_pages_equals_a_full_table(builds):
    shape, steps = shape_of(window=20), [(11, 1, 7)] * 12
    np.testing.assert_array_equal(*(run(builds[0], shape, steps, shuffled_table(width)) for width in (3, WIDTH)))


def dense_attention(shape, queries, keys, values, last_visible, bias):
    """One sequence, straight from the definition."""
    slots = np.arange(len(queries))
    ahead = slots[None, :] - slots[:, None]
    visible = slots[None, :] <= last_visible[:, None] if shape.mask == "spans" else np.ones_like(ahead, bool)
    if shape.aligned_window:
        visible &= slots[None, :] // shape.window == slots[:, None] // shape.window
    elif shape.window:
        visible &= abs(ahead) < shape.window
    scores = np.einsum("qhd,khd->hqk", queries, keys) * shape.scale
    if shape.bias_reach:
        scores += bias[:, ahead.clip(-shape.bias_reach, shape.bias_reach) + shape.bias_reach]
    weights = np.exp(scores) * visible
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)


@pytest.mark.parametrize(
    "features",
    [
        {"mask": "full", "window": 40, "bias_reach": 9},
        pytest.param({"mask": "full"}, marks=pytest.mark.full),
        pytest.param({"mask": "full", "window": 24, "aligned_window": True}, marks=pytest.mark.full),
        pytest.param({"mask": "spans"}, marks=pytest.mark.full),
    ],
)
def test_queries_see_later_keys_as_their_mask_allows(builds, features):
    shape, random = shape_of(heads=2, key_dim=72, value_dim=72, **features), np.random.RandomState(0)
    offsets = np.int32([0, 150, 151, 168, 168])
    parts = random.standard_normal((3, 176, 2, 72)).astype(np.float32)
    bias = random.standard_normal((2, 19)).astype(np.float32) if shape.bias_reach else None
    batch = Batch.of(jnp.asarray(offsets), jnp.diff(offsets), 176, decoding=False)
    ends = np.minimum(np.asarray(batch.slots) // 50 * 50 + 49, np.diff(offsets)[batch.owners] - 1)
    batch = dataclasses.replace(batch, last_visible=jnp.asarray(ends))
    rows = [slice(start, stop) for start, stop in itertools.pairwise(offsets[:4])]
    expected = np.concatenate([dense_attention(shape, *parts[:, each], ends[each], bias) for each in rows])
    for kernels in (TWIN, *builds):
        out = jax.jit(functools.partial(kernels.attend_uncached, shape))(*parts, batch, None, bias)
        np.testing.assert_allclose(out[:168], expected, atol=2e-5, rtol=0)


def small_step(shape):
    random = np.random.RandomState(0)
    sizes = [(shape.heads, shape.key_dim), (shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)]
    parts = [random.standard_normal((4, *size)).astype(np.float32) for size in sizes]
    return parts, (np.int32([[PAGES - 1]]), np.int32([0, 3]), np.int32([3]))


def test_a_layer_with_no_keys_reads_what_another_stored(builds):
    shape = shape_of()
    (queries, keys, values), indices = small_step(shape)
    attend = jax.jit(functools.partial(step, builds[0], shape))
    expected, pool = attend(queries, keys, values, poisoned_pool(builds[0], shape), *indices)
    np.testing.assert_array_equal(attend(queries, None, None, pool, *indices)[0], expected)


def test_an_exported_step_updates_a_pool_of_any_size_in_place(builds):
    shape = shape_of(cache_dtype="int8")
    parts, indices = small_step(shape)
    attend = jax.jit(functools.partial(step, builds[0], shape))
    (pages,) = jax.export.symbolic_shape("pages")
    any_pool = tuple(jax.ShapeDtypeStruct((pages, *page.shape), page.dtype) for page in builds[0].page_shapes(shape))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(library.target("attend_masked", builds[0].cpu_build))]
    exported = jax.export.export(attend, disabled_checks=allowed)(*parts, any_pool, *indices)

    pool = tuple(jnp.array(array) for array in poisoned_pool(builds[0], shape))
    addresses = [array.unsafe_buffer_pointer() for array in pool]
    out, pool = jax.jit(exported.call, donate_argnums=3)(*parts, pool, *indices)
    assert [array.unsafe_buffer_pointer() for array in pool] == addresses
    np.testing.assert_array_equal(out, attend(*parts, poisoned_pool(builds[0], shape), *indices)[0])


def test_a_page_beyond_the_pool_is_an_error(builds):
    shape = shape_of()
    parts, (table, *indices) = small_step(shape)
    attend = jax.jit(functools.partial(step, builds[0], shape))
    with pytest.raises(jax.errors.JaxRuntimeError, match="pages that don't exist"):
        jax.block_until_ready(attend(*parts, poisoned_pool(builds[0], shape), table + 1, *indices))


def test_a_page_past_two_billion_elements_is_reached(builds):
    shape = shape_of(cache_dtype="int8")
    parts, (table, *indices) = small_step(shape)
    pages = builds[0].page_shapes(shape)
    count = 2**31 // pages[0].size + 2

    @jax.jit
    def in_huge_pool(parts, indices):
        # Memory that nothing writes to is never backed.
        pool = buffer_callback(lambda *_: None, [jax.ShapeDtypeStruct((count, *p.shape), p.dtype) for p in pages])()
        return step(builds[0], shape, *parts, tuple(pool), jax.numpy.array([[count - 1]]), *indices)[0]

    attend = jax.jit(functools.partial(step, builds[0], shape))
    np.testing.assert_array_equal(
        in_huge_pool(parts, indices), attend(*parts, poisoned_pool(builds[0], shape), table, *indices)[0]
    )
