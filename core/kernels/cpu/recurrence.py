"""The recurrences and the convolution in C++, which update each state in place."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.base import ConvolutionKernel, RecurrenceKernel, SelectiveScanKernel
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.operands import Batch


class CpuRecurrence(RecurrenceKernel):
    def linear_recurrence(
        self,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decay: Float[Array, "tokens heads"] | Float[Array, "tokens heads key_dim"],
        strength: Float[Array, "tokens heads"] | None,
        states: Float[Array, "pages heads key_dim value_dim"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]:
        strength = jnp.zeros(0, jnp.float32) if strength is None else strength
        target = library.target("recur", self.machine.cpu_build)
        return _advance(target, (queries, keys, values, log_decay, strength), states, pages, batch)


class CpuSelectiveScan(SelectiveScanKernel):
    def selective_scan(
        self,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        steps: Float[Array, "tokens heads value_dim"],
        rates: Float[Array, "heads key_dim value_dim"],
        states: Float[Array, "pages heads key_dim value_dim"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]:
        target = library.target("selective_scan", self.machine.cpu_build)
        # This gives the rates the order in which Mamba stores them, so XLA has nothing to transpose.
        return _advance(target, (queries, keys, values, steps, rates.swapaxes(1, 2)), states, pages, batch)


class CpuConvolution(ConvolutionKernel):
    def convolve(
        self,
        x: Float[Array, "tokens channels"],
        weights: Float[Array, "channels taps"],
        gap: int,
        tails: Float[Array, "pages rows channels"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens channels"], Float[Array, "pages rows channels"]]:
        operands = (x, weights, batch.offsets, batch.lengths, pages, tails)
        results = [jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (x, tails)]
        target = library.target("convolve", self.machine.cpu_build)
        call = jax.ffi.ffi_call(target, results, input_output_aliases={len(operands) - 1: 1})
        out, tails = call(*operands, gap=np.int64(gap))
        return out, tails


def _advance(target: str, inputs: tuple[Array, ...], states: Array, pages: Array, batch: Batch) -> tuple[Array, Array]:
    """Call a handler whose inputs start with queries, keys and values."""
    operands = (*inputs, batch.offsets, batch.lengths, pages, states)
    results = [jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (inputs[2], states)]
    out, states = jax.ffi.ffi_call(target, results, input_output_aliases={len(operands) - 1: 1})(*operands)
    return out, states
