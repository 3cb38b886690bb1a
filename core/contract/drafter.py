"""What the runtime knows about a drafter that reads its target's hidden states, and how it is called.

Such a drafter is compiled into its target, and the two have one manifest. The drafter's weights are among the
manifest's, and its keys and values are further arrays of the cache groups, so a sequence has one set of pages. The
target's steps gain the output `taps`, and three programs do the rest, whichever kind of drafter it is:

    outputs = prefill(...)                                  # or decode, or image_prefill
    features = draft_extend(outputs.taps, next_tokens)      # after every step, on the same rows
    state = draft_begin(features[row], token)               # the last row that stands, and the token that follows it
    for index in range(count):
        logits, confidence, state = draft_step(state, token, index)
        token = sample(logits)
"""

from collections.abc import Sequence

from tomlm.core.contract.programs import Port, Program, block_table
from tomlm.core.contract.record import Record

TAPS = "taps"
"""The output of the target's steps that the drafter reads."""
DRAFT_EXTEND, DRAFT_BEGIN, DRAFT_STEP = "draft_extend", "draft_begin", "draft_step"
DRAFTER_PREFIX = "drafter."
"""How the names of the drafter's own weights start."""
DRAFTER_PLAN = "drafter"
"""The key under which a model's plan, which is JSON, holds its drafter's."""


class DraftCost(Record):
    """The work of one of the drafter's programs. Of a layer's experts, only those that a token reads are counted."""

    weight_bytes: int
    """The weights that one row reads, on all devices together."""
    multiply_adds: int
    """For each row of the program: a token in `draft_extend`, and a sequence in the others."""


class DrafterInfo(Record):
    """The part of a manifest that only a model with a drafter has."""

    name: str
    """The name of the drafter's spec, for people to read."""
    identity: str
    """A hash of the drafter's spec and weights, on which the contents of a page depend too."""
    is_from_target: bool = False
    """Whether its layers came with the target's own checkpoint."""
    taps: tuple[str, ...]
    """The target's hidden states that lie end to end in `taps`."""
    usual_tokens: int
    """How many tokens it was made to draft in a round."""
    max_tokens: int | None
    """The most that it can draft in a round, if there is a limit."""
    block_slots: int
    """How many slots past a sequence's length `draft_begin` writes."""
    reads_next_token: bool
    """Whether what it caches in a slot depends on the token of the next slot too."""
    costs: dict[str, DraftCost]
    """For each of the three programs."""

    def slots_ahead(self, drafts: int) -> int:
        """How many slots past its length a sequence must have pages for, to draft so many tokens.

        Only the drafter's arrays are written there, and the next `draft_extend` overwrites them.
        """
        return self.block_slots or max(drafts - 1, 0)


def drafter_programs(
    table_widths: Sequence[int], taps: Port, features: int, state: int, vocab_size: int, has_confidence: bool
) -> dict[str, Program]:
    """The drafter's programs. `features` and `state` are the widths of two arrays that only the drafter understands.

    `draft_extend` fills the drafter's cache for the rows of a step, and takes that step's `offsets`, `lengths`,
    `total_lengths` and block tables. Rows that turn out to be rejected do no harm: a later step overwrites them.

    The other two have a row for each sequence, of which the first `live` draft. A sequence that is not live writes
    nothing, whatever its inputs hold.

    | Name          | Meaning                                                                                         |
    |---------------|-------------------------------------------------------------------------------------------------|
    | `next_tokens` | The token that follows each row: the next one of the prompt, or the one that the row sampled    |
    | `features`    | In `draft_begin`, the row of `draft_extend`'s output for slot `lengths - 1`                     |
    | `lengths`     | How many tokens of the sequence the target has cached and kept. It is the same for each `index` |
    | `tokens`      | The token for slot `lengths + index`: first the target's newest, and then each draft in turn    |
    | `index`       | How many tokens were drafted in this round so far                                               |
    | `logits`      | For slot `lengths + index + 1`, over the target's vocabulary. Ids that it never drafts are -inf |
    | `confidence`  | The chance that this draft is accepted if all before it are. Only some drafters give it         |
    """
    per_sequence, per_call = Port(per="sequence"), Port(per="call")
    tables = {block_table(group): Port(per="sequence", shape=(width,)) for group, width in enumerate(table_widths)}
    sequences = {"tokens": per_sequence, "lengths": per_sequence, "live": per_call, **tables}
    state_port = Port(per="sequence", shape=(state,), dtype="float32")
    extend = Program(
        inputs={
            TAPS: taps,
            "next_tokens": Port(per="token"),
            "offsets": Port(per="boundary"),
            "lengths": per_sequence,
            "total_lengths": per_sequence,
            **tables,
        },
        outputs={"features": Port(per="token", shape=(features,), dtype="float32")},
        stateful=True,
    )
    begin = Program(
        inputs={"features": Port(per="sequence", shape=(features,), dtype="float32"), **sequences},
        outputs={"state": state_port},
        stateful=True,
    )
    outputs = {"logits": Port(per="sequence", shape=(vocab_size,), dtype="float32"), "state": state_port}
    if has_confidence:
        outputs["confidence"] = Port(per="sequence", dtype="float32")
    step = Program(inputs={"state": state_port, "index": per_call, **sequences}, outputs=outputs, stateful=True)
    return {DRAFT_EXTEND: extend, DRAFT_BEGIN: begin, DRAFT_STEP: step}
