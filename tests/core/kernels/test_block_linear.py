"""The product with a matrix for each block, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.kernels.interface import Kernels


@pytest.mark.parametrize("only", ["xla", None], ids=["xla", "fastest"])
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.full)])
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_sizes_with_padding_rows(only, dtype, transposed):
    random, live = np.random.default_rng(0), 7
    x = random.normal(size=(9, 3, 37)).astype(np.float32)
    matrices = random.normal(size=(3, 595, 37)).astype(jnp.dtype(dtype))
    expected = np.einsum("rbi,boi->bro", x, matrices.astype(np.float64))
    block_linear = jax.jit(Kernels("cpu", dtype, only=only).block_linear, static_argnums=3)
    product = np.asarray(block_linear(x, matrices.swapaxes(1, 2) if transposed else matrices, live, transposed))
    np.testing.assert_allclose(product[:, :live], expected[:, :live], atol=1e-4)
    assert np.isfinite(product).all()
