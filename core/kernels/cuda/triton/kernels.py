"""The Triton kernels, as the registry calls them."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.base import MatmulKernel
from tomlm.core.kernels.cuda.triton import attention, matmul
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.xla.kernels import XlaAttention


class TritonAttention(XlaAttention):
    def obstacle(self, shape: AttentionShape, decoding: bool) -> str | None:
        return attention.obstacle(shape, self.card)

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
        attended: Array = attention.read(shape, self.card, queries, pool, table, batch, sinks, position_bias)
        return attended


class TritonMatmul(MatmulKernel):
    def obstacle(self, matrix: Matrix) -> str | None:
        return matmul.obstacle(matrix)

    def tile(self, matrix: Matrix) -> Matrix:
        return matmul.tile(matrix)

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return matmul.take(matrix, ids).unpack(jnp.float32)

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        product: Array = matmul.linear(x, matrix, live, self.card)
        return product

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        product: Array = matmul.grouped_linear(x, matrix, sizes, self.card)
        return product
