"""The operations of sparse attention in plain XLA, which serves every case. A faster kernel overrides them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.core.kernels.base import Kernel
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.sparse.attention import Attended, PagedAttention
from tomlm.core.kernels.sparse.pages import PagedRows
from tomlm.core.kernels.sparse.selection import Indexer, KeyChoice, Shortlist, select_keys
from tomlm.core.kernels.sparse.tiles import PairTiling, tiling_for
from tomlm.core.kernels.xla.linear import contract


class SparseKernel(Kernel):
    @property
    def tiling(self) -> PairTiling:
        return tiling_for(self.machine.platform)

    def obstacle(self, has_bias: bool) -> str | None:
        """Why this kernel can't serve the case on its machine, or None if it can."""
        return None

    def key_products(
        self,
        queries: Float[Array, "vectors width"],
        keys: PagedRows,
        sequence: Int[Array, ""],
        slot: Int[Array, ""],
        decoding: bool,
    ) -> Float[Array, " vectors"]:
        """Each query vector times the row in one slot, which ends a group. Call it only within a `PairFunction`."""
        return contract("vw,w->v", queries, keys.read(sequence, slot, jnp.float32))

    def keep_best(self, best: Shortlist, scores: Float[Array, "*rows offered"], first: Int[Array, ""]) -> Shortlist:
        """Offer each row more candidates, which are numbered from `first`, past all that it has had.

        Of equal scores the earlier wins. A score of -infinity or NaN is never kept.
        """
        count = best.scores.shape[-1]
        # `top_k` gives a tie to the earlier place, but would put NaN first, and the negative zero after the other.
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, jnp.where(scores == 0, 0, scores))
        top, places = jax.lax.top_k(jnp.concatenate([best.scores, scores], axis=-1), count)
        held = jnp.take_along_axis(best.numbers, jnp.minimum(places, count - 1), axis=-1)
        return Shortlist(top, jnp.where(places < count, held, first + places - count))

    def select_indexed(
        self, selection: KeyChoice, indexer: Indexer, batch: Batch
    ) -> Int[Array, "tokens 1 count block"]:
        """What `select_keys` gives for an indexer's score. A block holds at most one key."""

        def score(row: Array, sequence: Array, slot: Array) -> Array:
            products = self.key_products(indexer.queries[row], indexer.keys, sequence, slot, batch.decoding)
            return contract("h,h->", indexer.weights[row], jax.nn.relu(products))

        return select_keys(selection, score, batch, self.tiling, self.keep_best)

    def attend(
        self, attention: PagedAttention, queries: Float[Array, "tokens heads key_dim"], batch: Batch
    ) -> Attended:
        return attention(queries, batch, self.tiling)
