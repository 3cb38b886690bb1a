"""The operations that layers call. Each goes to the first implementation in the registry that can serve it."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels import host_experts, registry
from tomlm.core.kernels.backends import CPP, FAST_BACKENDS, XLA, Backend
from tomlm.core.kernels.base import AttentionKernel, MatmulKernel, RecurrenceKernel, silu_and_mul
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.machine import Machine
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.profile import profile_of
from tomlm.core.kernels.registry import Implementation, K, Refusal, Verdict
from tomlm.core.kernels.sampling import Sampler
from tomlm.core.kernels.scratch_pages import pages_for_step
from tomlm.core.kernels.sparse.kernel import SparseKernel


@dataclasses.dataclass(frozen=True)
class Kernels(Machine):
    """The kernels for one machine. `Kernels(platform, dtype)` is plain XLA, the twin that the rest are tested against.

    `choose_kernels` gives the fastest.
    """

    only: str | None = XLA.name
    """The one backend to use, with XLA for what it can't serve. None allows them all."""
    disabled: tuple[str, ...] = ()
    """The kernels that failed their check on this card, each named as `Verdict.kernel` names it."""

    @property
    def backends(self) -> tuple[Backend, ...]:
        """The backends other than XLA that can run here."""
        return tuple(backend for backend in FAST_BACKENDS if not self._backend_obstacle(backend))

    @property
    def name(self) -> str:
        return "+".join(backend.name for backend in self.backends) or XLA.name

    @property
    def custom_calls(self) -> tuple[str, ...]:
        """The targets that `jax.export` must be told to allow."""
        return tuple(target for backend in self.backends for target in backend.custom_calls())

    @property
    def activation_dtype(self) -> DTypeLike:
        """What layers pass to each other."""
        return jnp.dtype(profile_of(self.platform).activation_dtype(self.dtype))

    @property
    def page_size(self) -> int:
        return profile_of(self.platform).page_size

    def tile(self, matrix: Matrix) -> Matrix:
        """Reorder a NumPy matrix for its kernel, once, at load. Given abstract shapes, return abstract shapes."""
        return Matrix.of_bands([self._matmul(band)[0].tile(band) for band in matrix.bands])

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        """Look up rows of a matrix, in float32."""
        rows = self._matmul(matrix)[0].embed(matrix.without_order(), ids)
        return rows if matrix.order is None else rows[:, jnp.argsort(matrix.order)]

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        """`x @ matrix.T` in float32. Rows from `live` on are padding: their results are finite and mean nothing."""
        products = []
        for band in matrix.bands:
            inputs = x if band.order is None else x[:, band.order]
            products.append(self._matmul(band)[0].linear(inputs, band.without_order(), live))
        return jnp.concatenate(products, axis=-1)

    def swiglu(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]) -> Float[Array, "rows half"]:
        """`silu(gate) * up`, where `gate` and `up` are the halves of `linear`. A kernel need not store those."""
        if len(matrix.bands) > 1 or matrix.order is not None:
            return silu_and_mul(self.linear(x, matrix, live))
        return self._matmul(matrix)[0].swiglu(x, matrix, live)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        """Apply expert 0 to the first `sizes[0]` rows, expert 1 to the next, and so on, in the dtype of `x`.

        The results for rows left over mean nothing, and may be NaN.
        """
        if host_experts.is_on_host(matrix):
            matrix, sizes = host_experts.fetch_chosen(matrix, sizes, x.shape[0])
        products = []
        for band in matrix.bands:
            inputs = x
            if band.order is not None:
                experts = jnp.sum(jnp.arange(x.shape[0])[:, None] >= jnp.cumsum(sizes)[None, :-1], axis=1)
                inputs = jnp.take_along_axis(x, band.order[experts], axis=1)
            products.append(self._matmul(band)[0].grouped_linear(inputs, band.without_order(), sizes))
        return jnp.concatenate(products, axis=-1)

    def block_linear(
        self,
        x: Float[Array, "rows blocks inputs"],
        matrices: Float[Array, "blocks _first _second"],
        live: Int[Array, ""],
        transposed: bool = False,
    ) -> Float[Array, "blocks rows outputs"]:
        """`x[:, b] @ matrices[b].T` for each block, such as a head, in float32. If `transposed`, there is no `.T`.

        The matrices are a bare array. Rows from `live` on are padding: their results are finite and mean nothing.
        """
        kernel, _ = self._select("block matmul", registry.BLOCK_LINEAR)
        return kernel.block_linear(x, matrices, live, transposed)

    def norm(
        self,
        runs: Float[Array, "tokens runs span"],
        eps: float,
        centred: bool,
        gain: Float[Array, " size"] | None,
        bias: Float[Array, " size"] | None,
    ) -> Float[Array, "tokens runs span"]:
        """Divide each run by its root mean square, in float32. If `centred`, its mean is taken away first.

        Then comes any gain, and any bias. They are a whole number of runs long, and are repeated to fit.
        """
        kernel, _ = self._select("norm", registry.NORM)
        return kernel.norm(runs, eps, centred, gain, bias)

    def page_shapes(self, shape: AttentionShape) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The shape of one page of each array in a layer's pool."""
        return self._attention(shape, decoding=True)[0].page_shapes(shape, self.page_size)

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
        position_bias: PositionBias | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        """Store the new keys and values in place, then attend. With no keys, only read the pool.

        Slot `p` of sequence `s` lives in page `table[s, p // page_size % width]`, which serves every KV layout.
        Slots that no live query sees may hold anything, NaN included; table entries that none needs are still valid
        page numbers. Padding rows write nothing and get finite results. A sink is one more logit in its head's softmax.
        """
        kernel, _ = self._attention(shape, batch.decoding)
        if batch.cache_only:  # XLA drops a read that nothing uses, but not from a kernel that writes too.
            shape = dataclasses.replace(shape, window=1, aligned_window=False, mask="causal")
        batch = dataclasses.replace(batch, last_visible=shape.last_visible(batch))
        return kernel.attend(shape, queries, keys, values, pool, table, batch, sinks, position_bias)

    def attend_uncached(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens kv_heads key_dim"],
        values: Float[Array, "tokens kv_heads value_dim"] | None,
        batch: Batch,
        sinks: Float[Array, " heads"] | None = None,
        position_bias: PositionBias | None = None,
    ) -> Float[Array, "tokens heads value_dim"]:
        """Attend within sequences that are whole in this step, as an encoder's are. Their pages last for this call."""
        pages, table = pages_for_step(batch, self.page_size)
        # Any finite filler serves. Given a constant, XLA makes every layer's pages at the start, and holds them all.
        filler = jnp.isnan(keys[0, 0, 0])
        pool = tuple(jnp.full((pages, *page.shape), filler, page.dtype) for page in self.page_shapes(shape))
        return self.attend(shape, queries, keys, values, pool, table, batch, sinks, position_bias)[0]

    def convolve(
        self,
        x: Float[Array, "tokens channels"],
        weights: Float[Array, "channels taps"],
        gap: int,
        tails: Float[Array, "pages rows channels"],
        pages: Int[Array, " sequences"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens channels"], Float[Array, "pages rows channels"]]:
        """A causal depthwise convolution, whose last tap is the token's own and whose taps are `gap` tokens apart.

        Each sequence's page of `tails` is a ring of its latest inputs, with slot `p` in row `p % rows`.
        """
        kernel, _ = self._select("convolution", registry.CONVOLUTION)
        return kernel.convolve(x, weights, gap, tails, pages, batch)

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
        """For each token, `S = decay * S + outer(k, u)` and the result is `q @ S`.

        `u` is the value, or with a `strength` the delta rule's `strength * (value - k @ S)`, taken after the decay.
        A head has one decay, or one for each key channel, which is a row of `S`.
        """
        kernel, _ = self._recurrence(keys.shape[-1], values.shape[-1], batch.decoding)
        return kernel.linear_recurrence(queries, keys, values, log_decay, strength, states, pages, batch)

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
        """For each token, `S = exp(step * rates) * S + outer(k, v)` and the result is `q @ S`, as in Mamba-1."""
        kernel, _ = self._select("selective scan", registry.SELECTIVE_SCAN)
        return kernel.selective_scan(queries, keys, values, steps, rates, states, pages, batch)

    def sparse(self, has_bias: bool = False) -> SparseKernel:
        """The kernel that scores keys, selects them and attends to rows in pages. It documents those operations."""
        return self._sparse(has_bias)[0]

    def sampler(self, vocab: int, top: int) -> Sampler:
        """A sampler that chooses among the first `vocab` tokens, and can report the `top` likeliest."""
        kernel, _ = self._select("sampling", registry.SAMPLING, lambda kernel: kernel.obstacle(vocab))
        return kernel.sampler(vocab, top)

    def attention_verdict(self, shape: AttentionShape, decoding: bool) -> Verdict:
        return self._attention(shape, decoding)[1]

    def linear_verdict(self, matrix: Matrix) -> Verdict:
        """The verdict for one band of a matrix, or of a stack of experts."""
        return self._matmul(matrix)[1]

    def recurrence_verdict(self, key_dim: int, value_dim: int, decoding: bool) -> Verdict:
        return self._recurrence(key_dim, value_dim, decoding)[1]

    def norm_verdict(self) -> Verdict:
        return self._select("norm", registry.NORM)[1]

    def convolution_verdict(self) -> Verdict:
        return self._select("convolution", registry.CONVOLUTION)[1]

    def selective_scan_verdict(self) -> Verdict:
        return self._select("selective scan", registry.SELECTIVE_SCAN)[1]

    def sparse_verdict(self, has_bias: bool = False) -> Verdict:
        return self._sparse(has_bias)[1]

    def describe(self, verdict: Verdict) -> str:
        """A verdict as users are shown it. The C++ kernels also name the build that this CPU runs."""
        if verdict.backend != CPP.name:
            return str(verdict)
        return f"{verdict} ({library.register(self.cpu_build)})"

    def explain_linear(self, matrix: Matrix) -> str:
        """Which kernel multiplies by this matrix or stack, and why if it is a fallback."""
        return ", ".join(dict.fromkeys(self.describe(self.linear_verdict(band)) for band in matrix.bands))

    def explain_attention(self, shape: AttentionShape, decoding: bool) -> str:
        """Which kernel attends, and why if it is a fallback."""
        return self.describe(self.attention_verdict(shape, decoding))

    def _attention(self, shape: AttentionShape, decoding: bool) -> tuple[AttentionKernel, Verdict]:
        operation = "decode attention" if decoding else "prefill attention"
        return self._select(operation, registry.ATTENTION, lambda kernel: kernel.obstacle(shape, decoding))

    def _matmul(self, matrix: Matrix) -> tuple[MatmulKernel, Verdict]:
        if len(matrix.shape) == 3:
            operation, implementations = "grouped matmul", registry.GROUPED_LINEAR
        elif matrix.encoding == "plain":
            operation, implementations = "matmul", registry.PLAIN_LINEAR
        else:
            operation, implementations = "matmul", registry.QUANTIZED_LINEAR
        return self._select(f"{matrix.encoding} {operation}", implementations, lambda kernel: kernel.obstacle(matrix))

    def _recurrence(self, key_dim: int, value_dim: int, decoding: bool) -> tuple[RecurrenceKernel, Verdict]:
        operation = "decode recurrence" if decoding else "prefill recurrence"
        return self._select(
            operation, registry.RECURRENCE, lambda kernel: kernel.obstacle(key_dim, value_dim, decoding)
        )

    def _sparse(self, has_bias: bool) -> tuple[SparseKernel, Verdict]:
        return self._select("sparse attention", registry.SPARSE, lambda kernel: kernel.obstacle(has_bias))

    def _select(
        self,
        operation: str,
        implementations: Sequence[Implementation[K]],
        obstacle: Callable[[K], str | None] = lambda kernel: None,
    ) -> tuple[K, Verdict]:
        """The first implementation that can serve a case. `obstacle` says why a kernel can't, if it can't."""
        refusals: list[Refusal] = []
        for implementation in implementations:
            backend = implementation.backend
            verdict = Verdict(operation, backend.name, tuple(refusals))
            reason = self._backend_obstacle(backend) or obstacle(implementation.load(self))
            if not reason and verdict.kernel in self.disabled:
                reason = f"the {verdict.kernel} kernel failed its check on this card"
            if not reason:
                return implementation.load(self), verdict
            if backend.is_meant_for(self):
                refusals.append(Refusal(backend.name, reason))
        raise AssertionError(f"the registry's list for {operation} must end with a kernel that serves every case")

    def _backend_obstacle(self, backend: Backend) -> str | None:
        if backend is not XLA and self.only not in (None, backend.name):
            return f"TOMLM_KERNELS={self.only} is set"
        return backend.obstacle(self)
