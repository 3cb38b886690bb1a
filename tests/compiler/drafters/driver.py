"""Call a compiled drafter's programs as the runtime would, but with every token given."""

import jax
import jax.numpy as jnp
import numpy as np

from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_EXTEND, DRAFT_STEP, TAPS
from tomlm.core.contract.programs import block_table
from tomlm.runtime.execute.placement import Placement

IDS = np.random.RandomState(0).randint(3, 256, 48).tolist()
LENGTHS = (37, 14)
"""Two sequences draft, each after so many of `IDS`."""
SMALL = {"max_context": 64, "max_step_tokens": 32, "max_sequences": 3}
ROWS, SEQUENCES = SMALL["max_step_tokens"], SMALL["max_sequences"]


def drafts_of(compiled, count):
    """The outputs of `count` steps, each as `[sequences, count, ...]`.

    The prompts go in two steps, and the second has two wrong tokens after each, as a rejected draft would leave.
    """
    manifest, placement = compiled.manifest, Placement(compiled.manifest)
    weights = placement.weights(compiled.read_weight, lambda *_: None)
    groups = manifest.cache_groups
    cache = placement.cache(tuple(SEQUENCES * group.table_width for group in groups))
    tables = {
        block_table(index): np.arange(SEQUENCES * group.table_width, dtype=np.int32).reshape(-1, SEQUENCES).T
        for index, group in enumerate(groups)
    }

    def call(program, weights, cache, **inputs):
        return compiled.functions[program](weights, {}, cache, jax.tree.map(jnp.asarray, tables | inputs))

    def padded(values, size=SEQUENCES):
        return np.pad(np.array(values, np.int32), (0, size - len(values)))

    @jax.jit
    def prefill(weights, cache, inputs):
        outputs, cache = call("prefill", weights, cache, **inputs)
        outputs, cache = call(DRAFT_EXTEND, weights, cache, **{TAPS: outputs[TAPS]}, **inputs)
        return outputs["features"], cache

    @jax.jit
    def draft(weights, cache, features, tokens):
        sequences = {"lengths": padded(LENGTHS), "live": np.int32(len(LENGTHS))}
        begun, cache = call(DRAFT_BEGIN, weights, cache, features=features, tokens=tokens[0], **sequences)

        def step(carried, given):
            (state, cache), (token, index) = carried, given
            outputs, cache = call(DRAFT_STEP, weights, cache, state=state, tokens=token, index=index, **sequences)
            return (outputs.pop("state"), cache), outputs

        return jax.lax.scan(step, (begun["state"], cache), (tokens, np.arange(count, dtype=np.int32)))[1]

    texts = [[*IDS[: length + 1], 9, 9] for length in LENGTHS]
    for spans in ([(0, 21), (0, 5)], [(21, LENGTHS[0] + 2), (5, LENGTHS[1] + 2)]):
        chunks = [text[start : stop + 1] for text, (start, stop) in zip(texts, spans, strict=True)]
        offsets = np.cumsum([0, *(stop - start for start, stop in spans), 0], dtype=np.int32)
        lengths = padded([stop for _, stop in spans])
        inputs = {
            "tokens": padded([token for chunk in chunks for token in chunk[:-1]], ROWS),
            "next_tokens": padded([token for chunk in chunks for token in chunk[1:]], ROWS),
            "positions": padded([slot for span in spans for slot in range(*span)], ROWS),
            "offsets": offsets,
            "lengths": lengths,
            "total_lengths": lengths,
            "settled_lengths": lengths,
            "adapter_slots": np.full(SEQUENCES, -1, np.int32),
        }
        with placement.tracing():
            features, cache = prefill(weights, cache, placement.put(inputs))
    tokens = np.stack([padded([IDS[length + index] for length in LENGTHS]) for index in range(count)])
    with placement.tracing():
        outputs = draft(weights, cache, *placement.put((np.asarray(features)[offsets[1:] - 3], tokens)))
    return {name: np.asarray(array).swapaxes(0, 1)[: len(LENGTHS)] for name, array in outputs.items()}
