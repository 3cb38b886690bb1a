"""Who runs, who waits, and in which order prompts are served.

Prompts go by weighted fair queueing. Each is due at the virtual time when it would be done if all prompts shared the
steps equally, and the one that is due first is served first. A short prompt thus passes long ones, but virtual time
moves on with every step, so each prompt is passed only for so long.

A request with many sequences, such as `n` samples, does not hold up the queue. While some of them run, requests with
fewer sequences may start before the rest.

Background requests yield: while there is an interactive one, they sit out. So that they never starve, a few at a time
are promoted, and then run as interactive requests do until they end.
"""

import bisect

from tomlm.runtime.schedule.sequence import Sequence, Ticket

BACKGROUND_SHARE = 1 / 8
"""Promoted requests are at most this share of a step's rows, and their prompts have this weight."""
COST_STEP = 64
"""Costs are rounded up to this many tokens, so that prompts of much the same length keep their order."""


def place_in_line(sequence: Sequence) -> tuple[float, int]:
    return sequence.ticket.due, sequence.number


class Lineup:
    """The running sequences, and the queues of waiting ones."""

    def __init__(self, max_rows: int) -> None:
        self.running: list[Sequence] = []
        """The running sequences, in the order in which they started."""
        self._queue: list[Sequence] = []
        self._background_queue: list[Sequence] = []
        self._interactive: set[Ticket] = set()
        self._promoted: set[Ticket] = set()
        self._max_promoted = max(int(max_rows * BACKGROUND_SHARE), 1)
        self._virtual_time = 0.0

    @property
    def has_interactive(self) -> bool:
        return bool(self._interactive)

    @property
    def waiting(self) -> list[Sequence]:
        return self._queue + self._background_queue

    @property
    def waiting_count(self) -> int:
        return len(self._queue) + len(self._background_queue)

    @property
    def startable(self) -> list[Sequence]:
        """The queue from which sequences may start now."""
        return self._queue if self._queue or self._interactive else self._background_queue

    def next_to_start(self) -> Sequence | None:
        """The sequence whose turn it is. No other starts before it, even while the pool has no room for it."""
        queue = self.startable
        if not queue:
            return None
        head = queue[0]
        if not head.ticket.running:
            return head
        return next((each for each in queue if each.ticket.sequences < head.ticket.sequences), head)

    def active(self) -> list[Sequence]:
        """The running sequences that don't yield."""
        return [each for each in self.running if not (each.ticket.is_background and self.yields(each))]

    def yields(self, sequence: Sequence) -> bool:
        return self.has_interactive and self._is_unpromoted(sequence.ticket)

    def add(self, sequence: Sequence, cost: int) -> None:
        """Queue a request's first sequence, whose prompts have `cost` tokens to compute."""
        sequence.ticket.due = self._virtual_time + _rounded(cost)
        if not sequence.ticket.is_background:
            self._interactive.add(sequence.ticket)
        self.enqueue(sequence)

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self._queue_of(sequence), sequence, key=place_in_line)

    def start(self, sequence: Sequence) -> None:
        self._dequeue(sequence)
        self.running.append(sequence)
        sequence.is_running = True
        sequence.ticket.running += 1

    def start_forks(self, parent: Sequence, forks: list[Sequence]) -> None:
        after = self.running.index(parent) + 1
        self.running[after:after] = forks
        for fork in forks:
            fork.is_running = True
        parent.ticket.running += len(forks)

    def stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.is_running = False
        sequence.ticket.running -= 1

    def forget(self, sequence: Sequence) -> None:
        """Note the end of a sequence that is not running."""
        self._dequeue(sequence)
        ticket = sequence.ticket
        ticket.sequences -= 1
        if not ticket.sequences:
            self._interactive.discard(ticket)
            self._promoted.discard(ticket)
        elif not ticket.running:  # The smaller requests that were let pass keep their turn.
            smaller = [each.ticket for each in self._queue_of(sequence) if each.ticket.sequences < ticket.sequences]
            if smaller and smaller[-1].due >= ticket.due:
                self._requeue(ticket, due=smaller[-1].due + 1)

    def advance(self, tokens: int, prompts: int) -> None:
        """Count a step of this many tokens, during which this many prompts wanted a share."""
        self._virtual_time += tokens / max(prompts, 1)

    def promote(self) -> None:
        """Fill the places for promoted requests, with the oldest running ones first."""
        while self._interactive and len(self._promoted) < self._max_promoted:
            running = [each for each in self.running if self._is_unpromoted(each.ticket)]
            if not (candidates := running or self._background_queue):
                return
            ticket = candidates[0].ticket
            cost = _rounded(candidates[0].length - candidates[0].cached)
            self._promoted.add(ticket)
            self._requeue(ticket, due=self._virtual_time + cost / BACKGROUND_SHARE)

    def _requeue(self, ticket: Ticket, due: float) -> None:
        """Give a request's waiting sequences a new place, in the queue to which they now belong."""
        queued = [each for each in self.waiting if each.ticket is ticket]
        for queue in (self._queue, self._background_queue):
            queue[:] = [each for each in queue if each.ticket is not ticket]
        ticket.due = due
        for sequence in queued:
            self.enqueue(sequence)

    def _is_unpromoted(self, ticket: Ticket) -> bool:
        return ticket.is_background and ticket not in self._promoted

    def _queue_of(self, sequence: Sequence) -> list[Sequence]:
        return self._background_queue if self._is_unpromoted(sequence.ticket) else self._queue

    def _dequeue(self, sequence: Sequence) -> None:
        queue = self._queue_of(sequence)
        index = bisect.bisect_left(queue, place_in_line(sequence), key=place_in_line)
        if index < len(queue) and queue[index] is sequence:
            del queue[index]


def _rounded(cost: int) -> int:
    return -(-max(cost, 1) // COST_STEP) * COST_STEP
