"""Keeps track of the penalty counts that live on the device.

The device has a table with a slot for each row of a step. A slot counts one sequence's tokens. It is loaded whole when
the sequence takes it, and after that each step adds only the new tokens, which may still be in flight. Tokens that may
be taken back, such as a draft's, are added to the step's copy of the slot and never to the slot itself.
"""

import dataclasses

from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.schedule.step import MAX_DRAFT, NO_TOKEN, Chunk, CountLoad, CountUpdates
from tomlm.runtime.schedule.work import WorkItem

MAX_NEW_TOKENS = MAX_DRAFT + 1
"""How many known tokens one row can add in a step: a whole draft, and the token after it."""


@dataclasses.dataclass(slots=True)
class _CountSlot:
    number: int
    counted: int | None = None
    """How many of the sequence's tokens the slot has counted, or None until it is loaded."""


class PenaltyCounts:
    """Which sequence holds each slot of the device's table, and how far that slot has counted."""

    def __init__(self, slots: int) -> None:
        self._free = list(reversed(range(slots)))
        self._held: dict[WorkItem, _CountSlot] = {}

    def update(self, penalised: list[tuple[Sequence, Chunk, int]], rows: int) -> CountUpdates:
        """Plan the updates for a step of `rows` rows, given each penalised sequence with its chunk and first row."""
        held, slots, in_flight = self._held, [NO_SLOT] * rows, [NO_TOKEN] * rows
        updates = CountUpdates([], slots, in_flight, {}, {})
        for sequence, chunk, row in penalised:
            token = chunk.tokens[0]
            if token < 0:  # The sequence sampled in the step before, so its slot lacks only this token.
                slot = held[chunk.item]
                slots[row], in_flight[row], slot.counted = slot.number, token, chunk.stop
            else:
                _catch_up(updates, held.get(chunk.item) or self._take_slot(chunk.item, penalised), sequence, chunk, row)
        return updates

    def release(self, item: WorkItem) -> None:
        if item in self._held:
            self._free.append(self._held.pop(item).number)

    def _take_slot(self, item: WorkItem, penalised: list[tuple[Sequence, Chunk, int]]) -> _CountSlot:
        """Give the item a free slot, or else that of a sequence which sits this step out."""
        if not self._free:
            in_step = {chunk.item for _, chunk, _ in penalised}
            self.release(next(holder for holder in self._held if holder not in in_step))
        slot = self._held[item] = _CountSlot(self._free.pop())
        return slot


def _catch_up(updates: CountUpdates, slot: _CountSlot, sequence: Sequence, chunk: Chunk, first_row: int) -> None:
    """Add the updates for a chunk whose tokens the host knows. Its slot may be new, or some way behind."""
    tokens, settled = sequence.tokens, chunk.total_length - sequence.tentative
    if slot.counted is None or settled - slot.counted > MAX_NEW_TOKENS:
        known, prompt_length = tuple(tokens[:settled]), len(chunk.item.prompt)
        updates.loads.append(CountLoad(slot.number, known[:prompt_length], known[prompt_length:]))
        slot.counted = len(known)
    updates.settled[first_row] = tuple(tokens[slot.counted : settled])
    slot.counted = settled
    for drafted in range(chunk.rows):
        updates.slots[first_row + drafted] = slot.number
        updates.tentative[first_row + drafted] = (*tokens[settled:], *chunk.draft[:drafted])
