"""Holds one model's arrays on the devices, and runs the steps that a scheduler plans."""

import dataclasses
import functools
import itertools
import os
from collections import deque
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import Adapters, Arrays, CompiledSpec, Weights
from tomlm.core.contract.manifest import Bucket
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.kernels import graphs
from tomlm.core.kernels.sampling import LogitEdits
from tomlm.runtime.execute import count_table
from tomlm.runtime.execute.drafter_cache import FEATURES
from tomlm.runtime.execute.drafting import DraftBuffer
from tomlm.runtime.execute.executables import Executables
from tomlm.runtime.execute.logit_edits import (
    GrammarMasks,
    abstract_edits,
    neutral_edits,
    with_drafting_biases,
    with_host_edits,
)
from tomlm.runtime.execute.packing import StepBuffer
from tomlm.runtime.execute.page_transfers import PageTransfers
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.execute.reads import answer_reads
from tomlm.runtime.execute.results import Draft, Reading, Sampled, unpack_drafts, unpack_tokens
from tomlm.runtime.execute.step import abstract_last_tokens
from tomlm.runtime.execute.tower import TowerRunner
from tomlm.runtime.execute.warm_weights import load_weights
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.cache.moves import Fill, PageCopy, PageMove, Spill
from tomlm.runtime.schedule.step import CountUpdates, ScheduledStep
from tomlm.runtime.schedule.work import WorkItem

MAX_COMPILE_THREADS = 8


@dataclasses.dataclass(frozen=True)
class PendingStep:
    """A step that the device has been given, and may not have finished."""

    step: ScheduledStep
    results: Any
    outputs: Arrays
    """The program's outputs, which stay on the device. A decode step leaves out the final hidden states."""
    drafts: Any = None
    """What the model's drafter guessed after the step, if it was asked to."""


class ModelRunner:
    """Steps run in the order of their launch. When one is launched, at most one other may be uncollected."""

    def __init__(
        self, compiled: CompiledSpec, pages: tuple[int, ...], vocab: int, progress: Progress, offloads: bool = False
    ) -> None:
        self.pages, self._vocab, self._progress, self._offloads = pages, vocab, progress, offloads
        self._cache: Any = None
        self._last_tokens: Any = None
        self._count_table: Any = None
        self._edits: dict[int, LogitEdits] = {}
        """By number of rows: masks and biases that change nothing, and the array that takes each step's counts."""
        self._buffers: dict[Hashable, deque[StepBuffer]] = {}
        self._draft_buffers: dict[int, DraftBuffer] = {}
        self.open_tower = functools.cache(compiled.open_tower) if compiled.open_tower else None
        self.tower: TowerRunner | None = None
        self._is_cache_empty = True
        self._retired_programs = 0
        self.weights = load_weights(compiled, progress)
        self._use_functions(compiled)
        self._transfers = PageTransfers(self._placement, pages)
        self._allocate()

    @property
    def compilations(self) -> int:
        return self._retired_programs + len(self._programs)

    def replace_functions(self, compiled: CompiledSpec) -> None:
        """Take other functions for the same weights and cache. The adapter slots start empty."""
        compilations = self.compilations
        self._use_functions(compiled)
        self._retired_programs = compilations

    def replace_weights(self, weights: Weights) -> None:
        """Take new values for some weights. The programs take weights as arguments, so they serve as they are."""
        self.weights = self.weights | weights
        self._use_adapters(self._adapters)

    def load_tower(self, pages: tuple[int, ...]) -> None:
        """Load the image tower's weights. If that needs a cache with other `pages`, the present one is dropped."""
        if pages != self.pages:
            self.pages = pages
            self.reset(recompile=True)  # The cache's size is part of each program.
        assert self.open_tower is not None
        self.tower = TowerRunner(self.open_tower(), self._progress)

    def can_retry(self, error: Exception) -> bool:
        """Whether a step that failed with this error may succeed once its program is compiled in a safer way."""
        kernels = self._placement.kernels
        # Another model, or a later program of this one, may have dropped the loops that these programs still have.
        return graphs.drop_loops(kernels, error) or graphs.graph_mode(kernels) != self._graph_mode

    def reset(self, recompile: bool = False) -> None:
        """Drop all that a failed step may have lost: the cache, the adapters and the penalty counts.

        The next step allocates them, since a failure here, for want of memory, would have no request to go to.
        """
        self._cache = self._count_table = None
        self._edits, self._buffers, self._is_cache_empty = {}, {}, True
        self._transfers = PageTransfers(self._placement, self.pages)
        self._use_adapters({})
        if recompile:
            self._retired_programs = self.compilations
            self._start_programs()
            if self.tower is not None:
                self.tower.forget_programs()

    def warm_up(self, reads: bool = True) -> None:
        """Compile every program, in parallel if the cache is still empty."""
        threads = 1
        if self._is_cache_empty:
            # XLA tunes products on copies of their operands. Only one thread's copies would fit beside the cache.
            threads, self._cache = min(os.cpu_count() or 1, MAX_COMPILE_THREADS), None
        self._programs.compile_all(threads, reads)
        if self._cache is None:
            self._allocate()
        for bucket in self.compiled.manifest.buckets:
            self._edits_for(bucket.sequences)

    def is_compiled(self, step: ScheduledStep) -> bool:
        return self._program_key(step) in self._programs

    def launch(self, step: ScheduledStep, grammar_masks: GrammarMasks) -> PendingStep:
        """Hand a step to the device, and return at once."""
        self._transfers.finish_spills()  # They came before the step that is running now.
        if self._cache is None:
            self._allocate()
        self._is_cache_empty = False
        for slot, adapter in step.adapter_loads.items():
            self._load_adapter(slot, adapter)
        self._move_pages(step.page_moves)
        if step.count_updates is not None:
            self._update_counts(step.count_updates, step.bucket.sequences)
        edits = with_host_edits(self._edits_for(step.bucket.sequences), step, grammar_masks)
        key, image_rows = self._program_key(step), []
        if self.tower is not None and key == ("images", step.bucket):
            image_rows.append(self._placement.put(self.tower.rows_for(step.chunks, step.bucket.tokens)))
        buffer = self._next_buffer(key, step.bucket, IMAGE_PREFILL if image_rows else None).pack(step)
        self._cache, self._last_tokens, counts, results, outputs = self._programs[key](
            self._leaves, self._cache, self._last_tokens, buffer, *edits, *image_rows
        )
        if counts is not None:
            self._edits[step.bucket.sequences] = self._edits[step.bucket.sequences]._replace(counts=counts)
        results.copy_to_host_async()
        return PendingStep(step, results, outputs, self._draft(step, outputs[FEATURES]) if step.draft_depth else None)

    def collect(self, pending: PendingStep) -> Sampled:
        """Wait for a step, and return what it sampled."""
        return unpack_tokens(pending.step, np.asarray(pending.results))

    def collect_drafts(self, pending: PendingStep) -> dict[WorkItem, Draft]:
        """Wait for the drafting that followed a step."""
        return unpack_drafts(pending.step, np.asarray(pending.drafts))

    def finish_moves(self, moves: list[PageMove]) -> None:
        """Make moves that have no step to go with, and wait until every spill has arrived."""
        self._move_pages(moves)
        self._transfers.finish_spills()

    def read(self, pending: PendingStep, top: int) -> dict[WorkItem, list[Reading]]:
        """Answer the reads of a step's chunks, each with the `top` likeliest tokens."""
        program = functools.partial(self._programs["read"], self._leaves)
        return answer_reads(program, pending.step.chunks, np.asarray(pending.outputs["hidden"]), top)

    def _use_functions(self, compiled: CompiledSpec) -> None:
        placement = Placement(compiled.manifest)
        # This comes first, so that nothing changes if there is no memory for it.
        self._use_adapters(jax.block_until_ready(placement.adapters()))
        self.compiled, self._placement, self._buffers = compiled, placement, {}
        self._start_programs()

    def _start_programs(self) -> None:
        """Begin again with no step compiled."""
        self._programs = Executables(
            self.compiled, self._placement, self.pages, self._vocab, self._progress, self._offloads
        )
        if self._offloads:  # The last spills may be made while the interpreter exits, when JAX can no longer trace.
            for key in itertools.product(("spill", "fill"), range(len(self.pages))):
                self._programs[key]  # Looking a program up compiles it.
        self._graph_mode = graphs.graph_mode(self._placement.kernels)

    def _use_adapters(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._leaves = jax.tree.leaves((self.weights, adapters))

    def _allocate(self) -> None:
        if not self._adapters:
            self._use_adapters(self._placement.adapters())
        self._last_tokens = self._zeros(abstract_last_tokens(self._placement))
        self._cache = self._placement.cache(self.pages)

    def _draft(self, step: ScheduledStep, features: jax.Array) -> jax.Array:
        """Queue the drafting behind the step that was just launched."""
        manifest, count = self.compiled.manifest, sum(chunk.drafts_next for chunk in step.chunks)
        rows = next(each.sequences for each in manifest.buckets if each.phase == "decode" and each.sequences >= count)
        if rows not in self._draft_buffers:
            self._draft_buffers[rows] = DraftBuffer(manifest, rows)
        buffer = self._draft_buffers[rows].pack(step)
        edits = with_drafting_biases(self._edits_for(rows), step)._replace(counts=self._penalty_counts())
        drafts: jax.Array
        self._cache, drafts = self._programs["draft", rows](
            self._leaves, self._cache, self._last_tokens, features, buffer, edits
        )
        drafts.copy_to_host_async()
        return drafts

    def _move_pages(self, moves: list[PageMove]) -> None:
        for (kind, group), alike in itertools.groupby(moves, lambda move: (type(move), move.group)):
            arrays, run = self._cache[group], list[Any](alike)
            if kind is Spill:
                self._transfers.spill(self._programs["spill", group], arrays, run)
            elif kind is Fill:
                arrays = self._transfers.fill(self._programs["fill", group], arrays, run)
            elif kind is PageCopy:
                for copy in run:
                    arrays = self._programs["copy", group](arrays, np.int32(copy.source), np.int32(copy.target))
            self._cache = (*self._cache[:group], arrays, *self._cache[group + 1 :])

    def _zeros(self, like: jax.ShapeDtypeStruct) -> Any:
        return self._placement.put(np.zeros(like.shape, like.dtype))

    def _program_key(self, step: ScheduledStep) -> Hashable:
        may_have_images = self.tower is not None and step.bucket.phase == "prefill"
        has_images = may_have_images and any(chunk.has_images for chunk in step.chunks)
        return ("images", step.bucket) if has_images else step.bucket

    def _next_buffer(self, key: Hashable, bucket: Bucket, program: str | None) -> StepBuffer:
        """Two buffers take turns, because the device may still be reading the one that the last step was given."""
        buffers = self._buffers.get(key)
        if buffers is None:
            buffers = self._buffers[key] = deque(StepBuffer(self.compiled.manifest, bucket, program) for _ in range(2))
        buffers.rotate()
        return buffers[0]

    def _edits_for(self, rows: int) -> LogitEdits:
        if rows not in self._edits:
            self._edits[rows] = self._placement.put(neutral_edits(abstract_edits(self._placement, rows, self._vocab)))
        return self._edits[rows]

    def _penalty_counts(self) -> Any:
        """The table of counts, which is made when it is first needed."""
        if self._count_table is None:
            self._count_table = self._zeros(count_table.abstract_table(self._placement, self._vocab))
        return self._count_table

    def _update_counts(self, updates: CountUpdates, rows: int) -> None:
        """The counts stay in the edits for later steps, which does no harm to rows that have no penalty."""
        for load in updates.loads:
            counts = count_table.loaded_counts(load, self._vocab)
            self._count_table = self._programs["load counts"](self._penalty_counts(), counts, np.int32(load.slot))
        edits, packed = self._edits_for(rows), count_table.pack_updates(updates, rows)
        update = self._programs["count", rows]
        self._count_table, counts = update(self._penalty_counts(), edits.counts, packed, self._last_tokens)
        self._edits[rows] = LogitEdits(edits.allowed, counts, edits.biases)

    def _load_adapter(self, slot: int, adapter: Adapter) -> None:
        factors = jax.tree.map(lambda array: np.zeros(array.shape[1:], np.float32), self._adapters)
        for site, (down, up) in adapter.factors.items():
            padded_down, padded_up = factors[site]
            padded_down[: len(down)], padded_up[:, : len(down)] = down, up
        self._use_adapters(self._programs["load adapter"](self._adapters, factors, np.int32(slot)))
