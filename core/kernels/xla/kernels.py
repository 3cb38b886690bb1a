"""Each operation in plain XLA. These serve every case on every machine, and are the twins of the faster kernels."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.base import (
    AttentionKernel,
    BlockLinearKernel,
    ConvolutionKernel,
    MatmulKernel,
    NormKernel,
    RecurrenceKernel,
    SamplingKernel,
    SelectiveScanKernel,
)
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.sampling import Sampler
from tomlm.core.kernels.xla import attention, linear, norm, recurrence
from tomlm.core.kernels.xla.history import look_back
from tomlm.core.kernels.xla.sampler import XlaSampler


class XlaAttention(AttentionKernel):
    """GPU kernels subclass this for its pool and its write, and replace `read`."""

    def page_shapes(self, shape: AttentionShape, page_size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return attention.page_shapes(shape, page_size, self.machine.platform)

    def attend(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens kv_heads key_dim"] | None,
        values: Float[Array, "tokens kv_heads value_dim"] | None,
        pool: Pool,
        table: Int[Array, "sequences width"],
        batch: Batch,
        sinks: Float[Array, " heads"] | None,
        position_bias: PositionBias | None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        if keys is not None:
            pool = attention.write(shape, keys, values, pool, table, batch)
        return self.read(shape, queries, pool, table, batch, sinks, position_bias), pool

    def read(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        pool: Pool,
        table: Int[Array, "sequences width"],
        batch: Batch,
        sinks: Float[Array, " heads"] | None,
        position_bias: PositionBias | None,
    ) -> Float[Array, "tokens heads value_dim"]:
        return attention.read(shape, queries, pool, table, batch, sinks, position_bias)


class XlaMatmul(MatmulKernel):
    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        return linear.linear(x, matrix, self._operand_dtype(matrix))

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        return linear.grouped_linear(x, matrix, sizes, self._operand_dtype(matrix))

    def _operand_dtype(self, matrix: Matrix) -> DTypeLike:
        return jnp.dtype(matrix.values.dtype if matrix.encoding == "plain" else self.machine.dtype)


class XlaBlockLinear(BlockLinearKernel):
    def block_linear(
        self,
        x: Float[Array, "rows blocks inputs"],
        matrices: Float[Array, "blocks _first _second"],
        live: Int[Array, ""],
        transposed: bool,
    ) -> Float[Array, "blocks rows outputs"]:
        return linear.contract("rbi,bio->bro" if transposed else "rbi,boi->bro", x, matrices)


class XlaNorm(NormKernel):
    def norm(
        self,
        runs: Float[Array, "tokens runs span"],
        eps: float,
        centred: bool,
        gain: Float[Array, " size"] | None,
        bias: Float[Array, " size"] | None,
    ) -> Float[Array, "tokens runs span"]:
        return norm.norm(runs, eps, centred, gain, bias)


class XlaConvolution(ConvolutionKernel):
    def convolve(
        self,
        x: Float[Array, "tokens channels"],
        weights: Float[Array, "channels taps"],
        gap: int,
        tails: Float[Array, "pages rows channels"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens channels"], Float[Array, "pages rows channels"]]:
        lags = [gap * tap for tap in reversed(range(weights.shape[1]))]
        windows, tails = look_back(x, lags, 0.0, tails, pages, batch)
        return (windows * weights.T[None]).sum(1), tails


class XlaRecurrence(RecurrenceKernel):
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
        return recurrence.linear_recurrence(queries, keys, values, log_decay, strength, states, pages, batch)


class XlaSelectiveScan(SelectiveScanKernel):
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
        return recurrence.selective_scan(queries, keys, values, steps, rates, states, pages, batch)


class XlaSampling(SamplingKernel):
    def sampler(self, vocab: int, top: int) -> Sampler:
        return XlaSampler(vocab, top)
