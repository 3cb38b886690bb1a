"""The engine's one loop: plan a step, hand it to the device, and collect the step before it meanwhile."""

import logging
import math

from tomlm.core.errors import TomlmError
from tomlm.runtime.engine.offload import page_identity
from tomlm.runtime.engine.tasks import Task
from tomlm.runtime.execute.logit_edits import GrammarMasks
from tomlm.runtime.execute.results import Reading
from tomlm.runtime.execute.runner import ModelRunner, PendingStep
from tomlm.runtime.schedule.cache.offload import PageStore
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.step import PLAIN, ScheduledStep, Speculation
from tomlm.runtime.schedule.work import WorkItem
from tomlm.runtime.speculation.speculator import Speculator

logger = logging.getLogger(__name__)


class Loop:
    """Passes messages between the tasks, the speculator, the scheduler and the runner, which never call each other.

    It belongs to one thread at a time. Others only read its counters.
    """

    def __init__(self, runner: ModelRunner, speculator: Speculator | None, store: PageStore | None = None) -> None:
        self.runner, self.speculator, self.store = runner, speculator, store
        self.scheduler = Scheduler(runner.compiled.manifest, runner.pages, store)
        self.steps = self.prompt_tokens = self.generated_tokens = 0
        self._tasks: dict[WorkItem, Task] = {}
        self._pending: PendingStep | None = None
        self._max_context = runner.compiled.manifest.max_context
        """The longest sequence that may be added. It is lowered if an image tower takes some of the cache's memory."""
        self._unrecovered: Exception | None = None
        """A fault from which the loop has yet to recover, so that nothing may run."""

    @property
    def is_idle(self) -> bool:
        return not self._tasks and self._pending is None

    def add(self, task: Task) -> None:
        if not task.live:  # Another thread's cancel overtook it.
            return
        if any(item.max_length > self._max_context for item in task.live):  # It was checked before the tower came.
            message = f"The image tower leaves room for a context of {self._max_context:,} tokens."
            self.abort(task, TomlmError(f"{message} Shorten the prompt, or ask for fewer tokens."))
            return
        if self._unrecovered is not None:
            self.recover(self._unrecovered)
        self._tasks |= dict.fromkeys(task.live, task)
        if self._unrecovered is not None:
            self._abandon_all(self._unrecovered)
            return
        self.prompt_tokens += task.prompt_tokens
        self.scheduler.add(list(task.live), task.shared_tokens)

    def abort(self, task: Task, error: Exception | None = None) -> None:
        """End what is left of a task, with an error or else as cancelled."""
        updates = task.last_updates(error)
        for item in list(task.live):
            self._end(task, item)
        for update in updates:
            task.deliver(update)

    def abort_all(self, error: Exception | None = None) -> None:
        for task in dict.fromkeys(self._tasks.values()):
            self.abort(task, error)

    def load_tower(self, pool: PoolSize) -> None:
        """Load the image tower beside a cache of this size. If that is a new size, sequences are prefilled again."""
        if any(item.max_length > pool.max_context for item in self._tasks):
            raise TomlmError(
                f"The image tower leaves room for a context of {pool.max_context:,} tokens, and a running request may "
                "need more. Send the image again once that has ended."
            )
        self._max_context = pool.max_context
        if pool.pages != self.runner.pages:
            self._collect()
            self.finish_offload()
            self.scheduler.restart(pool.pages)
        if self.store is not None and self.store.is_durable and self.runner.open_tower is not None:
            self.store.tower_identity = page_identity(self.runner.open_tower())
        self.runner.load_tower(pool.pages)

    def reset_prefix_cache(self) -> None:
        """Forget every cached page, offloaded or not. Sequences that are under way are prefilled again."""
        self._collect()
        self.finish_offload()
        self.scheduler.restart()
        if self.store is not None:
            self.store.invalidate()
        if self.speculator is not None:
            self.speculator.reset(recompile=False)

    def finish_offload(self) -> None:
        """Once there is no step to come, make the spills that would have gone with it."""
        if self.store is not None and self._unrecovered is None:
            self.runner.finish_moves(self.scheduler.take_page_moves())

    def turn(self) -> None:
        """Launch the next step, and collect the one before it. An awaited step is collected too."""
        step = self.scheduler.plan(PLAIN if self.speculator is None else self._speculate(self.speculator))
        launched = None
        if step is not None:
            masks = self._grammar_masks(step)
            if not self.runner.is_compiled(step):  # A token that is ready should not wait for the compiler.
                self._collect()
            launched = self.runner.launch(step, masks)
            self.steps += 1
        elif self._pending is None and self._tasks:
            raise RuntimeError("The scheduler has work and can run none of it.")
        self._collect()
        self._pending = launched
        if step is not None and step.is_awaited:
            self._collect()

    def recover(self, error: Exception) -> None:
        """Start again with an empty cache after a turn has failed. Requests fail too, unless a retry may succeed."""
        self._pending = None
        try:
            self._start_again(error)
            self._unrecovered = None
        except Exception:
            logger.exception("The engine could not recover from a failed step. It will try again at the next request.")
            self._unrecovered = error
            self._abandon_all(error)

    def _start_again(self, error: Exception) -> None:
        can_retry = self.runner.can_retry(error) and self._unrecovered is None
        self.runner.reset(recompile=can_retry)
        if self.speculator is not None:
            self.speculator.reset(recompile=can_retry)
        if can_retry:
            self.scheduler.restart()
        else:
            logger.debug("A step failed, and every request with it.", exc_info=error)
            # The fault may be the scheduler's own, so it is replaced before anything more is asked of it.
            failed = self.scheduler
            self.scheduler = Scheduler(self.runner.compiled.manifest, self.runner.pages, self.store)
            self.scheduler.count_on_from(failed)
            self.abort_all(error)

    def _abandon_all(self, error: Exception) -> None:
        """Fail every task without the help of the scheduler or the runner, which may be what is broken."""
        tasks, self._tasks = dict.fromkeys(self._tasks.values()), {}
        for task in tasks:
            updates = task.last_updates(error)
            task.live.clear()
            for update in updates:
                task.deliver(update)

    def _speculate(self, speculator: Speculator) -> Speculation:
        scheduler = self.scheduler
        if not speculator.is_worthwhile(scheduler.decoding(), scheduler.running):
            return speculator.idle
        self._collect()
        return speculator.propose(scheduler.decoding(), scheduler.running)

    def _grammar_masks(self, step: ScheduledStep) -> GrammarMasks:
        if not step.is_masked:
            return {}
        return {chunk.item: self._tasks[chunk.item].grammar_masks(chunk) for chunk in step.chunks if chunk.rows}

    def _collect(self) -> None:
        """Wait for the pending step. Each task says what its chunks' results mean, and that is applied here."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        sampled = self.runner.collect(pending)
        readings = self._readings(pending)
        tasks, scheduler, speculator = self._tasks, self.scheduler, self.speculator
        for chunk, tokens in sampled:
            item = chunk.item
            task = tasks.get(item)
            if task is None:  # It ended after this step was planned.
                continue
            if speculator is not None and tokens:
                speculator.observe(item, chunk.rows - 1, tokens)
            update = task.receive(chunk, tokens, readings[item] if chunk.reads else ())
            if update is None:
                scheduler.accept(chunk, ())
                continue
            scheduler.accept(chunk, update.tokens)
            self.generated_tokens += len(update.tokens)
            if update.finish_reason is not None:
                self._end(task, item)
                task.deliver(update)
            elif not task.deliver(update):
                self._end(task, item)
        if speculator is not None and pending.step.draft_depth:  # The drafter ran while the tokens were delivered.
            drafts = self.runner.collect_drafts(pending)
            speculator.receive({item: draft for item, draft in drafts.items() if item in tasks})

    def _readings(self, pending: PendingStep) -> dict[WorkItem, list[Reading]]:
        """Answer the step's reads, and abort each task that gets a NaN."""
        if pending.step.bucket.phase == "decode":
            return {}
        readers = [chunk.item for chunk in pending.step.chunks if chunk.reads and chunk.item in self._tasks]
        if not readers:
            return {}
        readings = self.runner.read(pending, max(self._tasks[item].top_logprobs for item in readers))
        for item in readers:
            if item in self._tasks and any(math.isnan(value) for each in readings[item] for value in each.logprobs):
                self.abort(self._tasks[item], TomlmError("The model gave NaN or infinite logits. Check its weights."))
        return readings

    def _end(self, task: Task, item: WorkItem) -> None:
        task.end(item)
        self._tasks.pop(item, None)
        self.scheduler.remove(item)
        if self.speculator is not None:
            self.speculator.forget(item)
