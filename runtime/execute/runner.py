"""Holds one model's arrays and programs, and runs the steps that a scheduler plans."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import Adapters, CompiledSpec
from tomlm.core.contract.manifest import Bucket
from tomlm.core.kernels.sampling import LogitEdits
from tomlm.runtime.execute import packing
from tomlm.runtime.execute import step as programs
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.execute.step import READ_CANDIDATES, READ_ROWS
from tomlm.runtime.request import Adapter, Token
from tomlm.runtime.schedule.scheduler import Step


@dataclasses.dataclass(frozen=True)
class Reading:
    """The answer to a `Read`."""

    logprobs: list[float]
    top: tuple[tuple[int, float], ...]


@dataclasses.dataclass(frozen=True)
class Flight:
    """A step that the device has been given, and may not have finished."""

    step: Step
    results: Any
    hidden: Any


class Runner:
    """Programs are compiled ahead of time, so a call can fail but can never compile again."""

    def __init__(self, compiled: CompiledSpec, pages: tuple[int, ...], vocab: int, progress: Progress) -> None:
        self.pages, self.vocab, self._progress = pages, vocab, progress
        self.compilations = 0
        self._cache: Any = None
        self._results: Any = None
        self._weights = Placement(compiled.manifest).weights(compiled.read_weight, progress)
        self.use_functions(compiled)
        self._allocate()

    def use_functions(self, compiled: CompiledSpec) -> None:
        """Take functions for the same weights and cache. The adapter slots start empty."""
        self.compiled, self.placement = compiled, Placement(compiled.manifest)
        self._use_adapters(self.placement.adapters())
        self._programs: dict[Hashable, jax.stages.Compiled] = {}
        self._inputs: dict[Bucket, tuple[packing.BufferLayout, LogitEdits]] = {}
        self._blanks: dict[int, LogitEdits] = {}

    def reset(self) -> None:
        """Drop the cache and the adapters, which a failed step may have lost.

        The next step allocates both, since a failure here, for want of memory, would have no request to go to.
        """
        self._cache = None
        self._use_adapters({})

    def warm_up(self, reads: bool = True) -> None:
        manifest = self.compiled.manifest
        for bucket in manifest.buckets:
            self._step_program(bucket)
            self._bucket_inputs(bucket)
        for group in range(len(manifest.cache_groups)):
            self._copy_program(group)
        if manifest.adapter_slots:
            self._fill_program()
        if reads:
            self._read_program()

    def is_compiled(self, step: Step) -> bool:
        return step.bucket in self._programs

    def pack(self, step: Step) -> tuple[np.ndarray, LogitEdits]:
        """Call this before the scheduler or the step's sequences change."""
        layout, blank = self._bucket_inputs(step.bucket)
        return packing.pack(step, layout), packing.pack_edits(step, blank)

    def launch(self, step: Step, buffer: np.ndarray, edits: LogitEdits) -> Flight:
        if self._cache is None:
            self._use_adapters(self.placement.adapters())
            self._allocate()
        for slot, adapter in step.loads.items():
            self._fill(slot, adapter)
        for group, source, target in step.copies:
            arrays = self._copy_program(group)(self._cache[group], np.int32(source), np.int32(target))
            self._cache = (*self._cache[:group], arrays, *self._cache[group + 1 :])
        program = self._step_program(step.bucket)
        self._results, hidden, self._cache = program(self._leaves, self._cache, buffer, self._results, edits)
        self._results.copy_to_host_async()
        return Flight(step, self._results, hidden)

    def tokens(self, flight: Flight) -> list[list[Token]]:
        """Wait for a step, and give what it sampled for each chunk."""
        return packing.unpack_tokens(flight.step, np.asarray(flight.results))

    def readings(self, flight: Flight, top: int) -> list[list[Reading]]:
        """Answer each chunk's reads, with the `top` likeliest tokens."""
        chunks = flight.step.chunks
        rows: list[tuple[int, tuple[int, ...]]] = []
        offset = 0
        for chunk in chunks:
            for read in chunk.reads:
                starts = range(0, max(len(read.candidates), 1), READ_CANDIDATES)
                rows += [
                    (offset + read.position - chunk.start, read.candidates[at : at + READ_CANDIDATES]) for at in starts
                ]
            offset += len(chunk.tokens)
        results = iter(self._read(np.asarray(flight.hidden), rows, top > 0))

        def answer(candidates: int) -> Reading:
            parts = [next(results) for _ in range(0, max(candidates, 1), READ_CANDIDATES)]
            bits = np.concatenate([part[:READ_CANDIDATES] for part in parts])[:candidates]
            return Reading(bits.view(np.float32).tolist(), packing.unpack_top(parts[0], top))

        return [[answer(len(read.candidates)) for read in chunk.reads] for chunk in chunks]

    def _allocate(self) -> None:
        shape = programs.abstract_results(self.placement)
        self._results = self.placement.put(np.zeros(shape.shape, shape.dtype))
        self._cache = self.placement.cache(self.pages)

    def _read(self, hidden: np.ndarray, rows: list[tuple[int, tuple[int, ...]]], wants_top: bool) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        for start in range(0, len(rows), READ_ROWS):
            block = rows[start : start + READ_ROWS]
            chosen = np.zeros((READ_ROWS, hidden.shape[1]), np.float32)
            candidates = np.zeros((READ_ROWS, READ_CANDIDATES), np.int32)
            for index, (row, ids) in enumerate(block):
                chosen[index], candidates[index, : len(ids)] = hidden[row], ids
            scored = self._read_program()(self._leaves, chosen, candidates, np.bool_(wants_top), np.int32(len(block)))
            results += list(np.asarray(scored)[: len(block)])
        return results

    def _fill(self, slot: int, adapter: Adapter) -> None:
        factors = jax.tree.map(lambda array: np.zeros(array.shape[1:], np.float32), self._adapters)
        for site, (down, up) in adapter.factors.items():
            factors[site][0][: len(down)], factors[site][1][:, : len(down)] = down, up
        self._use_adapters(self._fill_program()(self._adapters, factors, np.int32(slot)))

    def _use_adapters(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._leaves = jax.tree.leaves((self._weights, adapters))

    def _bucket_inputs(self, bucket: Bucket) -> tuple[packing.BufferLayout, LogitEdits]:
        if bucket not in self._inputs:
            rows = bucket.sequences
            if rows not in self._blanks:
                shapes = programs.abstract_edits(self.placement, rows, self.vocab)
                self._blanks[rows] = self.placement.put(
                    LogitEdits(*(packing.blank_edit(shapes, name) for name in LogitEdits._fields))
                )
            self._inputs[bucket] = packing.BufferLayout.of(self.compiled.manifest, bucket), self._blanks[rows]
        return self._inputs[bucket]

    def _step_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._programs.get(bucket) or self._compile(
            bucket,
            f"{bucket.phase} for {bucket.tokens} {'token' if bucket.tokens == 1 else 'tokens'}",
            lambda: programs.lower_step(self.compiled, bucket, self.pages, self.placement, self.vocab),
        )

    def _read_program(self) -> jax.stages.Compiled:
        return self._compile(
            "read", "log-probs", lambda: programs.lower_read(self.compiled, self.placement, self.vocab)
        )

    def _copy_program(self, group: int) -> jax.stages.Compiled:
        return self._compile(group, "page copies", lambda: programs.lower_copy(self.placement, self.pages, group))

    def _fill_program(self) -> jax.stages.Compiled:
        return self._compile("fill", "adapter loading", lambda: programs.lower_fill(self.placement))

    def _compile(self, key: Hashable, what: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        if key not in self._programs:
            self._progress(f"Compiling {what}", 0, 1)
            self._programs[key] = self.placement.compile(lower())
            self._progress(f"Compiling {what}", 1, 1)
            self.compilations += 1
        return self._programs[key]
