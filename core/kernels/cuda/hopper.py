"""The kernel set for Hopper GPUs. Importing it imports Mosaic, which needs jax 0.11.2."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cuda.mosaic import attention, matmul
from tomlm.core.kernels.cuda.trials import AttentionTrial, MatrixTrial, Trial
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool
from tomlm.core.kernels.xla.attention import write


@dataclasses.dataclass(frozen=True)
class HopperKernels(Kernels):
    """The pool is laid out as XLA's is, so that either phase can fall back by itself."""

    name: ClassVar[str] = "hopper"
    version: ClassVar[int] = 1

    trials: tuple[Trial, ...] = ()
    """What a device must pass before it runs the model that these kernels were chosen for."""
    disabled: tuple[str, ...] = ()
    """The kernels that did not pass."""

    def tile(self, matrix: Matrix) -> Matrix:
        return matrix if matrix.encoding == "plain" or self._matrix_obstacle(matrix) else matmul.tile(matrix)

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return matmul.take(matrix, ids).unpack(jnp.float32) if matrix.tiled else super().embed(matrix, ids)

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        product: Array = matmul.linear(x, matrix, live) if matrix.tiled else super().linear(x, matrix, live)
        return product

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        if self._matrix_obstacle(matrix):
            return super().grouped_linear(x, matrix, sizes)
        product: Array = matmul.grouped_linear(x, matrix, sizes)
        return product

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
        if self._attention_obstacle(shape, batch.decoding):
            return super().attend(shape, queries, keys, values, pool, table, batch, sinks, slopes)
        if keys is not None:
            pool = write(shape, keys, values, pool, table, batch)
        return attention.read(shape, queries, pool[0], table, batch, sinks, slopes), pool

    def explain_linear(self, matrix: Matrix) -> str:
        if matrix.encoding == "plain" and len(matrix.shape) == 2:
            return "xla"
        obstacle = self._matrix_obstacle(matrix)
        return f"xla: {obstacle}" if obstacle else self.name

    def explain_attention(self, shape: AttentionShape, decoding: bool) -> str:
        obstacle = self._attention_obstacle(shape, decoding)
        return f"xla: {obstacle}" if obstacle else self.name

    def _matrix_obstacle(self, matrix: Matrix) -> str | None:
        return matmul.obstacle(matrix) or self._failure(MatrixTrial.of(matrix))

    def _attention_obstacle(self, shape: AttentionShape, decoding: bool) -> str | None:
        return attention.obstacle(shape) or self._failure(AttentionTrial.of(shape, decoding))

    def _failure(self, trial: Trial) -> str | None:
        return f"the {trial.kernel} kernel failed its check on this device" if trial.kernel in self.disabled else None
