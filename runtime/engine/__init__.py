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
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Literal

from tomlm.core.contract.compiled import CompiledSpec, Weights
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.tower import TowerInfo
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.forks import refuse_forked_child
from tomlm.runtime.engine import checks
from tomlm.runtime.engine.loop import Loop
from tomlm.runtime.engine.offload import KVOffload
from tomlm.runtime.engine.tasks import ProbeTask, RequestTask, Task
from tomlm.runtime.execute import hosts
from tomlm.runtime.execute.memory import check_room_for_adapters, pool_beside_tower, size_pools
from tomlm.runtime.execute.placement import Placement, Progress
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.execute.tower import TowerRunner
from tomlm.runtime.execute.weight_updates import place_updates
from tomlm.runtime.request import Listener, Probe, ProbeResult, Request
from tomlm.runtime.schedule.cache import sizing
from tomlm.runtime.speculation.drafters import Drafter, ModelDrafter, NgramDrafter, check_drafting
from tomlm.runtime.speculation.host_speculator import HostSpeculator
from tomlm.runtime.speculation.round_speculator import RoundSpeculator
from tomlm.runtime.speculation.speculator import Speculator

logger = logging.getLogger(__name__)
Command = Callable[[], None]
"""Something that another thread asks the loop's thread to do between steps."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """The fields up to `adapters_in_use` describe the present. The others count from the engine's start."""

    running: int
    waiting: int
    pages_used: int
    """The pages that sequences hold. Those that only the prefix cache keeps count as unused."""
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

    `pools` is what `size_pools` gave for the model and its draft model. Without it they are sized here, within
    `kv_memory` bytes on each device. Only the first `sampled_vocab` tokens can be generated. With no `drafter`, a
    model drafts with the one that was compiled into it, if any.
    """

    def __init__(
        self,
        compiled: CompiledSpec,
        *,
        pools: Sequence[sizing.PoolSize] | None = None,
        kv_memory: int | None = None,
        kv_offload: KVOffload | None = None,
        sampled_vocab: int | None = None,
        drafter: Literal["ngram"] | CompiledSpec | Drafter | None = None,
        progress: Progress | None = None,
    ) -> None:
        refuse_forked_child()
        self.plan = compiled.plan
        """What the model computes, whatever options it was compiled with."""
        models = [compiled.manifest, drafter.manifest] if isinstance(drafter, CompiledSpec) else [compiled.manifest]
        if drafter is not None:
            check_drafting(*models)
        if kv_offload is not None:
            kv_offload.check(compiled.manifest)
        pools = pools or size_pools(models, kv_memory)
        self._pool = pools[0]
        _log_limits(self._pool, compiled.manifest)
        compiled = _within(self._pool, compiled)
        manifest = self.manifest = compiled.manifest
        self.max_context = self._pool.max_context
        """The length of the longest sequence that the pool holds."""

        progress = progress or (lambda stage, done, total: None)
        vocab = min(sampled_vocab or manifest.vocab_size, manifest.vocab_size)
        is_leading = hosts.Followers.current is not None
        runner_type = hosts.LeadingRunner if is_leading else ModelRunner
        runner = runner_type(compiled, self._pool.pages, vocab, progress, offloads=kv_offload is not None)
        if isinstance(drafter, CompiledSpec):
            drafter = ModelDrafter(_within(pools[1], drafter), manifest, pools[1], vocab, progress)
        elif isinstance(drafter, str):
            drafter = NgramDrafter()
        store = None if kv_offload is None else kv_offload.open(runner)
        speculator: Speculator | None = None
        if drafter is not None:
            speculator = HostSpeculator(drafter, manifest)
        elif manifest.drafter is not None:
            speculator = RoundSpeculator(manifest)
        self._loop = Loop(runner, speculator, store)

        if has_other_hosts := Placement(manifest).lockstep:
            hosts.check_hosts_agree(compiled, self._pool.pages, vocab)
        # A program that joined the hosts itself has no leader, and makes the same calls on each.
        self._lockstep = has_other_hosts and not is_leading
        self._seeds = random.Random(0 if self._lockstep else None)
        self._lock, self._tower_lock, self._update_lock = threading.Lock(), threading.Lock(), threading.Lock()
        is_crowded = compiled.open_tower is not None and not manifest.profile.is_host
        self._free_bytes = Placement(manifest).free_bytes() if is_crowded else None
        """What the weights and the cache leave on each device, if a tower may have to take from the cache."""
        self._inbox: deque[list[Command]] = deque()
        self._once_idle: list[Command] = []
        """A command that waits for the running work to end, and then the work that was submitted after it."""
        self._local = threading.local()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        _engines.add(self)

    def submit(self, request: Request, listener: Listener) -> Handle:
        checks.check_request(request, self.manifest, self.max_context)
        if request.images is not None and self.tower is None:
            raise ValueError("A request with images needs the tower. Call load_tower first.")
        seed = request.sampling.seed
        task = RequestTask(request, listener, self._seeds.getrandbits(64) if seed is None else seed)
        self._start(task)
        return Handle(lambda: self._cancel(task))

    def score(self, probe: Probe) -> concurrent.futures.Future[ProbeResult]:
        """Cancelling the future cancels the work."""
        checks.check_probe(probe, self.manifest, self.max_context)
        task = ProbeTask(probe)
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
                self._loop.speculator.warm_up()

        self._call(compile_all)

    def replace_functions(self, compiled: CompiledSpec) -> None:
        """Switch to the same model compiled with more or larger adapter slots. Weights, cache and requests stay."""
        compiled = _within(self._pool, compiled)
        old, new = self.manifest, compiled.manifest
        if any(getattr(old, name) != getattr(new, name) for name in ("weights", "cache_groups", "buckets", "kernels")):
            raise ValueError("The new functions must take the same weights, cache and buckets.")
        if old.adapter_slots and (new.adapter_slots < old.adapter_slots or new.adapter_rank < old.adapter_rank):
            raise ValueError("Adapter slots can only grow.")
        check_room_for_adapters(new)

        def replace() -> None:
            self._loop.runner.replace_functions(compiled)
            self._loop.scheduler.grow_adapter_slots(new.adapter_slots)
            self.manifest = new

        self._call(replace)

    def update_weights(self, updates: Mapping[str, WeightUpdate]) -> None:
        """Change some weights once the running work has ended on the old ones. New work waits until then."""
        if self._is_closed:
            raise TomlmError("The model is closed. Load it again.")
        loop, placement = self._loop, Placement(self.manifest)
        if placement.lockstep:
            raise TomlmError("The weights of a model on several hosts cannot be updated. Load the new ones.")
        with self._update_lock:
            weights = place_updates(placement, loop.runner.weights, updates)

            def replace() -> None:
                loop.runner.replace_weights(weights)
                loop.reset_prefix_cache()

            self._call(replace, when_idle=True)

    def load_tower(self) -> TowerInfo:
        """Load the model's image tower, unless that is done. On a GPU, the cache gives up the memory that it needs."""
        runner = self._loop.runner
        assert runner.open_tower is not None
        with self._tower_lock:
            tower = runner.open_tower().manifest
            if runner.tower is None:
                pool = self._pool
                if self._free_bytes is not None:
                    pool = pool_beside_tower(runner.compiled, pool, tower, self._free_bytes)
                self._call(lambda: self._loop.load_tower(pool))
                self._pool, self.max_context = pool, pool.max_context
        assert tower.tower is not None
        return tower.tower

    @property
    def weights(self) -> Weights:
        """The present weights, as they are on the devices."""
        return self._loop.runner.weights

    @property
    def tower(self) -> TowerRunner | None:
        """The image tower, once it is loaded."""
        return self._loop.runner.tower

    def follow(self, leader: Connection, with_adapter_slots: Callable[[int, int, bool], CompiledSpec]) -> None:
        """Run the steps that the first of several hosts schedules, until it has no more."""
        hosts.follow(leader, self._loop.runner, lambda *slots: _within(self._pool, with_adapter_slots(*slots)))

    def capacity(self, tokens: int, forks: int = 0) -> int:
        """How many sequences of this length the pool holds at once, each with this many short forks."""
        return sizing.capacity(self.manifest, self._pool, tokens, forks)

    def stats(self) -> Stats:
        loop = self._loop
        scheduler, speculator = loop.scheduler, loop.speculator
        usage = scheduler.usage()
        return Stats(
            running=usage.running,
            waiting=usage.waiting,
            pages_used=usage.pages,
            pages_total=sum(self._pool.pages),
            cache_bytes=self._pool.bytes,
            adapters_in_use=usage.adapters,
            steps=loop.steps,
            prompt_tokens=loop.prompt_tokens,
            reused_tokens=scheduler.prefix_hit_tokens,
            generated_tokens=loop.generated_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=speculator.drafted if speculator else 0,
            accepted_tokens=speculator.accepted if speculator else 0,
            programs=loop.runner.compilations,
            host_seconds=loop.host_seconds,
        )

    def close(self) -> None:
        """Cancel all work, and wait for the loop to end and for offloaded pages to be written."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        if self._loop.store is not None:
            self._loop.store.flush()

    def _start(self, task: Task) -> None:
        if self._is_closed:
            raise TomlmError("The model is closed. Load it again.")
        self._send(lambda: self._admit(task))

    def _admit(self, task: Task) -> None:
        if self._once_idle:
            self._once_idle.append(lambda: self._admit(task))
        else:
            self._loop.add(task)

    def _cancel(self, task: Task) -> None:
        if task.live:
            self._send(lambda: self._loop.abort(task))

    def _call(self, command: Command, when_idle: bool = False) -> None:
        """Run a command between steps, or once no work is running, and wait for it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("A listener cannot wait for the engine that calls it.")
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def run() -> None:
            try:
                command()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._post([lambda: self._once_idle.append(run)] if when_idle else [run])
        done.result()

    def _send(self, command: Command) -> None:
        held = getattr(self._local, "held", None)
        if held is None:
            self._post([command])
        else:
            held.append(command)

    def _post(self, commands: list[Command]) -> None:
        refuse_forked_child()
        with self._lock:
            self._inbox.append(commands)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="tomlm-engine", daemon=True)
                _threads.add(self._thread)
                self._thread.start()

    def _take_commands(self) -> list[Command]:
        if self._once_idle and self._loop.is_idle:
            commands, self._once_idle = self._once_idle, []
            return commands
        if self._lockstep:
            # Processes agree on the order of submissions but not on their timing, so each waits for the last to end.
            return self._inbox.popleft() if self._loop.is_idle else []
        commands = [command for posted in self._inbox for command in posted]
        self._inbox.clear()
        return commands

    def _serve(self) -> None:
        loop = self._loop
        while True:
            with self._lock:
                if loop.is_idle and not self._inbox and not self._once_idle:
                    self._thread = None
                    return
                commands = self._take_commands()
            # One that fails must not take the others with it, or their callers would wait for ever.
            for command in (*commands, self._turn):
                try:
                    command()
                except Exception as error:
                    loop.recover(error)

    def _turn(self) -> None:
        if self._is_closed:
            self._loop.abort_all()
        if not self._loop.is_idle:
            self._loop.turn()
        if self._loop.is_idle:
            self._loop.finish_offload()


def _within(pool: sizing.PoolSize, compiled: CompiledSpec) -> CompiledSpec:
    """The same model, less the prefill buckets for whose scratch the pool leaves no room."""
    manifest, most = compiled.manifest, pool.max_step_tokens
    if most is None:
        return compiled
    buckets = tuple(bucket for bucket in manifest.buckets if bucket.phase == "decode" or bucket.tokens <= most)
    return dataclasses.replace(compiled, manifest=manifest.model_copy(update={"buckets": buckets}))


def _log_limits(pool: sizing.PoolSize, manifest: Manifest) -> None:
    if pool.max_context < manifest.max_context:
        message = "The cache has %s bytes, so the context is %s tokens and not %s. --kv-memory changes this."
        logger.info(message, f"{pool.bytes:,}", f"{pool.max_context:,}", f"{manifest.max_context:,}")
    if pool.max_step_tokens is not None:
        message = (
            "A step holds up to %s tokens and not %s, since a larger one would take too much memory from the cache."
        )
        logger.info(message, f"{pool.max_step_tokens:,}", f"{max(bucket.tokens for bucket in manifest.buckets):,}")


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """The interpreter must not stop under a thread that is inside XLA."""
    for engine in list(_engines):
        engine.close()
    # A thread that held the last reference to its engine may still be freeing the model.
    for thread in list(_threads):
        if thread.is_alive():
            thread.join()
