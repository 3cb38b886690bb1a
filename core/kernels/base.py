"""What an implementation of each operation must provide. `Kernels` documents the operations themselves."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.machine import Card, Machine
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.sampling import Sampler


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    machine: Machine

    @property
    def card(self) -> Card:
        """The GPU, for a kernel that runs on one."""
        assert self.machine.card is not None
        return self.machine.card


class AttentionKernel(Kernel):
    def obstacle(self, shape: AttentionShape, decoding: bool) -> str | None:
        """Why this kernel can't serve the shape on its machine, or None if it can."""
        return None

    @abc.abstractmethod
    def page_shapes(self, shape: AttentionShape, page_size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Prefill and decode may get different kernels, so all that can serve one machine must agree on this."""

    @abc.abstractmethod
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
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]: ...


def silu_and_mul(product: Float[Array, "rows outputs"]) -> Float[Array, "rows half"]:
    """Each gate, in the first half of a row, scales its partner in the second half."""
    gate, up = jnp.split(product, 2, axis=-1)
    gated: Array = jax.nn.silu(gate) * up
    return gated


class MatmulKernel(Kernel):
    """Products with a weight, dense or over experts. The kernel that tiles a matrix is the only one to read it."""

    def obstacle(self, matrix: Matrix) -> str | None:
        """Why this kernel can't serve the matrix or stack, or None if it can. Tiling must not change the answer."""
        return None

    def tile(self, matrix: Matrix) -> Matrix:
        return matrix

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return matrix.take(ids).unpack(jnp.float32)

    @abc.abstractmethod
    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]: ...

    def swiglu(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]) -> Float[Array, "rows half"]:
        return silu_and_mul(self.linear(x, matrix, live))

    @abc.abstractmethod
    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]: ...


class BlockLinearKernel(Kernel):
    @abc.abstractmethod
    def block_linear(
        self,
        x: Float[Array, "rows blocks inputs"],
        matrices: Float[Array, "blocks _first _second"],
        live: Int[Array, ""],
        transposed: bool,
    ) -> Float[Array, "blocks rows outputs"]: ...


class NormKernel(Kernel):
    @abc.abstractmethod
    def norm(
        self,
        runs: Float[Array, "tokens runs span"],
        eps: float,
        centred: bool,
        gain: Float[Array, " size"] | None,
        bias: Float[Array, " size"] | None,
    ) -> Float[Array, "tokens runs span"]: ...


class ConvolutionKernel(Kernel):
    @abc.abstractmethod
    def convolve(
        self,
        x: Float[Array, "tokens channels"],
        weights: Float[Array, "channels taps"],
        gap: int,
        tails: Float[Array, "pages rows channels"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens channels"], Float[Array, "pages rows channels"]]: ...


class RecurrenceKernel(Kernel):
    def obstacle(self, key_dim: int, value_dim: int, decoding: bool) -> str | None:
        """Why this kernel can't serve a state of this size on its machine, or None if it can."""
        return None

    @abc.abstractmethod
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
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]: ...


class SelectiveScanKernel(Kernel):
    @abc.abstractmethod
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
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "pages heads key_dim value_dim"]]: ...


class SamplingKernel(Kernel):
    def obstacle(self, vocab: int) -> str | None:
        """Why this kernel can't serve a vocabulary of this size on its machine, or None if it can."""
        return None

    @abc.abstractmethod
    def sampler(self, vocab: int, top: int) -> Sampler: ...
