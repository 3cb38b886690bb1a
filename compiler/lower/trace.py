"""Read the residual stream after every sublayer, to find where two implementations part."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.stages import block_state_names
from tomlm.compiler.lower.ports import ExtraPorts
from tomlm.compiler.lower.programs import Provenance, lower
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.sources import already_converted
from tomlm.core.contract.compiled import Arrays, Cache, CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.programs import block_table
from tomlm.core.options import CompileOptions


def trace(
    compiled: CompiledSpec, ids: Sequence[int], equations: Sequence[str] = ()
) -> dict[str, Float[np.ndarray, "tokens _width"]]:
    """Prefill `ids` in one step on the plain XLA kernels, with every block's hidden state as an output.

    The labels, in order: `embedding`; `layers.N.BLOCK` for each block, such as `layers.0.attention`; `final_norm`;
    `logits`. Any `equations`, such as `layers.0.mamba.dt`, come before the last two.
    """
    plan, manifest = read_plan(compiled.plan), compiled.manifest
    names = (
        "embedding",
        *(name for layer in range(len(plan.layers)) for name in block_state_names(plan, layer)),
        *equations,
    )
    traced = lower(
        Network.plain(plan, manifest.kernels.platform, manifest.kernels.dtype),
        already_converted(manifest, compiled.read_weight),
        Provenance.of(manifest),
        CompileOptions(kv_layout="paged", max_context=len(ids), max_step_tokens=len(ids), max_sequences=1),
        ExtraPorts(hidden_states=names),
    )
    weights = jax.device_put({name: traced.read_weight(name) for name in traced.manifest.weights})
    cache, inputs = _empty_cache(traced.manifest), _one_sequence(traced.manifest, ids)
    states, _ = jax.jit(traced.functions["prefill"])(weights, {}, cache, inputs)
    head, _ = jax.jit(traced.functions["head"])(
        weights, {}, (), {"hidden": states["hidden"], "live": np.int32(len(ids))}
    )
    stages = {name: states[name] for name in names} | {"final_norm": states["hidden"], "logits": head["logits"]}
    return {label: np.asarray(stream, np.float32) for label, stream in stages.items()}


def _empty_cache(manifest: Manifest) -> Cache:
    """A cache with just the pages of one sequence."""
    return tuple(
        tuple(jnp.zeros((group.table_width, *array.shape), array.dtype) for array in group.arrays)
        for group in manifest.cache_groups
    )


def _one_sequence(manifest: Manifest, ids: Sequence[int]) -> Arrays:
    inputs = {
        "tokens": list(ids),
        "offsets": [0, len(ids)],
        "lengths": [len(ids)],
        "total_lengths": [len(ids)],
        "last_visible": list(range(len(ids))),
        "adapter_slots": [-1],
        **{block_table(index): [list(range(group.table_width))] for index, group in enumerate(manifest.cache_groups)},
    }
    return {name: jnp.array(values, np.int32) for name, values in inputs.items()}
