"""Each Hopper kernel, interpreted, against its XLA twin."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.core.kernels.cuda.interpreter import interpreting
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.quantize import quantize
from tomlm.core.kernels.checks.trials import AttentionTrial, MatrixTrial, disagreement
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.operands import AttentionShape

pytestmark = pytest.mark.cuda


def heads(count, kv_count, key_dim, value_dim=None, **features):
    return AttentionShape(count, kv_count, key_dim, value_dim or key_dim, key_dim**-0.5, "bfloat16", **features)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


SHAPES = {
    "grouped": heads(6, 2, 128),
    "window-sinks": heads(8, 1, 64, window=100, sinks=True),
    "cap-alibi": heads(2, 1, 256, cap=3.0, alibi=True),
    "latent": heads(4, 1, 576, 512, latent=True),
    "chunked": heads(1, 1, 64, window=96, aligned_window=True),
    "narrow-values": heads(2, 2, 192, 128),
    "many-heads": heads(128, 1, 64),
}


@pytest.fixture
def kernels():
    return choose_kernels("bfloat16", "h100")


@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", [*list(SHAPES)[:4], *map(full, list(SHAPES)[4:])])
def test_attention_matches_its_twin(kernels, name, decoding):
    trial = AttentionTrial(SHAPES[name], decoding, longest=330)
    assert kernels.explain_attention(trial.shape, decoding) == "hopper"
    with interpreting(blocks_to_fill=11) as races:
        assert disagreement(trial, kernels) <= trial.tolerance
    assert not races


@pytest.mark.parametrize(
    ("shape", "encoding", "group"),
    [
        ((80, 512), "int8", 32),
        ((80, 512), "int4", 32),
        ((80, 512), "fp8", 512),
        ((4, 64, 512), "plain", 0),
        ((4, 64, 512), "fp8", 128),
        ((4, 80, 576), "fp4", 32),
        full((80, 512), "fp8", 128),
        full((80, 576), "fp4", 32),
        full((4, 64, 512), "int8", 32),
        full((4, 64, 512), "int4", 32),
        full((4, 64, 512), "fp8", 512),
    ],
)
def test_matmul_matches_its_twin(kernels, shape, encoding, group):
    trial = MatrixTrial(shape, encoding, group, rows=(3, 150))
    assert kernels.explain_linear(Matrix.abstract(shape, jnp.bfloat16, encoding, group)) == "hopper"
    with interpreting(blocks_to_fill=8) as races:
        assert disagreement(trial, kernels) <= trial.tolerance
    assert not races


def test_the_trial_notices_a_window_that_is_off_by_one(kernels):
    class OffByOne(type(kernels)):
        def attend(self, shape, *operands):
            return super().attend(dataclasses.replace(shape, window=shape.window - 1), *operands)

    trial = AttentionTrial(SHAPES["window-sinks"], decoding=False, longest=330)
    with interpreting():
        assert disagreement(trial, OffByOne("cuda", "bfloat16")) > 2 * trial.tolerance


def test_the_interpreter_notices_a_missing_fence(kernels, monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    with interpreting() as races:
        MatrixTrial((64, 2048), "int8", 32, rows=(3,)).run(kernels).block_until_ready()
    assert races


@pytest.mark.parametrize("encoding", ["int8", "int4", "fp8"])
def test_a_tiled_matrix_still_embeds(kernels, encoding):
    matrix = quantize(np.random.default_rng(0).standard_normal((32, 128), np.float32), encoding)
    tiled, ids = kernels.tile(matrix), jnp.array([31, 0, 7])
    assert tiled.tiled
    np.testing.assert_array_equal(kernels.embed(jax.device_put(tiled), ids), matrix.unpack(jnp.float32)[ids])


def test_a_fallback_gives_its_reason(kernels):
    assert kernels.explain_attention(heads(4, 4, 80), True) == "xla: head sizes 80 and 80 are not both multiples of 64"
    assert "int8" in kernels.explain_attention(dataclasses.replace(heads(4, 4, 64), cache_dtype="int8"), False)
    odd = Matrix.abstract((50257, 768), jnp.bfloat16, "int8", 32)
    assert "50257 x 768" in kernels.explain_linear(odd)
    assert kernels.tile(odd) is odd
