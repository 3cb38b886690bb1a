"""The choice of keys for sparse attention in C++, which unlike XLA's `top_k` sorts nothing."""

import jax
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.base import SelectionKernel
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.operands import Shortlist


class CpuSelection(SelectionKernel):
    def keep_best(self, best: Shortlist, scores: Float[Array, "*rows offered"], first: Int[Array, ""]) -> Shortlist:
        target = library.target("keep_best", self.machine.cpu_build)
        results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in best]
        return Shortlist(*jax.ffi.ffi_call(target, results, input_output_aliases={0: 0, 1: 1})(*best, scores, first))
