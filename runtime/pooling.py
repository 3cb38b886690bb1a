"""The engine of a model that embeds or scores. It packs whole texts into steps, with no padding between them."""

import bisect
import contextlib
import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from tomlm.core.contract.compiled import Arrays, CompiledSpec, Weights
from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.forks import refuse_forked_child
from tomlm.runtime.engine import Engine, Stats
from tomlm.runtime.engine.checks import check_ids
from tomlm.runtime.execute.placement import Placement, Progress, no_progress

Pooled = Float32[np.ndarray, "texts width"]

STEPS_AT_ONCE = 2
"""One step is packed while another runs. On a CPU both run, and each uses the cores that the other leaves idle."""


@dataclasses.dataclass(frozen=True)
class PoolInput:
    """One text, or one pair of texts."""

    ids: Sequence[int]
    types: Sequence[int] = ()
    """The type of each token. With none, all are 0."""
    prompt_length: int = 0
    """How many of the first tokens are a prompt, which some models leave out of the pooling."""


class _Submission:
    """Some inputs, and the promise of their results."""

    def __init__(self, inputs: Sequence[PoolInput], width: int, is_background: bool) -> None:
        self.inputs, self.is_background, self.future = inputs, is_background, Future[Pooled]()
        self.results, self.unfinished = np.empty((len(inputs), width), np.float32), len(inputs)
        self.waiting = sorted(range(len(inputs)), key=self.length)

    def length(self, index: int) -> int:
        return len(self.inputs[index].ids)

    def take_longest(self, room: int) -> int | None:
        """Take the longest waiting input that has at most `room` tokens."""
        fitting = bisect.bisect_right(self.waiting, room, key=self.length)
        return self.waiting.pop(fitting - 1) if fitting else None


_Step = list[tuple[_Submission, int]]
"""The inputs that run together, each as its submission and its number there."""


class PoolingEngine:
    """Any thread may submit. The engine's own threads run the steps, and fill each from all who wait.

    A `generator` is an engine that generates with the same checkpoint. Its weights are used, and not loaded again.
    """

    def __init__(
        self, compiled: CompiledSpec, progress: Progress | None = None, generator: Engine | None = None
    ) -> None:
        refuse_forked_child()
        manifest = self.manifest = compiled.manifest
        assert manifest.pooler is not None
        self.plan, self.info, self.max_context = compiled.plan, manifest.pooler, manifest.max_context
        self._compiled, self._placement = compiled, Placement(manifest)
        if self._placement.lockstep:
            raise TomlmError("A model that embeds or scores runs on one host. Start a copy on each instead.")
        self._progress = progress or no_progress
        self._generator = generator
        theirs = generator.manifest.weights if generator else {}
        self._borrowed = [name for name, info in manifest.weights.items() if theirs.get(name) == info]
        self._own_weights = self._placement.weights(compiled.read_weight, self._progress, skipped=self._borrowed)
        self._programs: dict[Bucket, jax.stages.Compiled] = {}
        self._shared = shared_bucket(manifest)
        self._lock, self._launch_lock = threading.Lock(), threading.Lock()
        self._queue: deque[_Submission] = deque()
        self._workers = ThreadPoolExecutor(STEPS_AT_ONCE, thread_name_prefix="tomlm-engine")
        self._is_closed = False
        self._running = self._steps = self._tokens = 0

    def submit(self, inputs: Sequence[PoolInput], is_background: bool = False) -> Future[Pooled]:
        """Promise a row for each input, in order. Cancelling the future drops those that have not run.

        Background work gets the room that other work leaves in a step.
        """
        refuse_forked_child()
        for each in inputs:
            if not 0 < len(each.ids) <= self.max_context:
                raise TomlmError(f"An input has {len(each.ids):,} tokens. Give from 1 to {self.max_context:,}.")
            check_ids(each.ids, "An input", self.manifest)
        submission = _Submission(inputs, self.info.width, is_background)
        with self._lock:
            if self._is_closed:
                raise TomlmError("The model is closed. Load it again.")
            if inputs:
                self._queue.append(submission)
                for _ in range(min(STEPS_AT_ONCE, len(inputs))):
                    self._workers.submit(self._run_all)
            else:
                submission.future.set_result(submission.results)
        return submission.future

    def warm_up(self) -> None:
        """Compile every program now."""
        with self._launch_lock:
            for bucket in self.manifest.buckets:
                self._program(bucket)

    def stats(self) -> Stats:
        """The engine's counters. Those of the cache, of adapters and of generation are zero."""
        with self._lock:
            waiting = sum(len(each.waiting) for each in self._queue)
        return Stats(
            running=self._running,
            waiting=waiting,
            steps=self._steps,
            prompt_tokens=self._tokens,
            programs=len(self._programs),
        )

    def close(self) -> None:
        """Cancel all work, and wait for the steps that are running."""
        with self._lock:
            self._is_closed, waiting = True, list(self._queue)
        for submission in waiting:
            submission.future.cancel()
        self._workers.shutdown()

    def _run_all(self) -> None:
        """Run steps until none is left."""
        while step := self._next_step():
            try:
                with self._launch_lock:
                    pooled = self._launch([submission.inputs[index] for submission, index in step])
                rows = np.asarray(pooled)
            except Exception as error:
                _fail(step, error)
            else:
                self._collect(step, rows)
            with self._lock:
                self._running -= len(step)

    def _next_step(self) -> _Step:
        """Start from the oldest submission's longest input, and add the longest that still fit."""
        step: _Step = []
        with self._lock:
            self._queue = deque(each for each in self._queue if each.waiting and not each.future.done())
            room = self._shared.tokens
            for submission in sorted(self._queue, key=lambda each: each.is_background):
                while len(step) < self._shared.sequences:
                    index = submission.take_longest(room if step else self.max_context)
                    if index is None:
                        break
                    step.append((submission, index))
                    room -= submission.length(index)
            self._running += len(step)
        return step

    def _launch(self, inputs: list[PoolInput]) -> jax.Array:
        offsets = np.cumsum([0, *(len(each.ids) for each in inputs)])
        buckets = self.manifest.buckets
        bucket = next(each for each in buckets if each.tokens >= offsets[-1] and each.sequences >= len(inputs))
        values = {
            "tokens": np.concatenate([each.ids for each in inputs]),
            "offsets": np.pad(offsets, (0, bucket.sequences - len(inputs)), "edge"),
            "token_types": np.concatenate([each.types or np.zeros(len(each.ids), int) for each in inputs]),
            "prompt_lengths": np.array([each.prompt_length for each in inputs]),
        }
        arrays = {
            name: np.pad(values[name], (0, port.size - len(values[name]))).astype(port.dtype)
            for name, port in self.manifest.programs["pool"].abstract_inputs(bucket.counts).items()
        }
        program = self._program(bucket)
        is_long = bucket.tokens > self._shared.tokens
        if is_long:
            self._check_memory(program, int(offsets[-1]))
        self._steps, self._tokens = self._steps + 1, self._tokens + int(offsets[-1])
        pooled: jax.Array = program(self._weights(), arrays)
        return pooled.block_until_ready() if is_long else pooled  # There may be no memory for two long texts.

    def _weights(self) -> Weights:
        """The generator's weights are looked up for each step, since they can be updated."""
        theirs = self._generator.weights if self._generator else {}
        return self._own_weights | {name: theirs[name] for name in self._borrowed}

    def _collect(self, step: _Step, rows: Pooled) -> None:
        for (submission, index), row in zip(step, rows, strict=False):
            if not np.isfinite(row).all():
                _fail([(submission, index)], TomlmError("The model gave NaN or infinite values. Check its weights."))
            submission.results[index] = row
            with self._lock:
                submission.unfinished -= 1
                is_finished = not submission.unfinished
            if is_finished:
                with contextlib.suppress(InvalidStateError):  # It was cancelled, or has failed already.
                    submission.future.set_result(submission.results)

    def _program(self, bucket: Bucket) -> jax.stages.Compiled:
        if bucket not in self._programs:
            stage = f"Preparing a step of {bucket.tokens} tokens"
            self._progress(stage, 0, 1)
            # An encoder's layers are narrow, so XLA's own loops take a large share of a step.
            options = {"xla_cpu_prefer_vector_width": 512} if self._placement.is_cpu else {}
            lowered = lower_pool(self._compiled, bucket, self._placement)
            self._programs[bucket] = self._placement.compile(lowered, options)
            self._progress(stage, 1, 1)
        return self._programs[bucket]

    def _check_memory(self, program: jax.stages.Compiled, tokens: int) -> None:
        """A long text runs in one step, and a host that runs out of memory ends the process without a word."""
        analysis: Any = program.memory_analysis()
        needed, free = analysis.temp_size_in_bytes, self._placement.free_bytes()
        if needed > free:
            raise TomlmError(
                f"A text of {tokens:,} tokens needs {needed:,} bytes, and {free:,} are free. "
                "Shorten it, or lower --max-context and crop it."
            )


def shared_bucket(manifest: Manifest) -> Bucket:
    """The largest bucket that texts share. Any larger one is for a single long text."""
    return max(manifest.buckets, key=lambda bucket: (bucket.sequences, bucket.tokens))


def lower_pool(compiled: CompiledSpec, bucket: Bucket, placement: Placement) -> jax.stages.Lowered:
    """Lower the `pool` program for one bucket. Compile the result with `placement.compile`."""
    inputs = placement.abstract_inputs(compiled.manifest.programs["pool"], bucket.counts)
    return placement.lower(jax.jit(functools.partial(_pooled, compiled)), placement.abstract_weights(), inputs)


def _pooled(compiled: CompiledSpec, weights: Weights, inputs: Arrays) -> jax.Array:
    outputs, _ = compiled.functions["pool"](weights, {}, (), inputs)
    return outputs["pooled"]


def _fail(step: _Step, error: Exception) -> None:
    for submission, _ in step:
        with contextlib.suppress(InvalidStateError):
            submission.future.set_exception(error)
