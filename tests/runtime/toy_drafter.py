"""A hidden-state drafter for the paged toy. It is exactly right if, and only if, all that the runtime gave it is.

Its slot `p` holds what the toy stores for token `p + 1`, so its cache and its taps each give the toy's sum. Where the
two disagree, it guesses from another row of the table.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.runtime.toy import CONTEXT, PAGE, STATES, VOCAB
from tomlm.core.contract import drafter as contract
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.contract.programs import Port, block_table
from tomlm.core.kernels.operands import Batch
from tomlm.runtime.speculation.costs import RoundCost, StepCost

TABLE = f"{contract.DRAFTER_PREFIX}table"
ROUND = (contract.DRAFT_EXTEND, contract.DRAFT_BEGIN, contract.DRAFT_STEP)


def always_drafting(speculator):
    """Make drafting all but free, since with a tiny model it would seldom pay."""
    speculator.cost = RoundCost(StepCost(1, 0), StepCost(0, 0), StepCost(0, 0), wait=0)
    return speculator


def manifest_with_drafter(manifest, block_slots=0):
    """The drafter's array is the last of the first cache group."""
    taps, (first, *others) = Port(per="token", shape=(1,), dtype="float32"), manifest.cache_groups
    step = manifest.programs["prefill"]
    step = step.model_copy(update={"outputs": step.outputs | {contract.TAPS: taps}})
    widths = [group.table_width for group in manifest.cache_groups]
    info = contract.DrafterInfo(
        name="toy",
        identity="toy",
        taps=("hidden",),
        usual_tokens=4,
        max_tokens=4,
        block_slots=block_slots,
        reads_next_token=True,
        costs=dict.fromkeys(ROUND, contract.DraftCost(weight_bytes=0, multiply_adds=0)),
    )
    programs = {"prefill": step, "decode": step, **contract.drafter_programs(widths, taps, 1, 1, VOCAB, False)}
    changes = {
        "drafter": info,
        "programs": manifest.programs | programs,
        "cache_groups": (first.model_copy(update={"arrays": first.arrays * 2}), *others),
        "weights": manifest.weights | {TABLE: WeightInfo(shape=(STATES, VOCAB), dtype="float32")},
    }
    return manifest.model_copy(update=changes)


def with_drafter(toy, table=None):
    """The toy's compiled form, with a drafter that has this table of logits, or else the toy's own."""
    compiled, table = toy.compiled, np.asarray(toy.table if table is None else table, np.float32)

    def forward(weights, adapters, cache, step):
        ((pool, drafters),) = cache
        outputs, ((pool,),) = compiled.functions["prefill"](weights, adapters, ((pool,),), step)
        return outputs | {contract.TAPS: outputs["hidden"]}, ((pool, drafters),)

    functions = {"prefill": forward, "decode": forward, **dict(zip(ROUND, (_extend, _begin, _step), strict=True))}
    return dataclasses.replace(
        compiled,
        manifest=manifest_with_drafter(compiled.manifest),
        functions=compiled.functions | functions,
        read_weight=lambda name: table if name == TABLE else compiled.read_weight(name),
    )


def _write(cache, tables, slots, values, is_live):
    ((target, pool),) = cache
    pages = jnp.where(is_live, tables[jnp.arange(len(slots)), slots // PAGE], len(pool))
    return ((target, pool.at[pages, slots % PAGE].set(values, mode="drop")),)


def _extend(weights, adapters, cache, inputs):
    taps = inputs[contract.TAPS]
    batch = Batch.of(inputs["offsets"], inputs["lengths"], len(taps), False)
    first_token = jnp.where(batch.positions == 0, taps[:, 0].astype(jnp.int32), 0)
    values = first_token + inputs["next_tokens"] * (batch.positions + 2)
    tables = inputs[block_table(0)][batch.owners]
    return {"features": taps}, _write(cache, tables, batch.positions, values, batch.is_live)


def _begin(weights, adapters, cache, inputs):
    return {"state": inputs["features"]}, cache


def _step(weights, adapters, cache, inputs):
    tables, slots = inputs[block_table(0)], inputs["lengths"] - 1 + inputs["index"]
    values, is_live = inputs["tokens"] * (slots + 2), jnp.arange(len(slots)) < inputs["live"]
    cache = _write(cache, tables, slots, values, is_live & (inputs["index"] > 0))
    cached = cache[0][1][tables].reshape(-1, CONTEXT)
    by_cache = jnp.where(jnp.arange(CONTEXT)[None] <= slots[:, None], cached, 0).sum(1) % STATES
    by_taps = (inputs["state"][:, 0].astype(jnp.int32) + values) % STATES
    logits = weights[TABLE][(2 * by_taps - by_cache) % STATES]
    return {"logits": logits, "state": by_taps.astype(jnp.float32)[:, None]}, cache
