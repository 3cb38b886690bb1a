"""A runner in plain Python, which knows only what each step tells it, and checks all that it reads."""

import collections
import dataclasses
import pickle
import types

import numpy as np

from tests.runtime.toy import PAGE, WINDOW
from tomlm.runtime.execute.results import Draft, Reading
from tomlm.runtime.execute.runner import PendingStep
from tomlm.runtime.request import Token
from tomlm.runtime.schedule.cache.moves import Fill, PageCopy, Spill
from tomlm.runtime.schedule.penalty_counts import MAX_NEW_TOKENS
from tomlm.runtime.schedule.step import NO_TOKEN

HOST_PAGE_BYTES = 8000


class RetryableError(Exception):
    pass


def next_token(tokens):
    return hash(tuple(tokens)) % 3


def advance_state(page, rollback, meaning, start, tokens, settled):
    """A page of state can go on from any of its tentative tokens, and from no earlier one."""
    if start == 0:
        page.update(meaning=meaning, text=(), settled=0)
    assert page["meaning"] == meaning
    assert page["settled"] <= start <= len(page["text"])
    text = (*page["text"][:start], *tokens)
    page.update(text=text, settled=min(max(settled, page["settled"]), len(text)))
    assert len(text) - page["settled"] <= rollback
    return text


class FakeRunner:
    """Each slot of the cache holds the whole text up to it, and all else that its value depends on."""

    def __init__(self, manifest, pages):
        self.compiled, self.pages = types.SimpleNamespace(manifest=manifest), pages
        self.steps, self.fail_in = [], None
        self.reset()

    def reset(self, recompile=False):
        self.memory = [[{} for _ in range(count)] for count in self.pages]
        self.adapters, self.counts, self.last_tokens, self.uncollected = {-1: None}, {}, [], 0
        self.spills = []

    def load_tower(self, pages):
        self.pages = pages
        self.reset()

    def can_retry(self, error):
        return isinstance(error, RetryableError)

    def is_compiled(self, step):
        return True

    def launch(self, step, grammar_masks):
        self.fail_if("launch")
        assert self.uncollected <= 1
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= step.bucket.tokens
        assert sum(max(chunk.rows, 1) for chunk in step.chunks) <= step.bucket.sequences
        self.steps.append(step)
        self.uncollected += 1
        self.adapters |= {slot: adapter.digest for slot, adapter in step.adapter_loads.items()}
        self.finish_moves([])
        self.move(step.page_moves)

        texts = [self.run(chunk, chunk.start, self.resolve(chunk.tokens)) for chunk in step.chunks]
        rows = [
            (chunk.item, text[: len(text) - later])
            for chunk, text in zip(step.chunks, texts, strict=True)
            for later in reversed(range(chunk.rows))
        ]
        self.check_counts(step, rows)
        self.last_tokens = [next_token(text) for _, text in rows]
        results = self.last_tokens.copy()
        drafts = self.draft(step, texts) if step.draft_depth else None
        for ahead in range(1, step.burst):
            later = [
                dataclasses.replace(chunk, total_length=chunk.total_length + ahead, settled=chunk.settled + ahead)
                for chunk in step.chunks
            ]
            pairs = zip(later, self.last_tokens, strict=True)
            self.last_tokens = [next_token(self.run(chunk, chunk.start + ahead, [token])) for chunk, token in pairs]
            results += self.last_tokens
        return PendingStep(step, results, {"texts": texts}, drafts)

    def draft(self, step, texts):
        """Check the drafter's cache, and scribble on the slots that it may write. One guess in five is wrong."""
        drafts, info = {}, self.compiled.manifest.drafter
        for chunk, text in zip(step.chunks, texts, strict=True):
            if not chunk.drafts_next:
                continue
            kept = list(text[: chunk.total_length])
            while (token := next_token(kept)) in text[len(kept) : len(kept) + 1]:
                kept.append(token)
            length, pages = len(kept), [self.memory[0][page] for page in chunk.block_rows[0]]
            for position, following in enumerate([*kept[1:], token]):
                assert pages[position // PAGE]["drafter", position % PAGE] in (following, None)
            for position in range(length, length + info.slots_ahead(step.draft_depth)):
                pages[position // PAGE]["drafter", position % PAGE] = "scratch"
            kept.append(token)
            for _ in range(step.draft_depth):
                kept.append(next_token(kept) + (hash((*kept, 0)) % 5 == 0))
            drafts[chunk.item] = Draft(kept[length + 1 :], [0.9] * step.draft_depth)
        return drafts

    def collect_drafts(self, pending):
        self.fail_if("collect")
        return pending.drafts

    def move(self, moves):
        """As on a device, a spill arrives only later, and is lost if a step fails first."""
        for move in moves:
            memory = self.memory[move.group]
            match move:
                case PageCopy():
                    memory[move.target] = dict(memory[move.source])
                case Spill():
                    self.spills.append((move.host, pickle.dumps(memory[move.page]).ljust(HOST_PAGE_BYTES)))
                case Fill():
                    self.finish_moves([])
                    memory[move.page] = pickle.loads(move.host.result(timeout=0))

    def finish_moves(self, moves):
        self.move(moves)
        for host, data in self.spills:
            host.set_result(np.frombuffer(data, np.uint8))
        self.spills = []

    def collect(self, pending):
        self.fail_if("collect")
        self.uncollected -= 1
        ids, sampled = iter(pending.results), []
        for chunk in pending.step.chunks * pending.step.burst:
            tokens = [next(ids) for _ in range(chunk.rows)]
            kept = next((row for row, guess in enumerate(chunk.draft) if guess != tokens[row]), len(tokens)) + 1
            sampled.append((chunk, tuple(Token(token, 0.0) for token in tokens[:kept])))
        return sampled

    def read(self, pending, top):
        """A read is answered with the token that would follow."""
        return {
            chunk.item: [Reading([next_token(text[: read.position + 1])], ()) for read in chunk.reads]
            for chunk, text in zip(pending.step.chunks, pending.outputs["texts"], strict=True)
        }

    def fail_if(self, call):
        if self.fail_in == call:
            self.fail_in = None
            raise RetryableError

    def resolve(self, tokens):
        return [self.last_tokens[~token] if token < 0 else token for token in tokens]

    def run(self, chunk, start, tokens):
        """Cache the tokens after what the pages hold, and return the whole text."""
        manifest, adapter = self.compiled.manifest, self.adapters[chunk.adapter_slot]
        assert adapter == (chunk.item.adapter and chunk.item.adapter.digest)
        meaning = adapter, chunk.total_length > (manifest.prefill_again_past or manifest.max_context)
        texts = set()
        for group, memory, row in zip(manifest.cache_groups, self.memory, chunk.block_rows, strict=True):
            if group.layout == "state":
                texts.add(advance_state(memory[row[0]], group.rollback, meaning, start, tokens, chunk.settled))
                continue

            def place(position, group=group, memory=memory, row=row):
                return memory[row[position // PAGE % group.table_width]], position % PAGE

            page, slot = place(max(start - 1, 0))
            text = (*(page[slot][1] if start else ()), *tokens)
            assert len(text) == start + len(tokens)
            first_seen = start - WINDOW + 1 if group.layout == "ring" else 0
            for position in range(max(first_seen, 0), len(text)):
                page, slot = place(position)
                if position >= start:
                    page[slot] = meaning, text[: position + 1]
                assert page[slot] == (meaning, text[: position + 1])
            if group.layout == "contiguous":
                assert list(row) == list(range(row[0], row[-1] + 1))
            texts.add(text)
        (text,) = texts
        if manifest.drafter is not None:
            self.extend_drafter(chunk, start, text)
        assert text[: len(chunk.item.prompt)] == chunk.item.prompt[: len(text)]
        return text

    def extend_drafter(self, chunk, start, text):
        """The drafter's slot holds the token that follows it."""
        for position in range(start, len(text)):
            if chunk.rows and position >= chunk.stop - chunk.rows:
                following = next_token(text[: position + 1])
            elif position + 1 < len(text):
                following = text[position + 1]
            else:  # A probe's branches share a slot, though each goes on with another token.
                following = chunk.next_token if chunk.item.sampler else None
            self.memory[0][chunk.block_rows[0][position // PAGE]]["drafter", position % PAGE] = following

    def check_counts(self, step, rows):
        """Apply the step's updates, and compare each penalised row's counts with those of its text."""
        updates = step.count_updates
        if updates is not None:
            for load in updates.loads:
                assert 0 <= load.slot < max(bucket.sequences for bucket in self.compiled.manifest.buckets)
                self.counts[load.slot] = load.prompt, collections.Counter(load.generated)
            assert max(map(len, [*updates.settled.values(), *updates.tentative.values()]), default=0) <= MAX_NEW_TOKENS
            for row, (slot, token) in enumerate(zip(updates.slots, updates.in_flight, strict=True)):
                for each in self.resolve([*updates.settled.get(row, ()), token]):
                    if each != NO_TOKEN:
                        self.counts[slot][1][each] += 1
        for row, (item, text) in enumerate(rows):
            if item.sampler.has_penalty:
                prompt, generated = self.counts[updates.slots[row]]
                assert prompt == item.prompt
                assert generated + collections.Counter(updates.tentative.get(row)) == collections.Counter(
                    text[len(prompt) :]
                )
