"""The Mosaic kernels' real sm_90a PTX, executed on the CPU against their XLA twins."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ptx import emulated
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.quantize import quantize
from tomlm.core.kernels.checks.trials import AttentionTrial, MatrixTrial, disagreement
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.operands import AttentionShape, Batch

pytestmark = pytest.mark.cuda


def heads(count, kv_count, key_dim, value_dim=None, **features):
    return AttentionShape(count, kv_count, key_dim, value_dim or key_dim, key_dim**-0.5, "bfloat16", **features)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def hopper(cores=None):
    """With few cores there are few splits, so that each block goes round its pipeline several times."""
    kernels = choose_kernels("bfloat16", "h100")
    card = dataclasses.replace(kernels.card, cores=cores or kernels.card.cores)
    return dataclasses.replace(kernels, card=card, only="mosaic")


SHAPES = {
    "grouped": heads(6, 2, 128),
    "window-sinks": heads(8, 1, 64, window=100, sinks=True),
    "cap-alibi": heads(2, 1, 256, cap=3.0, alibi=True),
    "latent": heads(4, 1, 576, 512, latent=True),
    "chunked": heads(1, 1, 64, window=96, aligned_window=True),
    "narrow-values": heads(2, 2, 192, 128),
    "many-heads": heads(128, 1, 64),
}
QUICK = {("grouped", True), ("window-sinks", False)}


@pytest.mark.parametrize("cores", [4, full(None)])
@pytest.mark.parametrize(
    ("name", "decoding"),
    [(name, phase) if (name, phase) in QUICK else full(name, phase) for name in SHAPES for phase in (True, False)],
)
def test_attention_matches_its_twin(name, decoding, cores):
    trial, kernels = AttentionTrial(SHAPES[name], decoding, longest=1500), hopper(cores)
    with emulated(kernels.card) as gpu:
        assert disagreement(trial, kernels) <= trial.tolerance
    assert gpu.launches == {"paged_attention": 1}


def test_a_row_sees_up_to_its_last_visible_slot_and_measures_from_its_own():
    shape, kernels, random = heads(2, 1, 64, window=40, alibi=True, mask="spans"), hopper(), np.random.default_rng(0)
    queries, entries = random.standard_normal((70, 2, 64)) * 2, random.standard_normal((2, 64, 1, 128))
    queries, entries = queries.astype(jnp.bfloat16), entries.astype(jnp.bfloat16)
    slots, slopes = np.arange(30, 100), np.array([0.1, 0.02], np.float32)
    last_visible = np.minimum(slots // 25 * 25 + 24, 99)
    batch = Batch.of(jnp.array([0, 70]), jnp.array([100]), 70, decoding=False)
    batch = dataclasses.replace(batch, last_visible=jnp.asarray(last_visible), positions=jnp.zeros(70, jnp.int32))
    with emulated(kernels.card) as gpu:
        operands = jnp.asarray(queries), None, None, (jnp.asarray(entries),), jnp.array([[0, 1]]), batch
        ours = np.asarray(kernels.attend(shape, *operands, position_bias=jnp.asarray(slopes))[0], np.float32)
    assert gpu.launches == {"paged_attention": 1}

    keys, values = np.split(entries.astype(np.float32).reshape(128, 128), 2, axis=1)
    distance = (np.arange(128) - slots[:, None])[:, None, :]
    scores = queries.astype(np.float32) @ keys.T * shape.scale + slopes[:, None] * distance
    weights = np.exp(scores) * ((distance > -40) & (distance <= (last_visible - slots)[:, None, None]))
    np.testing.assert_allclose(ours, weights @ values / weights.sum(-1, keepdims=True), atol=0.03)


@pytest.mark.parametrize("cores", [1, full(None)])
@pytest.mark.parametrize(
    ("shape", "encoding", "group"),
    [
        ((80, 2048), "int4", 32),
        ((4, 144, 128), "fp4", 32),
        full((272, 256), "int4", 32),
        full((80, 512), "fp8", 512),
        full((4, 64, 512), "plain", 0),
        full((80, 2048), "int8", 32),
        full((80, 512), "int4", 128),
        full((80, 512), "fp8", 128),
        full((80, 576), "fp4", 32),
        full((4, 64, 512), "int8", 32),
        full((4, 64, 512), "int4", 32),
        full((4, 64, 512), "fp8", 128),
    ],
)
def test_matmul_matches_its_twin(shape, encoding, group, cores):
    trial, kernels = MatrixTrial(shape, encoding, group, rows=(3, 150)), hopper(cores)
    with emulated(kernels.card) as gpu:
        assert disagreement(trial, kernels) <= trial.tolerance
    assert gpu.launches == {f"matmul_{encoding}": 2}


@pytest.mark.full
def test_the_trial_notices_a_window_that_is_off_by_one():
    class OffByOne(type(hopper())):
        def attend(self, shape, *operands):
            return super().attend(dataclasses.replace(shape, window=shape.window - 1), *operands)

    trial, kernels = AttentionTrial(SHAPES["window-sinks"], decoding=False, longest=1500), OffByOne(**vars(hopper(4)))
    with emulated(kernels.card):
        assert disagreement(trial, kernels) > 2 * trial.tolerance


@pytest.mark.parametrize("encoding", ["int8", "int4", "fp8"])
def test_a_tiled_matrix_still_embeds(encoding):
    matrix = quantize(np.random.default_rng(0).standard_normal((32, 128), np.float32), encoding)
    tiled, ids = hopper().tile(matrix), jnp.array([31, 0, 7])
    assert tiled.tiled
    np.testing.assert_array_equal(hopper().embed(jax.device_put(tiled), ids), matrix.unpack(jnp.float32)[ids])


def test_a_refusal_gives_its_reason():
    kernels = hopper()
    assert "head sizes 80 and 80 are not both multiples of 64" in kernels.explain_attention(heads(4, 4, 80), True)
    assert "int8" in kernels.explain_attention(dataclasses.replace(heads(4, 4, 64), cache_dtype="int8"), False)
    odd = Matrix.abstract((50257, 768), jnp.bfloat16, "int8", 32)
    assert "50257 x 768" in kernels.explain_linear(odd)
    assert kernels.tile(odd) is odd
