"""Keeps track of the penalty counts that live on the device.

The device has a table with a slot for each row of a step. A slot counts one sequence's tokens. It is loaded whole when
the sequence takes it, and after that each step adds only the new tokens, which may still be in flight. Tokens that may
be taken back, such as a draft's, are added to the step's copy of the slot and never to the slot itself.
"""

import dataclasses
from collections.abc import Iterable

from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.schedule.work import WorkItem

MAX_NEW_TOKENS = 16
"""How many tokens one row can add in a step: a whole draft, and the token after it."""


@dataclasses.dataclass(frozen=True)
class CountLoad:
    """Sets a slot to the counts of these tokens."""

    slot: int
    prompt: tuple[int, ...]
    generated: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class CountUpdates:
    """One step's changes to the counts. The loads come first, and the other lists have an entry for each row."""

    loads: list[CountLoad]
    slots: list[int]
    settled: list[tuple[int, ...]]
    """Tokens to add to the row's slot. A negative token is in flight, as in a chunk."""
    tentative: list[tuple[int, ...]]
    """Tokens that count for this row of this step alone."""


@dataclasses.dataclass(slots=True)
class _CountSlot:
    number: int
    counted: int
    """How many of the sequence's tokens the slot has counted."""


class PenaltyCounts:
    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(slots)))
        self._held: dict[WorkItem, _CountSlot] = {}

    def update(self, sampling: list[tuple[Sequence, int, tuple[int, ...]]], rows: int) -> CountUpdates:
        """Plan the updates for a step of `rows` rows, given each penalised sequence with its first row and draft."""
        updates = CountUpdates([], [NO_SLOT] * rows, [()] * rows, [()] * rows)
        slots, new_tokens = updates.slots, updates.settled
        for sequence, row, draft in sampling:
            tokens, settled = sequence.tokens, sequence.length - sequence.tentative
            slot = self._held.get(sequence.item)
            if slot is None or settled - slot.counted > MAX_NEW_TOKENS:
                slot = slot or self._take_slot(sequence.item, (each.item for each, _, _ in sampling))
                updates.loads.append(_load(slot, sequence))
            slots[row] = slot.number
            if settled > len(tokens):
                new_tokens[row] = (*tokens[slot.counted :], ~sequence.result_row)
            else:
                new_tokens[row] = tuple(tokens[slot.counted : settled])
                for drafted in range(len(draft) + 1):
                    slots[row + drafted] = slot.number
                    updates.tentative[row + drafted] = (*tokens[settled:], *draft[:drafted])
            slot.counted = settled
        return updates

    def release(self, item: WorkItem) -> None:
        if item in self._held:
            self._free.append(self._held.pop(item).number)

    def _take_slot(self, item: WorkItem, in_step: Iterable[WorkItem]) -> _CountSlot:
        """Give the item a free slot, or else that of a sequence which sits this step out."""
        if not self._free:
            needed = set(in_step)
            self.release(next(holder for holder in self._held if holder not in needed))
        slot = self._held[item] = _CountSlot(self._free.pop(), counted=0)
        return slot


def _load(slot: _CountSlot, sequence: Sequence) -> CountLoad:
    """Start the slot again from all the settled tokens that the host knows."""
    assert sequence.item.sampler is not None
    prompt_length = sequence.item.sampler.prompt_length
    known = sequence.tokens[: sequence.length - sequence.tentative]
    slot.counted = len(known)
    return CountLoad(slot.number, tuple(known[:prompt_length]), tuple(known[prompt_length:]))
