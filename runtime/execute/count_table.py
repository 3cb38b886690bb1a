"""The device's side of the penalty counts, which `schedule/penalty_counts.py` describes.

A small program of its own updates them just before the step, so a step with no penalty pays nothing for them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32, UInt16

from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import MAX_COUNT, abstract_last_tokens, resolve_in_flight
from tomlm.runtime.schedule.penalty_counts import MAX_NEW_TOKENS
from tomlm.runtime.schedule.step import NO_TOKEN, CountLoad, CountUpdates

# These are the columns of a row's packed updates.
SLOT, IN_FLIGHT = 0, 1
SETTLED = slice(2, 2 + MAX_NEW_TOKENS)
TENTATIVE = slice(SETTLED.stop, SETTLED.stop + MAX_NEW_TOKENS)


def abstract_table(placement: Placement, vocab: int) -> jax.ShapeDtypeStruct:
    return placement.abstract((placement.manifest.max_sequences, vocab), np.uint16)


def loaded_counts(load: CountLoad, vocab: int) -> UInt16[np.ndarray, " vocab"]:
    """Count a sequence's tokens on the host, in the form of `LogitEdits.counts`."""
    prompt, generated = np.array(load.prompt, np.int64), np.array(load.generated, np.int64)
    counts = np.zeros(vocab, np.uint16)
    counts[prompt[prompt < vocab]] = 1
    tokens, times = np.unique(generated[generated < vocab], return_counts=True)
    counts[tokens] = np.minimum(times + 1, MAX_COUNT)
    return counts


def pack_updates(updates: CountUpdates, rows: int) -> Int32[np.ndarray, "rows columns"]:
    packed = np.full((rows, TENTATIVE.stop), NO_TOKEN, np.int32)
    live = len(updates.slots)
    packed[:live, SLOT], packed[:live, IN_FLIGHT] = updates.slots, updates.in_flight
    for columns, by_row in ((SETTLED, updates.settled), (TENTATIVE, updates.tentative)):
        for row, tokens in by_row.items():
            packed[row, columns.start : columns.start + len(tokens)] = tokens
    return packed


def lower_update(placement: Placement, rows: int, vocab: int) -> jax.stages.Lowered:
    """The program overwrites both the table and the sampler's counts, so neither moves in memory."""
    update = jax.jit(_update, donate_argnames=("table", "counts"), keep_unused=True)
    counts = placement.abstract((rows, vocab), np.uint16)
    packed = placement.abstract((rows, TENTATIVE.stop), np.int32)
    return placement.lower(update, abstract_table(placement, vocab), counts, packed, abstract_last_tokens(placement))


def _update(
    table: UInt16[Array, "slots vocab"],
    counts: UInt16[Array, "rows vocab"],
    packed: Int[Array, "rows columns"],
    last_tokens: Int[Array, " most"],
) -> tuple[UInt16[Array, "slots vocab"], UInt16[Array, "rows vocab"]]:
    # A row with no slot adds no token, and has no penalty, so it may read any slot.
    slots = jnp.clip(packed[:, SLOT], 0, len(table) - 1)
    table = add_tokens(table, slots, resolve_in_flight(packed[:, IN_FLIGHT : SETTLED.stop], last_tokens))
    return table, add_tokens(table[slots], jnp.arange(len(counts)), packed[:, TENTATIVE])


def add_tokens(
    counts: UInt16[Array, "lines vocab"], lines: Int[Array, " rows"], tokens: Int[Array, "rows new"]
) -> UInt16[Array, "lines vocab"]:
    """Count each row's generated tokens in its line. No two rows that have tokens may share a line."""
    tokens = jnp.where(tokens < 0, NO_TOKEN, tokens)  # The step before failed for this row.
    places = (lines[:, None], tokens)
    before = counts.at[places].get(mode="fill", fill_value=0).astype(jnp.int32)
    # Repeats of a token all write the same total, so their order doesn't matter.
    repeats = (tokens[:, :, None] == tokens[:, None, :]).sum(2, dtype=jnp.int32)
    after = jnp.minimum(jnp.maximum(before, 1) + repeats, MAX_COUNT)
    return counts.at[places].set(after.astype(jnp.uint16), mode="drop")
