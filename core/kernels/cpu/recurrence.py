"""The linear recurrence in C++, which updates each state in place."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.base import RecurrenceKernel
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.operands import Batch


class CpuRecurrence(RecurrenceKernel):
    def linear_recurrence(
        self,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decay: Float[Array, "tokens heads"],
        strength: Float[Array, "tokens heads"] | None,
        states: Float[Array, "pages heads key_dim value_dim"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]:
        strength = jnp.zeros(0, jnp.float32) if strength is None else strength
        operands = (queries, keys, values, log_decay, strength, batch.offsets, batch.lengths, pages, states)
        results = [jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (values, states)]
        target = library.target("recur", self.machine.cpu_build)
        out, states = jax.ffi.ffi_call(target, results, input_output_aliases={len(operands) - 1: 1})(*operands)
        return out, states
