"""Fills one step with chunks of sequences, and reserves their pages.

No step writes to a page that another sequence holds, or that the prefix cache offers.
"""

import bisect
import dataclasses
from collections import abc

from tomlm.core.contract.manifest import Bucket
from tomlm.runtime.schedule.cache.groups import Extent
from tomlm.runtime.schedule.lineup import place_in_line
from tomlm.runtime.schedule.policy import Policy
from tomlm.runtime.schedule.running import RunningSet
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.schedule.step import ONE_TOKEN, Chunk, ScheduledStep, Speculation


class StepBuilder:
    """Builds a single step, from decoding sequences first and then from prompts."""

    def __init__(self, running: RunningSet, policy: Policy, speculation: Speculation) -> None:
        self._running, self._policy, self._speculation = running, policy, speculation
        self._lineup, self._cache = running.lineup, running.cache
        self._tokens_left, self._rows_left = policy.max_tokens, policy.max_rows
        self._chunks: dict[Sequence, Chunk] = {}
        self._is_short_of_pages = False

    def build(self) -> ScheduledStep | None:
        """Return None if nothing can run."""
        lineup = self._lineup
        decoding, prompts = [], []
        for sequence in lineup.active():
            if sequence.is_decoding:
                decoding.append(sequence)
            elif sequence.runnable:
                prompts.append(sequence)
        prompts.sort(key=place_in_line)
        backlog, next_to_start = len(prompts) + len(lineup.startable), lineup.next_to_start()

        first, later = self._policy.divide_rows(decoding, prompts, next_to_start)
        if prompts:  # An image that can't be cut may need most of a step.
            first = first[: self._tokens_left - prompts[0].least_chunk]
        self._place_decodes(first, self._speculation, [*prompts, next_to_start] if next_to_start else prompts)
        if backlog or self._is_short_of_pages:
            self._place_prompts(prompts, backlog)
        if later:
            self._place_decodes(later, ONE_TOKEN, [])
        if not self._chunks:
            return None
        lineup.advance(self._policy.max_tokens - self._tokens_left, backlog)
        nothing_waits = not backlog and not self._is_short_of_pages and len(self._chunks) == len(decoding)
        return self._commit(self._speculation.may_burst and nothing_waits)

    def _add(self, sequence: Sequence, chunk: Chunk) -> None:
        self._chunks[sequence] = chunk
        self._tokens_left -= len(chunk.tokens)
        self._rows_left -= chunk.rows or 1

    def _place_decodes(self, sequences: list[Sequence], speculation: Speculation, prompts: list[Sequence]) -> None:
        """Drafts leave room for the other sequences, and for the least chunk of each of these prompts."""
        drafts, drafting = speculation.drafts, speculation.drafting
        for_prompts = sum(prompt.least_chunk for prompt in prompts) if drafts else 0
        for index, sequence in enumerate(sequences):
            if not (self._rows_left and self._tokens_left):
                return
            if not sequence.is_running:  # It has just been preempted.
                continue
            draft = drafts.get(sequence.item, ()) if drafts else ()
            if draft:
                room = min(self._rows_left - len(prompts), self._tokens_left - for_prompts) - (len(sequences) - index)
                draft = draft[: max(room, 0)]
            drafts_next = sequence.item in drafting
            chunk = None if draft or drafts_next else _steady_decode(sequence)
            if chunk := chunk or self._place(sequence, sequence.length, draft, drafts_next):
                self._add(sequence, chunk)

    def _place_prompts(self, prompts: list[Sequence], backlog: int) -> None:
        """Give chunks to running prompts and start waiting ones, whichever is due first, until the budget is spent."""
        lineup, policy, spent, may_start = self._lineup, self._policy, 0.0, True
        line = prompts[::-1]  # The running prompts that have yet to be served, with the next one last.
        while self._rows_left and self._tokens_left:
            # A sequence that was alone and preempted itself starts again, in an empty pool.
            may_start = may_start and not (self._is_short_of_pages and lineup.running)
            candidates = line[-1:]
            if may_start and (waiting := lineup.next_to_start()):
                candidates.append(waiting)
            if not candidates:
                return
            sequence = min(candidates, key=place_in_line)
            first_in_step = next(iter(self._chunks), sequence)
            is_shared = lineup.has_interactive and first_in_step.ticket is not sequence.ticket
            budget = policy.prefill_budget(backlog, is_shared) - spent
            if budget <= 0:
                return
            if line and sequence is line[-1]:
                line.pop()
            elif self._running.admit(sequence, self._chunks):
                line += self._running.fork(sequence)[::-1]
            else:
                may_start = False
            if not sequence.is_running or sequence in self._chunks:
                continue
            start = sequence.cached
            stop = self._chunk_stop(sequence, policy.longest_chunk(start, budget))
            if stop > start and (chunk := self._place(sequence, stop)):
                self._add(sequence, chunk)
                spent += (stop - start) * policy.token_cost(start)

    def _place(
        self, sequence: Sequence, stop: int, draft: abc.Sequence[int] = (), drafts_next: bool = False
    ) -> Chunk | None:
        """Reserve pages for a sequence's next chunk, preempting others for them. Return None if it gets none.

        Nobody is preempted for the sake of speculation, which is given up first.
        """
        item, start = sequence.item, sequence.cached
        sampler = item.sampler if stop == sequence.length else None
        # A block's last token may have been in flight until now, and this chunk overwrites its state.
        self._cache.prefix.publish(sequence.allocation, sequence.tokens, start)
        while not self._reserve(sequence, stop + len(draft), sequence.settled, drafts_next):
            if drafts_next:
                drafts_next = False
            elif draft:
                draft = ()
            elif not self._preempt_for(sequence):
                return None
        in_flight = [~sequence.result_row] if stop > len(sequence.tokens) else []
        first_read = sequence.reads_planned
        sequence.reads_planned = bisect.bisect_left(item.reads, stop, first_read, key=lambda read: read.position)
        return Chunk(
            item=item,
            start=start,
            stop=stop + len(draft),
            tokens=(*sequence.tokens[start:stop], *in_flight, *draft),
            total_length=sequence.length,
            settled=sequence.settled,
            rows=1 + len(draft) if sampler else 0,
            block_rows=sequence.allocation.block_rows,
            adapter_slot=sequence.adapter_slot,
            prefix_hit=sequence.prefix_hit or 0,
            reads=item.reads[first_read : sequence.reads_planned],
            history=tuple(sequence.tokens) if sampler and sampler.no_repeat_ngram_size else (),
            next_token=sequence.tokens[stop] if stop < len(sequence.tokens) else 0,
            drafts_next=drafts_next,
        )

    def _reserve(self, sequence: Sequence, stop: int, kept: int, drafts_next: bool = False) -> bool:
        """Reserve pages up to `stop`, and for what the drafter writes after it. Tokens from `kept` on are tentative."""
        # Tokens in flight count as unsettled, so that a ring holds on to their pages until these have hashes.
        settled = min(sequence.cached, len(sequence.tokens), max(sequence.length - sequence.tentative - 1, 0))
        lookahead = self._policy.lookahead(self._speculation.depth) if drafts_next else 0
        extent = Extent(sequence.cached, stop, settled, sequence.item.max_length, max(stop - kept, 0), lookahead)
        return self._cache.reserve(sequence.allocation, extent)

    def _preempt_for(self, needy: Sequence) -> bool:
        """Free the pages of one sequence, and return whether the needy one may try again."""
        self._is_short_of_pages = True
        victim = self._policy.next_to_preempt(self._lineup, needy, self._chunks)
        if victim is not None:
            self._running.preempt(victim)
        return victim is not None and victim is not needy

    def _chunk_stop(self, sequence: Sequence, longest: int) -> int:
        """Where a prompt's next chunk ends. That is where it starts if it must wait for a step with more room."""
        start, least, images = sequence.cached, sequence.least_chunk, sequence.item.images
        if least > self._tokens_left:
            return start
        limit = start + min(longest, self._tokens_left)
        stop = min(sequence.fork_at if sequence.forks else sequence.length, limit)
        stop = self._cache.prefix.next_snapshot(sequence.allocation, start, stop, fills_step=stop == limit)
        return max(stop if images is None else images.chunk_stop(start, stop), start + least)

    def _reserve_burst(self, bucket: Bucket) -> int:
        """Reserve pages for as many tokens as this decode step can give each of its sequences, and return how many."""
        chunks, prefix = self._chunks, self._cache.prefix
        burst = self._policy.burst(list(chunks), bucket)
        if burst == 1:
            return 1
        burst = min(burst, 1 + min(map(self._policy.room, chunks)))
        if prefix.has_state:  # It is kept at the end of each block, for a chat's next turn.
            burst = min(burst, *(prefix.block_size - sequence.cached % prefix.block_size for sequence in chunks))
        for sequence, chunk in chunks.items():
            if chunk.start + burst > sequence.allocation.reserved_until:
                if not self._reserve(sequence, chunk.start + burst, kept=chunk.start + burst):
                    return 1
                chunks[sequence] = dataclasses.replace(chunk, block_rows=sequence.allocation.block_rows)
        return burst

    def _commit(self, may_burst: bool) -> ScheduledStep:
        """Count the step as run. Later steps queue behind it on the device, so they may rely on what it writes."""
        chunks, policy = self._chunks, self._policy
        tokens = drafted = 0
        needs_prefill = False
        for chunk in chunks.values():
            tokens += chunk.stop - chunk.start
            if chunk.rows > 1:
                drafted += chunk.rows - 1
            if chunk.reads or (chunk.item.images and chunk.has_images):
                needs_prefill = True
        bucket = policy.bucket(tokens, len(chunks) + drafted, tokens == len(chunks) and not needs_prefill)
        burst = self._reserve_burst(bucket) if may_burst and bucket.phase == "decode" else 1
        page_moves = self._cache.take_moves()  # Those that are asked for below must come after this step.

        prefix, penalised, rows = self._cache.prefix, [], 0
        is_masked = bans_stops = has_biases = ends_block = False
        for sequence, chunk in chunks.items():
            sequence.cached = chunk.stop + burst - 1
            if chunk.rows and (sampler := chunk.item.sampler):
                if sampler.has_penalty:
                    penalised.append((sequence, chunk, rows))
                is_masked = is_masked or sampler.is_masked
                bans_stops = bans_stops or chunk.total_length < sampler.min_length
                has_biases = has_biases or sampler.biases is not None
                sequence.length += burst
                sequence.result_row = rows
                rows += chunk.rows
            if sequence.cached // prefix.block_size > sequence.allocation.published:
                ends_block = True
                prefix.publish(sequence.allocation, sequence.tokens, sequence.cached)
            if sequence.forks:
                self._running.fork(sequence)
        # Penalty counts need all of a burst's tokens. So does a snapshot's hash, which may cover the next token too.
        needs_tokens = burst > 1 and bool(penalised)
        needs_tokens |= ends_block and prefix.has_state and (burst > 1 or policy.hashes_next_token)
        depth = self._speculation.depth
        if depth and not any(chunk.drafts_next for chunk in chunks.values()):
            depth = 0
        return ScheduledStep(
            bucket=bucket,
            chunks=list(chunks.values()),
            page_moves=page_moves,
            adapter_loads=self._running.adapters.take_loads(),
            count_updates=self._running.counts.update(penalised, rows) if penalised else None,
            is_masked=is_masked,
            bans_stops=bans_stops,
            has_biases=has_biases,
            has_drafts=drafted > 0,
            burst=burst,
            draft_depth=depth,
            is_awaited=is_masked or drafted > 0 or depth > 0 or needs_tokens or policy.is_long(tokens * burst),
        )


def _steady_decode(sequence: Sequence) -> Chunk | None:
    """A decoding sequence's chunk in the usual case: a generated token, for a page that is already reserved."""
    item, start, length, allocation = sequence.item, sequence.cached, sequence.length, sequence.allocation
    if not len(item.prompt) <= start < allocation.reserved_until or item.sampler is None or item.sampler.is_masked:
        return None
    token = sequence.tokens[start] if start < len(sequence.tokens) else ~sequence.result_row
    slot, hit = sequence.adapter_slot, sequence.prefix_hit or 0
    # This runs for every row of every step, and keywords are slower.
    return Chunk(item, start, length, (token,), length, sequence.settled, 1, allocation.block_rows, slot, hit)
