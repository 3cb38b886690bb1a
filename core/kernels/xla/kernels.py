"""Each operation in plain XLA. These serve every case on every machine, and are the twins of the faster kernels."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.base import (
    AttentionKernel,
    MatmulKernel,
    RecurrenceKernel,
    SamplingKernel,
    SelectionKernel,
    SelectiveScanKernel,
)
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias, Shortlist
from tomlm.core.kernels.sampling import Sampler
from tomlm.core.kernels.xla import attention, linear, recurrence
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


class XlaSelection(SelectionKernel):
    def keep_best(self, best: Shortlist, scores: Float[Array, "*rows offered"], first: Int[Array, ""]) -> Shortlist:
        count = best.scores.shape[-1]
        # `top_k` gives a tie to the earlier place, but would put NaN first, and the negative zero after the other.
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, jnp.where(scores == 0, 0, scores))
        top, places = jax.lax.top_k(jnp.concatenate([best.scores, scores], axis=-1), count)
        held = jnp.take_along_axis(best.numbers, jnp.minimum(places, count - 1), axis=-1)
        return Shortlist(top, jnp.where(places < count, held, first + places - count))


class XlaSampling(SamplingKernel):
    def sampler(self, vocab: int, top: int) -> Sampler:
        return XlaSampler(vocab, top)
