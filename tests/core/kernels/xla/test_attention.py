"""The XLA attention is the twin of every other, so it is held to the textbook formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch

SHAPES = {
    "window-sinks": AttentionShape(4, 2, 8, 8, 0.5, "float32", window=20, sinks=True),
    "chunk-cap-alibi": AttentionShape(2, 2, 8, 4, 0.5, "float32", window=48, aligned_window=True, cap=2.0, alibi=True),
    "latent": AttentionShape(4, 1, 12, 8, 0.5, "float32", latent=True),
}


def textbook(shape, queries, keys, values, per_head):
    keys, values = (np.repeat(each, shape.heads // shape.kv_heads, axis=1) for each in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) * shape.scale
    query, key = np.indices(scores.shape[1:])
    visible = key <= query
    if shape.window:
        visible &= key // shape.window == query // shape.window if shape.aligned_window else query - key < shape.window
    if shape.cap:
        scores = shape.cap * np.tanh(scores / shape.cap)
    weights = np.exp(scores + shape.alibi * per_head[:, None, None] * (key - query)) * visible
    weights /= weights.sum(-1, keepdims=True) + shape.sinks * np.exp(per_head)[:, None, None]
    return np.einsum("hqk,khd->qhd", weights, values)


@pytest.mark.parametrize("name", SHAPES)
def test_chunks_then_a_decode_step_equal_the_formula(name):
    shape, kernels, random, length = SHAPES[name], Kernels("cpu", "float32"), np.random.default_rng(0), 281
    queries = random.standard_normal((length, shape.heads, shape.key_dim), np.float32)
    keys = random.standard_normal((length, shape.kv_heads, shape.key_dim), np.float32)
    values = keys[..., : shape.value_dim] if shape.latent else keys[..., ::-1][..., : shape.value_dim]
    per_head = random.uniform(0, 0.1, shape.heads).astype(np.float32)
    table = jnp.asarray(random.permutation(20)[None, :18], jnp.int32)
    pool = tuple(jnp.full((20, *page.shape), jnp.nan, page.dtype) for page in kernels.page_shapes(shape))

    @jax.jit
    def step(pool, rows, stop):
        batch = Batch.of(jnp.array([0, rows.size]), stop[None], rows.size, decoding=rows.size == 1)
        q, k, v = (jnp.asarray(each)[rows] for each in (queries, keys, values))
        extras = (jnp.asarray(per_head) if wanted else None for wanted in (shape.sinks, shape.alibi))
        return kernels.attend(shape, q, k, None if shape.latent else v, pool, table, batch, *extras)

    outputs = []
    for start, stop in [(0, 140), (140, 280), (280, 281)]:
        out, pool = step(pool, jnp.arange(start, stop), jnp.int32(stop))
        outputs.append(out)
    np.testing.assert_allclose(np.concatenate(outputs), textbook(shape, queries, keys, values, per_head), atol=1e-5)
