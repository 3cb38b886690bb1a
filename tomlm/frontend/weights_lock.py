"""Keep an update of the weights from coming between engine requests that belong together."""

import contextlib
import threading
from collections.abc import Iterator


class WeightsLock:
    """A readers-writer lock, which is not reentrant. A waiting update goes before any reader that comes later."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        """An update holds this from start to end. A reader only passes through it."""
        self._changed = threading.Condition()
        self._readers = self._version = 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[int]:
        """Keep the present weights until the block ends. This gives a number that differs after each update."""
        with self._turnstile, self._changed:
            self._readers += 1
        try:
            yield self._version
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Wait for the readers to finish, and keep new ones out until the block ends."""
        with self._turnstile:
            with self._changed:
                self._changed.wait_for(lambda: not self._readers)
            self._version += 1
            yield
