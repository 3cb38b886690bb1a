"""Sparse attention in C++, which reads rows where they lie, and chooses keys without sorting them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.sparse.attention import Attended, PagedAttention
from tomlm.core.kernels.sparse.kernel import SparseKernel
from tomlm.core.kernels.sparse.pages import PagedRows
from tomlm.core.kernels.sparse.selection import Indexer, KeyChoice, Shortlist, chosen_slots

LEAST_TASKS = 8
"""A step with fewer queries than this cuts each one's keys into spans, to occupy the threads."""
SHORTEST_SPAN = 64


class CpuSparse(SparseKernel):
    def obstacle(self, has_bias: bool) -> str | None:
        return "the C++ kernel takes no bias" if has_bias else None

    def key_products(
        self,
        queries: Float[Array, "vectors width"],
        keys: PagedRows,
        sequence: Int[Array, ""],
        slot: Int[Array, ""],
        decoding: bool,
    ) -> Float[Array, " vectors"]:
        if not decoding:  # Many queries then share their keys, and XLA's matrix product is the faster.
            return super().key_products(queries, keys, sequence, slot, decoding)
        # The handler gets the axes of a whole tile at once: those of its queries and of its keys.
        result = jax.ShapeDtypeStruct(queries.shape[:1], jnp.float32)
        call = jax.ffi.ffi_call(self._target("key_products"), result, vmap_method="expand_dims")
        products: Array = call(queries, sequence, slot, keys.table, keys.pool[0], every=np.int64(keys.format.every))
        return products

    def keep_best(self, best: Shortlist, scores: Float[Array, "*rows offered"], first: Int[Array, ""]) -> Shortlist:
        results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in best]
        call = jax.ffi.ffi_call(self._target("keep_best"), results, input_output_aliases={0: 0, 1: 1})
        return Shortlist(*call(*best, scores, first))

    def select_indexed(
        self, selection: KeyChoice, indexer: Indexer, batch: Batch
    ) -> Int[Array, "tokens 1 count block"]:
        results = [jax.ShapeDtypeStruct((batch.slots.size, 1, selection.count), each) for each in ("float32", "int32")]
        best = jax.ffi.ffi_call(self._target("keep_best_indexed"), results)(
            indexer.queries,
            indexer.weights,
            batch.offsets,
            batch.lengths,
            indexer.keys.table,
            indexer.keys.pool[0],
            every=np.int64(selection.every),
            open_score=np.float32(selection.open_score),
        )
        return chosen_slots(selection, Shortlist(*best), batch.slots)

    def attend(
        self, attention: PagedAttention, queries: Float[Array, "tokens heads key_dim"], batch: Batch
    ) -> Attended:
        shape, keys, (tokens, heads, _) = attention.shape, attention.keys, queries.shape
        most_keys = (shape.window or keys.capacity) // keys.format.every
        most_keys = most_keys if attention.picks is None else attention.picks.shape[-1]
        spans = min(LEAST_TASKS // (tokens * shape.kv_heads), most_keys // SHORTEST_SPAN) if batch.decoding else 1
        results = [
            jax.ShapeDtypeStruct(each, "float32") for each in ((tokens, heads, shape.value_dim), (tokens, heads))
        ]
        values, logsum = jax.ffi.ffi_call(self._target("attend_rows"), results)(
            queries,
            jnp.zeros(0, jnp.float32) if attention.sinks is None else attention.sinks,
            jnp.zeros((0, 0, 0), jnp.int32) if attention.picks is None else attention.picks,
            batch.offsets,
            batch.lengths,
            keys.table,
            *keys.pool,
            *(attention.values.pool if attention.values else ()),
            spans=np.int64(max(spans, 1)),
            every=np.int64(keys.format.every),
            window=np.int64(shape.window or 0),
            aligned_window=shape.aligned_window,
            latent=shape.latent,
            scale=np.float32(shape.scale),
            cap=np.float32(shape.cap or 0),
        )
        return Attended(values, logsum)

    def _target(self, handler: str) -> str:
        return library.target(handler, self.machine.cpu_build)
