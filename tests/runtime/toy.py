"""A model written by hand against the contract, whose every output is an exact function of all that it has cached.

Each token stores a number, and the next token's logits are the row of a table that the visible numbers' sum picks. One
wrong page changes the row. `Toy.logits` works the same sum out with no cache, as the reference.
"""

import dataclasses
import functools
import queue

import jax.numpy as jnp
import numpy as np

from tomlm.core.contract import manifest as contract
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.programs import block_table, text_programs
from tomlm.core.kernels.choice import KernelChoice, choose_kernels
from tomlm.core.kernels.operands import Batch
from tomlm.runtime.request import Adapter, Request, Sampling

PAGE, WINDOW, CHUNK, ROWS, CONTEXT, VOCAB, STATES = 16, 4, 32, 8, 128, 64, 101
GREEDY = Sampling(temperature=0)


def toy_manifest(layouts=("paged",), slots=0, threshold=None, context=CONTEXT, rollback=0):
    widths = {"ring": (WINDOW + CHUNK) // PAGE + 2, "state": 1}
    groups = [
        contract.CacheGroup(
            layout=layout,
            page_size=1 if layout == "state" else PAGE,
            table_width=widths.get(layout, context // PAGE),
            window=WINDOW if layout == "ring" else None,
            arrays=[contract.PageArray(shape=(1 if layout == "state" else PAGE,), dtype="int32")],
            rollback=rollback if layout == "state" else 0,
        )
        for layout in layouts
    ]
    site = contract.AdapterSite(modules=("site",), rows=contract.Rows(groups=1, stride=1, start=0, size=1), inputs=1)
    return contract.Manifest(
        identity=contract.Identity(spec="toy", weights="toy", tokenizer=None),
        vocab_size=VOCAB,
        hidden_size=1,
        max_context=context,
        stop_ids=(),
        prefill_again_past=threshold,
        programs=text_programs([group.table_width for group in groups], 1, VOCAB, "float32"),
        buckets=[
            contract.Bucket(phase="prefill", tokens=CHUNK, sequences=ROWS),
            contract.Bucket(phase="decode", tokens=1, sequences=1),
            contract.Bucket(phase="decode", tokens=ROWS, sequences=ROWS),
        ],
        cache_groups=groups,
        weights={"table": contract.WeightInfo(shape=(STATES + 1, VOCAB), dtype="float32")},
        adapter_sites={"site": site},
        adapter_slots=slots,
        adapter_rank=2,
        kernels=KernelChoice.of(choose_kernels("float32")),
        attention_kernels={},
        tp=1,
        ep=1,
    )


def toy_adapter(shift):
    return Adapter(f"shift {shift}", {"site": (np.full((1, 1), shift, np.float32), np.ones((1, 1), np.float32))})


@dataclasses.dataclass
class Toy:
    """With `table` given, the logits are its row for the last token, and the cache plays no part."""

    layouts: tuple = ("paged",)
    slots: int = 0
    threshold: int | None = None
    table: np.ndarray | None = None

    def __post_init__(self):
        self.is_bigram = self.table is not None
        rows = self.table if self.is_bigram else 2 * np.random.RandomState(0).randn(STATES, VOCAB)
        self.table = np.resize(np.asarray(rows, np.float32), (STATES, VOCAB))
        manifest = toy_manifest(self.layouts, self.slots, self.threshold)
        forward = _forward(self.layouts, self.threshold)
        flag = np.full((1, VOCAB), self.is_bigram, np.float32)  # As data, so that both kinds share their programs.
        functions = {"prefill": forward, "decode": forward, "head": _head}
        self.compiled = CompiledSpec(manifest, "{}", functions, lambda _: np.vstack([self.table, flag]))

    def logits(self, tokens, shift=0):
        if self.is_bigram:
            return self.table[tokens[-1]].astype(np.float64)
        shift += self.threshold is not None and len(tokens) > self.threshold
        values = [(token + shift) * (position + 1) for position, token in enumerate(tokens)]
        total = sum(sum(values[-WINDOW:] if layout == "ring" else values) for layout in self.layouts)
        return self.table[total % STATES].astype(np.float64)

    def logprobs(self, tokens, **options):
        logits = self.logits(tokens, **options)
        return logits - np.logaddexp.reduce(logits)

    def greedy(self, prompt, count, shift=0, sampling=GREEDY):
        tokens = list(prompt)
        for _ in range(count):
            scores, times = (
                self.logits(tokens, shift),
                np.bincount(np.array(tokens[len(prompt) :], int), minlength=VOCAB),
            )
            for token in set(tokens):
                scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
            scores -= sampling.presence_penalty * (times > 0) + sampling.frequency_penalty * times
            tokens.append(int(scores.argmax()))
        return tokens[len(prompt) :]


@functools.cache
def _forward(layouts, threshold):
    """Cached, so that toys of one shape share their programs."""

    def forward(weights, adapters, cache, step):
        batch = Batch.of(step["offsets"], step["lengths"], len(step["tokens"]), False)
        owners, positions, rows = batch.owners, batch.positions, jnp.arange(len(step["tokens"]))
        shifts = (
            jnp.zeros_like(step["lengths"])
            if threshold is None
            else (step["total_lengths"] > threshold).astype(jnp.int32)
        )
        for down, up in adapters.values():
            by_slot = (up @ down)[:, 0, 0].astype(jnp.int32)
            shifts += jnp.where(step["adapter_slots"] >= 0, by_slot[step["adapter_slots"]], 0)
        values = jnp.where(batch.is_live, (step["tokens"] + shifts[owners]) * (positions + 1), 0)
        tables = [step[block_table(group)] for group in range(len(layouts))]
        total, updated = 0, []
        for layout, (pool,), table in zip(layouts, cache, tables, strict=True):
            if layout == "state":
                before = jnp.where(step["lengths"] > jnp.diff(step["offsets"]), pool[table[:, 0], 0], 0)
                earlier = (owners[:, None] == owners[None, :]) & (rows[:, None] >= rows[None, :])
                sums = before[owners] + jnp.where(earlier, values[None, :], 0).sum(1)
                pages = jnp.where(step["lengths"] > 0, table[:, 0], len(pool))
                pool = pool.at[pages, 0].set(sums[step["offsets"][1:] - 1], mode="drop")
            else:
                at = jnp.arange(CONTEXT)
                pages = table[owners][:, at // PAGE % table.shape[1]]
                own = jnp.where(batch.is_live, pages[rows, positions], len(pool))
                pool = pool.at[own, positions % PAGE].set(values, mode="drop")
                ago = positions[:, None] - at[None, :]
                visible = (ago >= 0) & (ago < (WINDOW if layout == "ring" else CONTEXT))
                sums = jnp.where(visible, pool[pages, at[None, :] % PAGE], 0).sum(1)
            total += sums
            updated.append((pool,))
        row = jnp.where(weights["table"][-1, 0] == 1, step["tokens"], total % STATES)
        return {"hidden": row.astype(jnp.float32)[:, None]}, tuple(updated)

    return forward


def _head(weights, adapters, cache, inputs):
    return {"logits": weights["table"][inputs["hidden"][:, 0].astype(jnp.int32)]}, cache


class Sample:
    def __init__(self):
        self.updates = []

    tokens = property(lambda self: [token for update in self.updates for token in update.tokens])
    ids = property(lambda self: [token.id for token in self.tokens])
    last = property(lambda self: self.updates[-1])


def run(engine, *requests, may_fail=False):
    """Submit the requests together, and give all their samples in order."""
    samples, ended = [], queue.SimpleQueue()

    def listen(first, update):
        samples[first + update.sample].updates.append(update)
        if update.finish_reason:
            ended.put(update.error)
        return True

    with engine.together():
        for request in requests:
            engine.submit(request, functools.partial(listen, len(samples)))
            samples += [Sample() for _ in range(request.n)]
    for _ in samples:
        if (error := ended.get(timeout=600)) and not may_fail:
            raise error
    return samples


def ask(prompt, count, sampling=GREEDY, **options):
    return Request(tuple(prompt), count, sampling, **options)


def generate(engine, prompt, count, sampling=GREEDY, **options):
    (sample,) = run(engine, ask(prompt, count, sampling, **options))
    return sample.ids


def prompt_of(length, seed=0, vocab=VOCAB):
    return np.random.RandomState(seed).randint(vocab, size=length).tolist()
