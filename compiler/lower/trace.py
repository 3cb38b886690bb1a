"""The residual stream after every sublayer, for finding where two implementations part."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tomlm.compiler.layers.network import Network
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Arrays, CompiledSpec
from tomlm.core.contract.programs import block_table


def trace(compiled: CompiledSpec, ids: Sequence[int]) -> dict[str, Float[np.ndarray, "tokens _width"]]:
    """One pass over `ids` on the plain XLA kernels.

    The labels, in order: `embedding`; `layers.N.BLOCK` for each block, such as `layers.0.attention`; `final_norm`;
    `logits`.
    """
    chosen = compiled.manifest.kernels
    network = Network.plain(Plan.model_validate_json(compiled.plan), chosen.platform, chosen.dtype)
    layout = network.cache_layout("paged", len(ids), len(ids))
    length = jnp.array([len(ids)], jnp.int32)
    given = {
        "tokens": jnp.array(ids, jnp.int32),
        "offsets": jnp.pad(length, (1, 0)),
        "lengths": length,
        "total_lengths": length,
    }
    for index, group in enumerate(layout.groups):
        given[block_table(index)] = jnp.arange(group.table_width, dtype=jnp.int32)[None]

    @jax.jit
    def run(weights: dict[str, object], given: Arrays) -> collections.OrderedDict[str, jax.Array]:
        cache = tuple(
            tuple(jnp.zeros((group.table_width, *array.shape), array.dtype) for array in group.arrays)
            for group in layout.groups
        )
        stages, _ = network.forward(layout, False, weights, {}, cache, given)
        return collections.OrderedDict(stages, logits=network.head(weights, stages["final_norm"], given["lengths"][0]))

    stages = run({name: compiled.read_weight(name) for name in compiled.manifest.weights}, given)
    return {label: np.asarray(stream, np.float32) for label, stream in stages.items()}
