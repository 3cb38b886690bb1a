"""Dense and grouped matrix products in plain XLA."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.xla.blocks import for_each_block, set_rows

GROUP_BLOCK = 64


def linear(x: Float[Array, "rows inputs"], matrix: Matrix, dtype: DTypeLike) -> Float[Array, "rows outputs"]:
    """Returns `x @ matrix.T`, with both rounded to `dtype`, summed and returned in float32."""
    rows = x.shape[0]
    if rows == 1:  # XLA turns a one-row product into a slow reduction.
        x = jnp.pad(x, ((0, 1), (0, 0)))
    return contract("ri,oi->ro", x.astype(dtype), matrix.unpack(dtype))[:rows]


def grouped_linear(
    x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"], dtype: DTypeLike
) -> Float[Array, "rows outputs"]:
    """Applies each expert to its run of rows, a block at a time, so that an expert with no rows is never unpacked."""

    def visit(expert: Int[Array, ""], rows: Int[Array, " size"], inside: Bool[Array, " size"], out: Array) -> Array:
        return set_rows(out, rows, inside, linear(x[rows], matrix.take(expert), dtype))

    offsets = jnp.pad(jnp.cumsum(sizes), (1, 0))
    out = jnp.zeros((x.shape[0], matrix.shape[-2]), x.dtype)
    return for_each_block(offsets, x.shape[0], min(GROUP_BLOCK, x.shape[0]), visit, out)


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """Returns an einsum summed in float32, in which float32 operands are not cut to TF32."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)
