"""RMS norms and layer norms, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.kernels.interface import Kernels

EPS = 1e-3


def reference(runs, centred, gain, bias):
    runs = runs.astype(np.float64)
    runs -= centred * runs.mean(-1, keepdims=True)
    flat = (runs / np.sqrt(np.mean(runs**2, -1, keepdims=True) + EPS)).ravel()
    flat *= 1 if gain is None else np.resize(gain, flat.size)
    flat += 0 if bias is None else np.resize(bias, flat.size)
    return flat.reshape(runs.shape)


@pytest.mark.parametrize("only", ["xla", None], ids=["xla", "fastest"])
@pytest.mark.parametrize(
    ("span", "centred", "gain_runs", "bias_runs"),
    [(37, True, 3, 3), (64, False, 1, 0), (5, False, 0, 3), (3, True, 0, 0)],
)
def test_odd_sizes_alone_and_under_vmap(only, span, centred, gain_runs, bias_runs):
    random = np.random.default_rng(0)
    runs = 3 + random.standard_normal((2, 50, 6, span), np.float32)
    gain, bias = (
        random.standard_normal(count * span, np.float32) if count else None for count in (gain_runs, bias_runs)
    )
    gain, bias = jax.tree.map(jnp.asarray, (gain, bias))
    norm = functools.partial(Kernels("cpu", "float32", only=only).norm, eps=EPS, centred=centred, gain=gain, bias=bias)
    expected = reference(runs, centred, gain, bias)
    np.testing.assert_allclose(jax.jit(norm)(runs[0]), expected[0], atol=2e-5)
    np.testing.assert_allclose(jax.jit(jax.vmap(norm))(runs), expected, atol=2e-5)
