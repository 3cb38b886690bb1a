"""The engine, which takes requests from any thread and runs them on one compiled model."""

import concurrent.futures
import contextlib
import dataclasses
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Literal

from tomlm.core.contract.compiled import CompiledSpec, Weights
from tomlm.core.contract.tower import TowerInfo
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.forks import refuse_forked_child
from tomlm.runtime.engine import checks
from tomlm.runtime.engine.loop import Loop
from tomlm.runtime.engine.offload import KVOffload
from tomlm.runtime.engine.tasks import ProbeTask, RequestTask
from tomlm.runtime.engine.thread import LoopThread
from tomlm.runtime.execute import hosts, memory
from tomlm.runtime.execute.placement import Placement, Progress, no_progress
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.execute.tower import TowerRunner
from tomlm.runtime.execute.weight_updates import place_updates
from tomlm.runtime.request import Listener, Probe, ProbeResult, Request
from tomlm.runtime.schedule.cache import sizing
from tomlm.runtime.speculation.drafters import Drafter, ModelDrafter, NgramDrafter, check_drafting
from tomlm.runtime.speculation.host_speculator import HostSpeculator
from tomlm.runtime.speculation.round_speculator import RoundSpeculator
from tomlm.runtime.speculation.speculator import Speculator


@dataclasses.dataclass(frozen=True)
class Stats:
    """The fields up to `adapters_in_use` describe the present. The others count from the engine's start."""

    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    """The pages that sequences hold. Those that only the prefix cache keeps count as unused."""
    pages_total: int = 0
    cache_bytes: int = 0
    adapters_in_use: int = 0
    steps: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    programs: int = 0


@dataclasses.dataclass(frozen=True)
class Handle:
    cancel: Callable[[], None]
    """Cancels the request. Each sample that has not ended gets a last update, as cancelled."""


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
        pools = pools or memory.size_pools(models, kv_memory)
        self._pool = pools[0]
        memory.log_limits(self._pool, compiled.manifest)
        compiled = memory.with_affordable_buckets(self._pool, compiled)
        manifest = self.manifest = compiled.manifest
        self.max_context = self._pool.max_context
        """The length of the longest sequence that the pool holds."""

        progress = progress or no_progress
        vocab = min(sampled_vocab or manifest.vocab_size, manifest.vocab_size)
        is_leading = hosts.Followers.current is not None
        runner_type = hosts.LeadingRunner if is_leading else ModelRunner
        runner = runner_type(compiled, self._pool.pages, vocab, progress, offloads=kv_offload is not None)
        if isinstance(drafter, CompiledSpec):
            draft_model = memory.with_affordable_buckets(pools[1], drafter)
            drafter = ModelDrafter(draft_model, manifest, pools[1], vocab, progress)
        elif isinstance(drafter, str):
            drafter = NgramDrafter()
        store = None if kv_offload is None else kv_offload.open(runner)
        speculator: Speculator | None = None
        if drafter is not None:
            speculator = HostSpeculator(drafter, manifest)
        elif manifest.drafter is not None:
            speculator = RoundSpeculator(manifest)
        self._loop = Loop(runner, speculator, store)

        placement = Placement(manifest)
        if placement.lockstep:
            hosts.check_hosts_agree(compiled, self._pool.pages, vocab)
        # A program that joined the hosts itself has no leader, and makes the same calls on each.
        lockstep = placement.lockstep and not is_leading
        self._thread = LoopThread(self._loop, lockstep)
        self._seeds = random.Random(0 if lockstep else None)
        self._tower_lock, self._update_lock = threading.Lock(), threading.Lock()
        tower_may_need_room = compiled.open_tower is not None and not manifest.profile.is_host
        self._free_bytes = placement.free_bytes() if tower_may_need_room else None
        """What the weights and the cache leave on each device, if a tower may have to take from the cache."""

    def submit(self, request: Request, listener: Listener) -> Handle:
        """Queue a request. The listener is given each sample's tokens as they come."""
        checks.check_request(request, self.manifest, self.max_context)
        if request.images is not None and self.tower is None:
            raise ValueError("A request with images needs the tower. Call load_tower first.")
        seed = request.sampling.seed
        task = RequestTask(request, listener, self._seeds.getrandbits(64) if seed is None else seed)
        self._thread.submit(task)
        return Handle(lambda: self._thread.cancel(task))

    def score(self, probe: Probe) -> concurrent.futures.Future[ProbeResult]:
        """Queue a probe. Cancelling the future cancels the work."""
        checks.check_probe(probe, self.manifest, self.max_context)
        task = ProbeTask(probe)
        self._thread.submit(task)
        task.future.add_done_callback(lambda future: self._thread.cancel(task) if future.cancelled() else None)
        return task.future

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Hold back what this thread submits until the block ends, so that its scheduling doesn't depend on timing."""
        return self._thread.together()

    def warm_up(self) -> None:
        """Compile every program now."""

        def compile_all() -> None:
            self._loop.runner.warm_up()
            if self._loop.speculator is not None:
                self._loop.speculator.warm_up()

        self._thread.call(compile_all)

    def replace_functions(self, compiled: CompiledSpec) -> None:
        """Switch to the same model compiled with more or larger adapter slots. Weights, cache and requests stay."""
        compiled = memory.with_affordable_buckets(self._pool, compiled)
        old, new = self.manifest, compiled.manifest
        if any(getattr(old, name) != getattr(new, name) for name in ("weights", "cache_groups", "buckets", "kernels")):
            raise ValueError("The new functions must take the same weights, cache and buckets.")
        if old.adapter_slots and (new.adapter_slots < old.adapter_slots or new.adapter_rank < old.adapter_rank):
            raise ValueError("Adapter slots can only grow.")
        memory.check_room_for_adapters(new)

        def replace() -> None:
            self._loop.runner.replace_functions(compiled)
            self._loop.scheduler.grow_adapter_slots(new.adapter_slots)
            self.manifest = new

        self._thread.call(replace)

    def update_weights(self, updates: Mapping[str, WeightUpdate]) -> None:
        """Change some weights once the running work has ended on the old ones. New work waits until then."""
        self._thread.refuse_if_closed()
        loop, placement = self._loop, Placement(self.manifest)
        if placement.lockstep:
            raise TomlmError("The weights of a model on several hosts cannot be updated. Load the new ones.")
        with self._update_lock:
            weights = place_updates(placement, loop.runner.weights, updates)

            def replace() -> None:
                loop.runner.replace_weights(weights)
                loop.reset_prefix_cache()

            self._thread.call(replace, when_idle=True)

    def load_tower(self) -> TowerInfo:
        """Load the model's image tower, unless that is done. On a GPU, the cache gives up the memory that it needs."""
        runner = self._loop.runner
        assert runner.open_tower is not None
        with self._tower_lock:
            tower = runner.open_tower().manifest
            if runner.tower is None:
                pool = self._pool
                if self._free_bytes is not None:
                    pool = memory.pool_beside_tower(runner.compiled, pool, tower, self._free_bytes)
                self._thread.call(lambda: self._loop.load_tower(pool))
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

        def lowered_again(slots: int, rank: int, experts: bool) -> CompiledSpec:
            return memory.with_affordable_buckets(self._pool, with_adapter_slots(slots, rank, experts))

        hosts.follow(leader, self._loop.runner, lowered_again)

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
        )

    def close(self) -> None:
        """Cancel all work, and wait for the loop to end and for offloaded pages to be written."""
        self._thread.close()
