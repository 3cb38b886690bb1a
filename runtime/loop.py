"""The engine's one loop: plan a step, hand it to the device, and deliver the step before it meanwhile."""

import math
import time

from tomlm.core.errors import TomlmError
from tomlm.runtime.execute.runner import Flight, Runner
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.sequence import Sequence
from tomlm.runtime.speculation.speculator import Speculator
from tomlm.runtime.tasks import Task


class Loop:
    """Belongs to one thread at a time. Others only read its counters."""

    def __init__(self, runner: Runner, speculator: Speculator | None) -> None:
        self.runner, self.speculator = runner, speculator
        self.scheduler = Scheduler(runner.compiled.manifest, runner.pages)
        self.steps = self.prompt_tokens = self.generated_tokens = 0
        self.host_seconds = 0.0
        self._tasks: dict[Sequence, Task] = {}
        self._flight: Flight | None = None

    @property
    def is_idle(self) -> bool:
        return not self._tasks and self._flight is None

    def add(self, task: Task) -> None:
        if not task.live:  # Another thread's cancel overtook it.
            return
        self._tasks |= dict.fromkeys(task.sequences, task)
        self.prompt_tokens += task.prompt_tokens
        self.scheduler.add(task.sequences[0])

    def abort(self, task: Task, error: Exception | None = None) -> None:
        for sequence in task.live:
            self._forget(sequence)
        task.abort(self.scheduler, error)

    def abort_all(self, error: Exception | None = None) -> None:
        for task in dict.fromkeys(self._tasks.values()):
            self.abort(task, error)

    def recover(self, error: Exception) -> None:
        """Fail everything, and start again with an empty cache."""
        self._flight = None
        self.abort_all(error)
        fresh = Scheduler(self.runner.compiled.manifest, self.runner.pages)
        fresh.preemptions, fresh.reused_tokens = self.scheduler.preemptions, self.scheduler.reused_tokens
        self.scheduler = fresh
        self.runner.reset()

    def turn(self) -> None:
        runner, speculator = self.runner, self.speculator
        start = time.thread_time()
        if self._flight is not None and self._flight.step.needs_host:
            self._land()
        if speculator is not None and speculator.is_worthwhile(self.scheduler):
            self._land()
            speculator.draft(self.scheduler)
        step = self.scheduler.plan(may_burst=speculator is None)
        flight = None
        if step is not None:
            inputs = runner.pack(step)
            if not runner.is_compiled(step):  # Nobody should wait for a token that is ready.
                self._land()
            flight = runner.launch(step, *inputs)
            self.steps += 1
        elif self._flight is None and self._tasks:
            raise RuntimeError("The scheduler has work and can run none of it.")
        self._land()
        self._flight = flight
        self.host_seconds += time.thread_time() - start

    def _land(self) -> None:
        """Wait for the step in flight, and deliver its results."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        chunks = flight.step.chunks
        sampled = self.runner.tokens(flight)
        readers = [self._tasks[chunk.sequence] for chunk in chunks if chunk.reads and chunk.sequence in self._tasks]
        readings = self.runner.readings(flight, max(task.top_logprobs for task in readers)) if readers else None
        for index, (chunk, tokens) in enumerate(zip(chunks, sampled, strict=True)):
            task = self._tasks.get(chunk.sequence)
            if task is None:  # It ended after this step was planned.
                continue
            if readings and any(math.isnan(value) for reading in readings[index] for value in reading.logprobs):
                self.abort(task, TomlmError("The model gave NaN or infinite logits. Check its weights."))
                continue
            if self.speculator is not None and tokens:
                self.speculator.observe(chunk.sequence, chunk.rows - 1, tokens)
            before = task.generated_tokens
            for arrival in [[token] for token in tokens] if flight.step.burst > 1 else [tokens]:
                if chunk.sequence in task.live:
                    task.receive(self.scheduler, chunk, arrival, readings[index] if readings else [])
            self.generated_tokens += task.generated_tokens - before
            if chunk.sequence not in task.live:
                self._forget(chunk.sequence)

    def _forget(self, sequence: Sequence) -> None:
        self._tasks.pop(sequence, None)
        if self.speculator is not None:
            self.speculator.forget(sequence)
