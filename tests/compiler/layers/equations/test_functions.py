"""The stateless functions, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from tests.compiler.layers.equations.blocks import run_block

X = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32)
FLAT, PLACES = X.reshape(5, 6), np.arange(5)[:, None]


def turned(x, angles):
    pairs = (x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
    return np.stack([pairs.real, pairs.imag], -1).reshape(x.shape)


CASES = {
    "x * index(a) - (x > 0 and not x > 1)": X * np.arange(2)[:, None] - ((X > 0) & (X <= 1)),
    "x if -1 < x < 1 else position // 2 % 2": np.where(abs(X) < 1, X, PLACES[..., None] // 2 % 2),
    "softmax(x, a) + logsumexp(x, a, b)": softmax(X, 1) + logsumexp(X, (1, 2), keepdims=True),
    "sum(x * regroup(x, a, pair), b)": X @ X.swapaxes(1, 2),
    "mean(x, a) + amin(x, a) + cumsum(amax(x, a), b)": X.mean(1) + X.min(1) + X.max(1).cumsum(1),
    "take(x, b, top(x, b, pair))": -np.sort(-X)[..., :2],
    "top(broadcast(1, b), b, pair) + top(x, b)": np.arange(2) + X.argmax(2)[..., None],
    "regroup(x, [b, a], ab)": X.swapaxes(1, 2).reshape(5, 6),
    "slice(regroup(x, [a, b], ab), ab, pair, start=1, step=3)": FLAT[:, 1::3],
    "spread(take(x, b, -1), a, ab) * vector(range(6), ab)": X[..., -1].repeat(3, 1) * np.arange(6),
    "join(x, -inf, c, over=b)": np.concatenate([X, np.full((5, 2, 1), -np.inf)], 2),
    "join(take(x, a, 1), take(x, a, 0), ab, over=b)": X[:, ::-1].reshape(5, 6),
    "stack([sum(x, b) ** n for n in range(4)], c)": X.sum(2)[..., None] ** np.arange(4),
    "repeat(3, m, x, 2 * m + 1)": 8 * X + 7,
    "rope(regroup(x, [a, b], ab), ab, start=2, pairing='neighbours', base=4, at=position - 1, inverse=true)": (
        np.concatenate([FLAT[:, :2], turned(FLAT[:, 2:], (1 - PLACES) * np.array([1, 0.5]))], 1)
    ),
    "cast(3 * x, 'float4_e2m1fn')": (3 * X).astype(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "cast(x / 64, 'float8_e4m3fn')": (X / 64).astype(ml_dtypes.float8_e4m3fn).astype(np.float32),
}


@pytest.mark.parametrize("equation", CASES)
def test_a_function_gives_what_numpy_does(tmp_path, equation):
    np.testing.assert_allclose(run_block(tmp_path, f'out = "{equation}"', X), CASES[equation], rtol=1e-5, atol=1e-6)


def test_a_hash_has_the_arithmetic_of_64_bits(tmp_path):
    draw = np.random.default_rng(1)
    ids, multipliers = draw.integers(2**31, size=(5, 2, 3)), draw.integers(-(2**63), 2**63, size=3)
    moduli = np.array([2**24 - 3, 7])
    expected = np.bitwise_xor.reduce(ids * multipliers, axis=-1) % moduli
    equation = f"out = \"hash('multipliers', x, b, vector({moduli.tolist()}, a))\""
    hashes = run_block(tmp_path, equation, ids.astype(np.int32), [multipliers[:, None].view(np.uint32)])
    np.testing.assert_array_equal(hashes, expected)
