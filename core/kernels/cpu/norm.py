"""Norms in C++."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tomlm.core.kernels.base import NormKernel
from tomlm.core.kernels.cpu import library


class CpuNorm(NormKernel):
    def norm(
        self,
        runs: Float[Array, "tokens runs span"],
        eps: float,
        centred: bool,
        gain: Float[Array, " size"] | None,
        bias: Float[Array, " size"] | None,
    ) -> Float[Array, "tokens runs span"]:
        # An empty array stands for one that is absent.
        weights = [jnp.zeros(0, jnp.float32) if part is None else part.astype(jnp.float32) for part in (gain, bias)]
        result = jax.ShapeDtypeStruct(runs.shape, jnp.float32)
        call = jax.ffi.ffi_call(library.target("norm", self.machine.cpu_build), result, vmap_method="expand_dims")
        normed: Array = call(runs, *weights, eps=np.float32(eps), centred=centred)
        return normed
