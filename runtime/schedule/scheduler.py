"""Decides what each step runs. Plain Python: it touches no array, reads no clock and draws no random number.

Invariants, which `check` asserts:
- A sequence is running, waiting, or a follower of one that is. Only running ones hold pages or an adapter slot.
- The references to each page are exactly the running sequences' holdings.
- No step writes to a page that another sequence holds, or that the prefix cache offers.

Sequences are served oldest first and preempted youngest first, and any one of them fits the pool, so all finish.
"""

import bisect
import dataclasses
from collections import OrderedDict

from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.adapter_slots import NO_SLOT, AdapterSlots
from tomlm.runtime.schedule.cache.groups import Extent
from tomlm.runtime.schedule.cache.ledger import Ledger
from tomlm.runtime.schedule.sequence import Read, Sequence

MAX_BURST, MAX_BURST_STOPS = 8, 16
BURST_BYTES = 2**31
"""A burst reads at most this much of weights, which keeps it to about a tenth of a second."""


def longest_burst(manifest: Manifest) -> int:
    """How many tokens one step may decode for a lone sequence.

    A CPU's cores are the host's too, so there the cost of a dispatch can't be hidden. It can only be shared.
    """
    can_burst = manifest.profile.is_host and Bucket(phase="decode", tokens=1, sequences=1) in manifest.buckets
    return max(min(BURST_BYTES // manifest.weight_bytes, MAX_BURST), 1) if can_burst else 1


@dataclasses.dataclass(frozen=True)
class Chunk:
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    """A negative one, `~row`, stands for what that row of the step before samples."""
    horizon: int
    rows: int
    """A token is sampled after each of the last `rows` tokens."""
    reads: list[Read]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.rows + 1 :]


@dataclasses.dataclass(frozen=True)
class Step:
    bucket: Bucket
    chunks: list[Chunk]
    copies: list[tuple[int, int, int]]
    """Group, source page and destination page, to copy in order before the step runs."""
    loads: dict[int, Adapter]
    burst: int = 1
    """Above 1, the device goes on decoding the one chunk until it has this many tokens, or a stop."""

    @property
    def needs_host(self) -> bool:
        """Whether the next step can be planned only when this one's tokens are on the host."""
        return any(
            chunk.rows > 1 or (chunk.rows and chunk.sequence.rules is not None and chunk.sequence.rules.needs_tokens)
            for chunk in self.chunks
        )


class Scheduler:
    """At most one step may be outstanding, its tokens not yet passed to `accept`, when `plan` is called."""

    def __init__(self, manifest: Manifest, pages: tuple[int, ...]) -> None:
        self.ledger = Ledger(manifest.cache_groups, pages)
        self.slots = AdapterSlots(manifest.adapter_slots)
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = self.reused_tokens = 0
        self._threshold, self._longest_burst = manifest.prefill_again_past, longest_burst(manifest)
        self._buckets = sorted(manifest.buckets, key=lambda bucket: bucket.tokens)
        largest = [bucket for bucket in self._buckets if bucket.phase == "prefill"][-1]
        self.max_tokens, self.max_rows = largest.tokens, largest.sequences

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, and any followers that it still has."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence.lease is not None:
            self._evict(sequence)
        sequence.lease = None

    def plan(self, may_burst: bool = False) -> Step | None:
        """The next step, with its pages reserved, or None if nothing can run."""
        if self._threshold is not None:
            for sequence in self.running[::-1]:
                if sequence.wanted and sequence.lease is not None and sequence.lease.salt != self._salt(sequence):
                    self._requeue(sequence)
        chunks: list[Chunk] = []
        tokens = rows = index = 0
        while tokens < self.max_tokens and rows < self.max_rows and (index < len(self.running) or self._admit(chunks)):
            sequence = self.running[index]
            index += 1
            if not sequence.wanted:
                continue
            chunk = self._place(sequence, self.max_tokens - tokens, self.max_rows - rows)
            if chunk is None:
                if index > 1:
                    break
                index = 0  # It was alone, and starts again in an empty pool.
                continue
            chunks.append(chunk)
            tokens, rows = tokens + len(chunk.tokens), rows + max(chunk.rows, 1)
        if not chunks:
            return None
        burst = self._burst(chunks[0]) if may_burst and tokens == len(self.running) == 1 and not self.waiting else 1
        self._advance(chunks, burst)
        bucket = self._bucket(chunks, tokens, rows)
        return Step(bucket, chunks, self.ledger.take_copies(), self.slots.take_loads(), burst)

    def room(self, sequence: Sequence) -> int:
        """How many tokens after its present ones a sequence may run in the same step."""
        room = sequence.limit - sequence.length - 1
        if self._threshold is not None and sequence.length <= self._threshold:
            return min(room, self._threshold - sequence.length)  # Past it, the cached tokens mean something else.
        return room

    def accept(self, chunk: Chunk, tokens: list[int]) -> None:
        """Record the tokens that a chunk gave, and take back what it cached of a rejected draft."""
        sequence = chunk.sequence
        sequence.tokens += tokens
        sequence.unseen -= 1
        if chunk.rows > 1:
            self.truncate(sequence, len(sequence.tokens) - 1)

    def truncate(self, sequence: Sequence, length: int) -> None:
        if sequence.lease is not None and length < sequence.cached:
            self.ledger.truncate(sequence.lease, length)
            sequence.cached = length

    def check(self) -> None:
        assert len(set(self.running)) == len(self.running)
        assert not self.waiting.keys() & set(self.running)
        assert all(sequence.cached == 0 and sequence.slot == NO_SLOT for sequence in self.waiting)
        self.ledger.check([sequence.lease for sequence in (*self.running, *self.waiting) if sequence.lease is not None])

    def _admit(self, chunks: list[Chunk]) -> bool:
        """Start the sequence that has waited longest, if it has room to reach its present length."""
        sequence = next(iter(self.waiting), None)
        if sequence is None or sequence.unseen or not sequence.wanted:
            return False
        if sequence.lease is None or sequence.lease.salt != self._salt(sequence):
            # Part of a page is worth a copy only to a sequence that is all prefill.
            sequence.lease = self.ledger.lease(self._salt(sequence), shares_parts=sequence.rules is None)
        lease = sequence.lease
        # A ring adopts only what it needs to go on, so it could not go back over adopted tokens.
        most = sequence.fork_at if sequence.followers else sequence.length - sequence.tentative - 1
        most = min(most, sequence.reads[0].position) if sequence.reads else most
        reused = self.ledger.adopt(lease, sequence.tokens, most)
        fits = self.ledger.has_room(lease, sequence.length, sequence.limit)
        if not fits and not self.running:  # The pool holds the sequence, but not a copy of its prefix as well.
            self.ledger.release(lease)
            fits, reused = True, 0
        slot = self._slot(sequence) if fits and not self._is_on_its_way(lease.names, reused, most, chunks) else None
        if slot is None:
            self.ledger.release(lease)
            return False
        reused += self.ledger.adopt_part(lease, sequence.tokens[reused : min(reused + self.ledger.block - 1, most)])
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.slot, sequence.cached = slot, reused
        if sequence.reused is None:
            sequence.reused = reused
            self.reused_tokens += reused
        self._fork(sequence)
        return True

    def _is_on_its_way(self, names: list[bytes], reused: int, most: int, chunks: list[Chunk]) -> bool:
        """Whether this step caches the sequence's next block for another, so that one step's wait saves the work."""
        block = reused // self.ledger.block
        return block < min(most // self.ledger.block, len(names)) and any(
            chunk.start < reused + self.ledger.block <= chunk.stop
            and chunk.sequence.lease is not None
            and chunk.sequence.lease.names[block : block + 1] == [names[block]]
            for chunk in chunks
        )

    def _slot(self, sequence: Sequence) -> int | None:
        if sequence.adapter is None:
            return NO_SLOT
        return self.slots.acquire(sequence.adapter, {other.slot for other in self.running})

    def _place(self, sequence: Sequence, tokens: int, rows: int) -> Chunk | None:
        """Reserve pages for a sequence's next chunk, preempting younger sequences and at last itself."""
        assert sequence.lease is not None
        start, stop = sequence.cached, self._chunk_end(sequence, tokens)
        samples = sequence.rules is not None and stop == sequence.length
        draft = sequence.draft[: min(start + tokens - stop, rows - 1)] if samples else []
        sequence.draft = []
        settled = min(start, max(sequence.length - sequence.tentative - 1, 0))
        while not self.ledger.reserve(sequence.lease, Extent(start, stop + len(draft), settled, sequence.limit)):
            if draft:
                draft = []
                continue
            youngest = self.running[-1]
            self._requeue(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return None
        ids = sequence.tokens[start:stop] + [~sequence.row] * (stop > len(sequence.tokens)) + draft
        due = bisect.bisect_left(sequence.reads, stop, key=lambda read: read.position)
        reads, sequence.reads[:due] = sequence.reads[:due], []
        return Chunk(sequence, start, ids, sequence.length, samples + len(draft), reads)

    def _chunk_end(self, sequence: Sequence, tokens: int) -> int:
        assert sequence.lease is not None
        start, stop = sequence.cached, min(sequence.length, sequence.cached + tokens)
        if sequence.followers:
            stop = min(stop, sequence.fork_at)
        if self.ledger.has_state:
            aligned = (stop - stop % self.ledger.block,) if stop == start + tokens else ()
            stop = min([stop, *(pause for pause in sequence.lease.checkpoints + aligned if pause > start)])
        return stop

    def _burst(self, chunk: Chunk) -> int:
        sequence, rules = chunk.sequence, chunk.sequence.rules
        if rules is None or not chunk.rows or rules.needs_tokens or len(rules.stop_ids) > MAX_BURST_STOPS:
            return 1
        assert sequence.lease is not None
        # Bursts start short, so that the first words appear at once.
        burst = min(
            self._longest_burst, self.max_tokens, self.room(sequence) + 1, sequence.length - rules.prompt_length
        )
        extent = Extent(chunk.start, chunk.start + burst, chunk.start, sequence.limit)
        return burst if burst > 1 and self.ledger.reserve(sequence.lease, extent) else 1

    def _advance(self, chunks: list[Chunk], burst: int) -> None:
        """Count the step as run. Later steps queue behind it on the device, so they may rely on what it writes."""
        row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            assert sequence.lease is not None
            sequence.cached = chunk.stop + burst - 1
            if chunk.rows:
                sequence.unseen, sequence.row = sequence.unseen + burst, row + burst - 1
                row += chunk.rows
            self.ledger.publish(sequence.lease, sequence.tokens, sequence.cached)
            self._fork(sequence)

    def _fork(self, leader: Sequence) -> None:
        if not leader.followers or leader.cached != leader.fork_at:
            return
        assert leader.lease is not None
        followers, leader.followers = leader.followers, []
        after = self.running.index(leader) + 1
        self.running[after:after] = followers
        for follower in followers:
            follower.lease = self.ledger.fork(leader.lease, leader.cached)
            follower.cached, follower.slot, follower.reused = leader.cached, leader.slot, leader.reused
        for follower in followers[::-1]:
            if self._salt(follower) != leader.lease.salt:
                self._requeue(follower)

    def _bucket(self, chunks: list[Chunk], tokens: int, rows: int) -> Bucket:
        decodes = tokens == len(chunks) and not any(chunk.reads for chunk in chunks)
        fitting = [bucket for bucket in self._buckets if bucket.tokens >= tokens and bucket.sequences >= rows]
        prefill = next(bucket for bucket in fitting if bucket.phase == "prefill")
        return next((bucket for bucket in fitting if decodes and bucket.phase == "decode"), prefill)

    def _requeue(self, sequence: Sequence) -> None:
        """Free a sequence's pages. It is first in line to be prefilled again, with all that it has generated."""
        self._evict(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.lease is not None
        # A burst that meets a stop doesn't cache it.
        self.ledger.publish(sequence.lease, sequence.tokens[:-1], sequence.cached)
        self.ledger.release(sequence.lease)
        self.running.remove(sequence)
        sequence.cached, sequence.slot, sequence.draft = 0, NO_SLOT, []

    def _salt(self, sequence: Sequence) -> bytes:
        is_long = self._threshold is not None and sequence.length > self._threshold
        return bytes([is_long]) + (b"" if sequence.adapter is None else sequence.adapter.digest.encode())
