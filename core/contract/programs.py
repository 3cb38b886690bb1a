"""A compiled model's programs, each declared by its named inputs and outputs.

Packing a step, making abstract arguments and exporting all follow these declarations, so a new input or output is one
more entry in a table.
"""

from collections.abc import Sequence
from typing import Literal

import jax

from tomlm.core.contract.record import Record


class Counts(Record):
    """How many tokens, sequences and rows one call of a program has room for."""

    tokens: int = 0
    sequences: int = 0
    rows: int = 0


class Port(Record):
    """One input or output: an array that holds an element of this `shape` for each token, sequence or row.

    There is one more `boundary` than there are sequences. A port per `call` has no leading axis.
    """

    per: Literal["token", "sequence", "boundary", "row", "call"]
    shape: tuple[int, ...] = ()
    dtype: str = "int32"

    def abstract(self, counts: Counts) -> jax.ShapeDtypeStruct:
        leading = {
            "token": (counts.tokens,),
            "sequence": (counts.sequences,),
            "boundary": (counts.sequences + 1,),
            "row": (counts.rows,),
            "call": (),
        }
        return jax.ShapeDtypeStruct((*leading[self.per], *self.shape), self.dtype)


class Program(Record):
    """The signature of one function of a compiled model. An exported function takes its ports in this order."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    stateful: bool
    """Whether it is given the adapters and the cache. If not, both are empty."""

    def abstract_inputs(self, counts: Counts) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: port.abstract(counts) for name, port in self.inputs.items()}


def block_table(group: int) -> str:
    """The name of the input that lists each sequence's pages in this cache group."""
    return f"block_table.{group}"


def text_programs(table_widths: Sequence[int], hidden_size: int, vocab_size: int, dtype: str) -> dict[str, Program]:
    """The programs of a model that continues text. `dtype` is that of its activations.

    `prefill` and `decode` take the packed tokens of many sequences, padded to a bucket. Live sequences come first, and
    the others have no tokens and length 0. In `decode`, each live sequence has one token.

    | Input           | Meaning                                                                                   |
    |-----------------|-------------------------------------------------------------------------------------------|
    | `offsets`       | Sequence `s` owns `tokens[offsets[s]:offsets[s + 1]]`                                     |
    | `lengths`       | Tokens cached once this step is done                                                      |
    | `total_lengths` | Tokens known so far, cached or not. `Manifest.prefill_again_past` is compared with this.  |
    | `block_table.N` | Pages in cache group N. Every entry, used or not, is a valid page number.                 |
    | `adapter_slots` | -1 for the base model                                                                     |

    `head` is a program apart, so that only the rows that matter pay for the vocabulary. Its `live` rows come first.
    """
    step = Program(
        inputs={
            "tokens": Port(per="token"),
            "offsets": Port(per="boundary"),
            "lengths": Port(per="sequence"),
            "total_lengths": Port(per="sequence"),
            **{block_table(group): Port(per="sequence", shape=(width,)) for group, width in enumerate(table_widths)},
            "adapter_slots": Port(per="sequence"),
        },
        outputs={"hidden": Port(per="token", shape=(hidden_size,), dtype=dtype)},
        stateful=True,
    )
    head = Program(
        inputs={"hidden": Port(per="row", shape=(hidden_size,), dtype=dtype), "live": Port(per="call")},
        outputs={"logits": Port(per="row", shape=(vocab_size,), dtype="float32")},
        stateful=False,
    )
    return {"prefill": step, "decode": step, "head": head}


def with_settled_lengths(step: Program) -> Program:
    """The step of a model whose recurrent state can roll back.

    A sequence's later steps may start anywhere from its `settled_lengths` up to its `lengths`, which is at most
    `CacheGroup.rollback` further. If `settled_lengths` is the greater, no token is taken back.
    """
    return step.model_copy(update={"inputs": step.inputs | {"settled_lengths": Port(per="sequence")}})
