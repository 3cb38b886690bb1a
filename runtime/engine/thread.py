"""The thread that runs the loop while there is work, and the queue through which other threads reach it."""

import atexit
import concurrent.futures
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from tomlm.core.errors import TomlmError
from tomlm.core.forks import refuse_forked_child
from tomlm.runtime.engine.loop import Loop
from tomlm.runtime.engine.tasks import Task

Command = Callable[[], None]
"""Something that another thread asks the loop's thread to do between steps."""


class LoopThread:
    """Any thread may call these methods. A thread is started when there is work, and ends when there is none.

    With `lockstep`, other processes make the same calls and must run the same steps.
    """

    def __init__(self, loop: Loop, lockstep: bool) -> None:
        self._loop, self._lockstep = loop, lockstep
        self._lock = threading.Lock()
        self._inbox: deque[list[Command]] = deque()
        self._once_idle: list[Command] = []
        """A command that waits for the running work to end, and then the work that was submitted after it."""
        self._local = threading.local()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        _loop_threads.add(self)

    def submit(self, task: Task) -> None:
        self.refuse_if_closed()
        self._send(lambda: self._admit(task))

    def cancel(self, task: Task) -> None:
        if task.live:
            self._send(lambda: self._loop.abort(task))

    def call(self, command: Command, when_idle: bool = False) -> None:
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

    def close(self) -> None:
        """Cancel all work, and wait for the loop to end and for offloaded pages to be written."""
        with self._lock:
            self._is_closed, thread = True, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        if self._loop.store is not None:
            self._loop.store.flush()

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise TomlmError("The model is closed. Load it again.")

    def _admit(self, task: Task) -> None:
        if self._once_idle:
            self._once_idle.append(lambda: self._admit(task))
        else:
            self._loop.add(task)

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
            # A command that fails must not take the others with it, or their callers would wait for ever.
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


_loop_threads: weakref.WeakSet[LoopThread] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """The interpreter must not stop under a thread that is inside XLA."""
    for loop_thread in list(_loop_threads):
        loop_thread.close()
    # A thread that held the last reference to its engine may still be freeing the model.
    for thread in list(_threads):
        if thread.is_alive():
            thread.join()
