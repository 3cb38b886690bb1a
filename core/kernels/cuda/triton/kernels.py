"""The Triton kernels, as the registry calls them."""

from jaxtyping import Array, Float, Int

from tomlm.core.kernels.cuda.triton import attention
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool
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
        slopes: Float[Array, " heads"] | None,
    ) -> Float[Array, "tokens heads value_dim"]:
        attended: Array = attention.read(shape, self.card, queries, pool, table, batch, sinks, slopes)
        return attended
