"""The plain XLA kernels. They define every signature, and are the twins that faster kernels are tested against."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool
from tomlm.core.kernels.xla import attention, linear


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A set of kernels for one platform. A faster set overrides what it covers, and leaves the rest to these."""

    name: ClassVar[str] = "xla"
    version: ClassVar[int] = 1
    """Rises when a change makes exported functions unusable."""

    platform: str
    dtype: Literal["float32", "bfloat16"]

    @property
    def activation_dtype(self) -> DTypeLike:
        """What layers pass to each other. A CPU has no use for narrow activations."""
        return jnp.float32 if self.platform == "cpu" else jnp.dtype(self.dtype)

    @property
    def page_size(self) -> int:
        return 16 if self.platform == "cpu" else 64

    def tile(self, matrix: Matrix) -> Matrix:
        """Reorder a NumPy matrix for these kernels, once, at load. Given abstract shapes, return abstract shapes."""
        return matrix

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        """Rows of a matrix, in float32."""
        return matrix.take(ids).unpack(jnp.float32)

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        """`x @ matrix.T` in float32. Rows from `live` on are padding: their results are finite and mean nothing."""
        return linear.linear(x, matrix, self._operand_dtype(matrix))

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        """Apply expert 0 to the first `sizes[0]` rows, expert 1 to the next, and so on, in the dtype of `x`.

        The results for rows left over mean nothing, and may be NaN.
        """
        return linear.grouped_linear(x, matrix, sizes, self._operand_dtype(matrix))

    def page_shapes(self, shape: AttentionShape) -> tuple[jax.ShapeDtypeStruct, ...]:
        """One page of each array in a layer's pool."""
        return attention.page_shapes(shape, self.page_size, self.platform)

    def attend(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens kv_heads key_dim"] | None,
        values: Float[Array, "tokens kv_heads value_dim"] | None,
        pool: Pool,
        table: Int[Array, "sequences width"],
        batch: Batch,
        sinks: Float[Array, " heads"] | None = None,
        slopes: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        """Store the new keys and values in place, then attend causally. With no keys, only read the pool.

        Position `p` of sequence `s` lives in page `table[s, p // page_size % width]`, which serves every KV layout.
        Slots that no live query sees may hold anything, NaN included; table entries that none needs are still valid
        page numbers. Padding rows write nothing and get finite results. A sink is one more logit in its head's softmax.
        A slope times (key position - query position) is added to each score.
        """
        if keys is not None:
            pool = attention.write(shape, keys, values, pool, table, batch)
        return attention.read(shape, queries, pool, table, batch, sinks, slopes), pool

    def explain_linear(self, matrix: Matrix) -> str:
        """Which kernel multiplies by this untiled matrix or stack, and why if it is a fallback."""
        return "xla"

    def explain_attention(self, shape: AttentionShape, decoding: bool) -> str:
        """Which kernel attends, and why if it is a fallback."""
        return "xla"

    def _operand_dtype(self, matrix: Matrix) -> DTypeLike:
        return jnp.dtype(matrix.values.dtype if matrix.encoding == "plain" else self.dtype)
