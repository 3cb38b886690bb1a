"""Several hosts that run one model. The first schedules, and the others repeat each call that it makes to its runner.

So requests, clocks, grammars and cancellation exist on the first host alone, and hosts have nothing to disagree about.
"""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from multiprocessing.connection import Connection, wait
from typing import Any, ClassVar

import numpy as np
from jax.experimental import multihost_utils

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.runtime.execute.logit_edits import GrammarMasks
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.results import Reading
from tomlm.runtime.execute.runner import ModelRunner, PendingStep
from tomlm.runtime.prompt_images import PromptImages
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.step import ScheduledStep
from tomlm.runtime.schedule.work import WorkItem

_SENT_ONCE = (WorkItem, Adapter, PromptImages)
"""These are large and are in step after step, so later messages give only their numbers."""

_COMPILE_OPTIONS = {"weights", "cache_groups", "buckets", "adapter_slots", "adapter_rank", "tp", "ep"}

_received: dict[int, Any] = {}
"""On a follower, the objects that were sent once, by number."""


class Followers:
    """The first host's connections to the others, by their indices. It only writes to them."""

    current: ClassVar["Followers | None"] = None
    """This process's followers. Like JAX's own set of hosts, they are set once, before a model is loaded."""

    def __init__(self, connections: Mapping[int, Connection]) -> None:
        self.failure = Future[str]()
        """Says why the hosts cannot go on, if that happens before they are dismissed."""
        self._connections = connections
        self._numbers = weakref.WeakKeyDictionary[Any, int]()
        self._counter = itertools.count()
        self._forgotten = deque[int]()
        threading.Thread(target=self._notice_loss, args=(None,), name="tomlm-hosts", daemon=True).start()

    def send(self, method: str, *arguments: Any) -> None:
        if self.failure.done():
            raise RuntimeError("The other hosts have stopped.")
        message = io.BytesIO()
        pickler = pickle.Pickler(message, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = dict.fromkeys(_SENT_ONCE, self._reduce)
        forgotten = [self._forgotten.popleft() for _ in range(len(self._forgotten))]  # Any thread may add more.
        pickler.dump((method, arguments, forgotten))
        for connection in self._connections.values():
            connection.send_bytes(message.getbuffer())

    def dismiss(self) -> None:
        """Tell the followers that the work is over."""
        if self.failure.cancel():
            for connection in self._connections.values():
                connection.send(None)

    def give_up(self, error: Exception) -> None:
        self._notice_loss(timeout=1)  # A lost host is the likelier cause, and the more useful one to name.
        self._fail(f"A step failed, and the hosts cannot tell how far each of them got ({error!r}).")

    def _notice_loss(self, timeout: float | None) -> None:
        closed = wait(self._connections.values(), timeout)  # Followers never write, so only their end is heard.
        for index, connection in self._connections.items():
            if connection in closed:
                self._fail(f"Host {index} has gone. Its own log may say why.")

    def _fail(self, reason: str) -> None:
        with contextlib.suppress(InvalidStateError):  # The first reason stands.
            self.failure.set_result(reason)

    def _reduce(self, shared: Any) -> tuple[Any, ...]:
        if shared in self._numbers:
            return _recall, (self._numbers[shared],)
        number = self._numbers[shared] = next(self._counter)
        weakref.finalize(shared, self._forgotten.append, number)
        fields = {field.name: getattr(shared, field.name) for field in dataclasses.fields(shared)}
        return _remember, (number, type(shared), fields)


def _remember(number: int, kind: type, fields: dict[str, Any]) -> Any:
    _received[number] = kind(**fields)
    return _received[number]


def _recall(number: int) -> Any:
    return _received[number]


class LeadingRunner(ModelRunner):
    """The first host's runner. It announces every call that runs or compiles a program, and then makes it."""

    _last_launched: PendingStep | None = None

    @property
    def _followers(self) -> Followers:
        assert Followers.current is not None
        return Followers.current

    def launch(self, step: ScheduledStep, grammar_masks: GrammarMasks) -> PendingStep:
        self._followers.send("launch", step, grammar_masks)
        self._last_launched = super().launch(step, grammar_masks)
        return self._last_launched

    def read(self, pending: PendingStep, top: int) -> dict[WorkItem, list[Reading]]:
        which = -1 if pending is self._last_launched else -2  # A follower keeps the last two steps.
        self._followers.send("read", which, top)
        return super().read(pending, top)

    def warm_up(self, reads: bool = True) -> None:
        self._followers.send("warm_up", reads)
        super().warm_up(reads)

    def replace_functions(self, compiled: CompiledSpec) -> None:
        new = compiled.manifest
        self._followers.send("replace_functions", new.adapter_slots, new.adapter_rank, new.adapter_experts)
        try:
            super().replace_functions(compiled)
        except Exception as error:  # The other hosts may have the new programs by now.
            self._followers.give_up(error)
            raise

    def load_tower(self, pages: tuple[int, ...]) -> None:
        self._followers.send("load_tower", pages)
        super().load_tower(pages)

    def can_retry(self, error: Exception) -> bool:
        """Every host meets a fault that a safer program would avoid. Any other leaves them out of step for good."""
        if super().can_retry(error):
            return True
        self._followers.give_up(error)
        return False

    def reset(self, recompile: bool = False) -> None:
        if recompile:
            self._followers.send("reset", recompile)
        super().reset(recompile)


def follow(
    leader: Connection, runner: ModelRunner, with_adapter_slots: Callable[[int, int, bool], CompiledSpec]
) -> None:
    """Repeat the first host's calls until it has no more."""
    launched = deque[PendingStep](maxlen=2)
    is_awaiting_reset = False
    while (message := _receive(leader)) is not None:
        method, arguments, forgotten = message
        for number in forgotten:
            del _received[number]
        if is_awaiting_reset and method != "reset":
            continue
        try:
            match method:
                case "launch":
                    launched.append(runner.launch(*arguments))
                    if len(launched) == 2:
                        runner.collect(launched[0])
                case "read":
                    which, top = arguments
                    runner.read(launched[which], top)
                case "warm_up":
                    runner.warm_up(*arguments)
                case "replace_functions":
                    runner.replace_functions(with_adapter_slots(*arguments))
                case "load_tower":
                    runner.load_tower(*arguments)
                case "reset":
                    launched.clear()
                    runner.reset(*arguments)
                    is_awaiting_reset = False
        except RuntimeError as error:
            is_awaiting_reset = runner.can_retry(error)
            if not is_awaiting_reset:
                raise TomlmError(f"A step failed, as it does if another host has gone: {error}") from error
    if launched:
        runner.collect(launched[-1])


def _receive(leader: Connection) -> Any:
    try:
        return leader.recv()
    except (EOFError, OSError):
        raise TomlmError("Host 0 has gone. Its own log may say why. Start every host again.") from None


def check_hosts_agree(compiled: CompiledSpec, pages: tuple[int, ...], sampled_vocab: int) -> None:
    """Wait for every host to have loaded the model. Hosts that differed would deadlock, or give wrong tokens.

    Each host samples the next step's input for itself, so they must even round alike.
    """
    manifest = compiled.manifest
    settings = {
        "models or configs": (manifest.identity.model_dump_json(), compiled.plan, sampled_vocab),
        "kernels or kinds of processor": Placement(manifest).arithmetic,
        "compile options": manifest.model_dump_json(include=_COMPILE_OPTIONS),
        "sizes of KV cache": pages,
    }
    digests = [
        np.frombuffer(hashlib.sha256(json.dumps(each).encode()).digest(), np.int32) for each in settings.values()
    ]
    by_host = multihost_utils.process_allgather(np.stack(digests))
    for name, differs in zip(settings, (by_host != by_host[0]).any(axis=(0, 2)), strict=True):
        if differs:
            raise TomlmError(f"The hosts have different {name}. Start the same command on each, on like machines.")
