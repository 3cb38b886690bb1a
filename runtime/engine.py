"""The runtime's front door. Any thread may call it; one thread of its own runs the loop while there is work."""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import logging
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.runtime import checks
from tomlm.runtime.execute.memory import size_pools
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.execute.runner import Runner
from tomlm.runtime.loop import Loop
from tomlm.runtime.request import Listener, Probe, ProbeResult, Request
from tomlm.runtime.schedule.cache import sizing
from tomlm.runtime.speculation.drafters import Drafter, ModelDrafter, NgramDrafter, check_drafting
from tomlm.runtime.speculation.speculator import Speculator
from tomlm.runtime.tasks import Generation, Scoring, Task

logger = logging.getLogger(__name__)
Errand = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Stats:
    """The first six are levels. The rest count from the engine's start."""

    running: int
    waiting: int
    pages_used: int
    """Held by sequences. Pages kept only for reuse count as unused."""
    pages_total: int
    cache_bytes: int
    adapters_in_use: int
    steps: int
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    programs: int
    host_seconds: float
    """The CPU time of the loop's thread: planning, dispatch, listeners and any compiling."""


@dataclasses.dataclass(frozen=True)
class Handle:
    cancel: Callable[[], None]
    """Each sample that has not ended gets a last update, as cancelled."""


class Engine:
    """Runs requests and probes on one compiled model.

    `kv_memory` is the cache's budget in bytes on each device, a drafter's included. Only the first `sampled_vocab`
    tokens can be generated.
    """

    def __init__(
        self,
        compiled: CompiledSpec,
        *,
        pools: Sequence[sizing.PoolSize] | None = None,
        kv_memory: int | None = None,
        sampled_vocab: int | None = None,
        drafter: Literal["ngram"] | CompiledSpec | Drafter | None = None,
        progress: Progress | None = None,
    ) -> None:
        manifest = self.manifest = compiled.manifest
        models = [manifest, drafter.manifest] if isinstance(drafter, CompiledSpec) else [manifest]
        if drafter is not None:
            check_drafting(*models)
        placement, progress = Placement(manifest), progress or (lambda stage, done, total: None)
        pools = pools or size_pools(models, kv_memory)
        self._pool = pools[0]
        self.max_context = self._pool.max_context
        """The longest sequence that the pool holds."""
        if self.max_context < manifest.max_context:
            message = "The cache has %s bytes, so the context is %s tokens and not %s. --kv-memory changes this."
            logger.info(message, f"{self._pool.bytes:,}", f"{self.max_context:,}", f"{manifest.max_context:,}")

        vocab = min(sampled_vocab or manifest.vocab_size, manifest.vocab_size)
        runner = Runner(compiled, self._pool.pages, vocab, progress)
        if isinstance(drafter, CompiledSpec):
            drafter = ModelDrafter(drafter, manifest, pools[1].bytes, vocab, progress)
        elif isinstance(drafter, str):
            drafter = NgramDrafter()
        self._loop = Loop(runner, None if drafter is None else Speculator(drafter, manifest))

        self._lockstep = placement.lockstep
        self._seeds = random.Random(0 if self._lockstep else None)
        self._lock = threading.Lock()
        self._inbox: deque[list[Errand]] = deque()
        self._local = threading.local()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        _engines.add(self)

    def submit(self, request: Request, listener: Listener) -> Handle:
        checks.check_request(request, self.manifest, self.max_context)
        seed = request.sampling.seed
        task = Generation(request, listener, self._seeds.getrandbits(64) if seed is None else seed)
        self._start(task)
        return Handle(lambda: self._cancel(task))

    def score(self, probe: Probe) -> concurrent.futures.Future[ProbeResult]:
        """Cancelling the future cancels the work."""
        checks.check_probe(probe, self.manifest, self.max_context)
        task = Scoring(probe)
        self._start(task)
        task.future.add_done_callback(lambda future: self._cancel(task) if future.cancelled() else None)
        return task.future

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Hold back what this thread submits until the block ends, so that its scheduling doesn't depend on timing."""
        if getattr(self._local, "held", None) is not None:
            yield
            return
        held = self._local.held = []
        try:
            yield
        finally:
            self._local.held = None
            self._post(held)

    def warm_up(self) -> None:
        """Compile every program now."""

        def compile_all() -> None:
            self._loop.runner.warm_up()
            if self._loop.speculator is not None:
                self._loop.speculator.drafter.warm_up()

        self._call(compile_all)

    def replace_functions(self, compiled: CompiledSpec) -> None:
        """Switch to the same model compiled with more or larger adapter slots. Weights, cache and requests stay."""
        old, new = self.manifest, compiled.manifest
        if any(getattr(old, name) != getattr(new, name) for name in ("weights", "cache_groups", "buckets", "kernels")):
            raise ValueError("The new functions must take the same weights, cache and buckets.")
        if old.adapter_slots and (new.adapter_slots < old.adapter_slots or new.adapter_rank < old.adapter_rank):
            raise ValueError("Adapter slots can only grow.")

        def replace() -> None:
            self._loop.runner.use_functions(compiled)
            self._loop.scheduler.slots.grow(new.adapter_slots)
            self.manifest = new

        self._call(replace)

    def capacity(self, tokens: int, forks: int = 0) -> int:
        """How many sequences of this length the pool holds at once, each with this many short forks."""
        return sizing.capacity(self.manifest, self._pool, tokens, forks)

    def stats(self) -> Stats:
        loop = self._loop
        scheduler, speculator = loop.scheduler, loop.speculator
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_used=sum(group.pool.held for group in scheduler.ledger.groups),
            pages_total=sum(self._pool.pages),
            cache_bytes=self._pool.bytes,
            adapters_in_use=len({sequence.slot for sequence in scheduler.running.copy() if sequence.adapter}),
            steps=loop.steps,
            prompt_tokens=loop.prompt_tokens,
            reused_tokens=scheduler.reused_tokens,
            generated_tokens=loop.generated_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            programs=loop.runner.compilations,
            host_seconds=loop.host_seconds,
        )

    def wait_until_idle(self) -> None:
        """A step that was planned ahead may be launched after the last request has ended."""
        if thread := self._thread:
            thread.join()

    def close(self) -> None:
        """Cancel all work, and wait for the loop to end."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _start(self, task: Task) -> None:
        if self._is_closed:
            raise TomlmError("The model is closed. Load it again.")
        self._send(lambda: self._loop.add(task))

    def _cancel(self, task: Task) -> None:
        if task.live:
            self._send(lambda: self._loop.abort(task))

    def _call(self, errand: Errand) -> None:
        """Run an errand between steps, and wait for it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("A listener cannot wait for the engine that calls it.")
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def run() -> None:
            try:
                errand()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._post([run])
        done.result()

    def _send(self, errand: Errand) -> None:
        held = getattr(self._local, "held", None)
        if held is None:
            self._post([errand])
        else:
            held.append(errand)

    def _post(self, errands: list[Errand]) -> None:
        with self._lock:
            self._inbox.append(errands)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tomlm-engine", daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        loop = self._loop
        while True:
            with self._lock:
                if loop.is_idle and not self._inbox:
                    self._thread = None
                    return
                # Processes in lockstep agree on the order of submissions, but not on their timing.
                count = int(loop.is_idle) if self._lockstep else len(self._inbox)
                errands = [errand for _ in range(count) for errand in self._inbox.popleft()]
            try:
                for errand in errands:
                    errand()
                if self._is_closed:
                    loop.abort_all()
                loop.turn()
            except Exception as error:
                logger.debug("A step failed, and every request with it.", exc_info=True)
                loop.recover(error)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # The interpreter must not stop under a thread that is inside XLA.
    for engine in list(_engines):
        engine.close()
