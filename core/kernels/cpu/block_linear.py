"""Products with a matrix for each head, in C++. For a few rows XLA would first copy the matrices to float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.base import BlockLinearKernel
from tomlm.core.kernels.cpu import library


class CpuBlockLinear(BlockLinearKernel):
    def block_linear(
        self,
        x: Float[Array, "rows blocks inputs"],
        matrices: Float[Array, "blocks _first _second"],
        live: Int[Array, ""],
        transposed: bool,
    ) -> Float[Array, "blocks rows outputs"]:
        result = jax.ShapeDtypeStruct((*x.shape[:2], matrices.shape[2 if transposed else 1]), jnp.float32)
        call = jax.ffi.ffi_call(library.target("block_linear", self.machine.cpu_build), result)
        product: Array = call(x.astype(jnp.float32), matrices, live.astype(jnp.int32), transposed=transposed)
        return product.swapaxes(0, 1)
