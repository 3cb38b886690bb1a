"""Load a model on another thread, so that a user can type meanwhile."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from tomlm.cli.console import Progress
from tomlm.options import LoadOptions

if TYPE_CHECKING:
    from tomlm.frontend import Frontend


class BackgroundLoad:
    """Loads a model, and then calls `warm_up` with it. Progress is printed only inside `showing_progress`."""

    def __init__(self, model: str, options: LoadOptions, warm_up: Callable[["Frontend"], object]) -> None:
        self._stage = "Loading the model"
        self._display: Progress | None = None
        self._frontend: Future[Frontend] = Future()
        threading.Thread(target=self._load, args=(model, options, warm_up), name="tomlm-load", daemon=True).start()

    @property
    def is_running(self) -> bool:
        return not self._frontend.done()

    @property
    def stage(self) -> str:
        """What the load is doing, or nothing once it has ended."""
        return self._stage if self.is_running else ""

    @property
    def failure(self) -> BaseException | None:
        return None if self.is_running else self._frontend.exception()

    def wait(self) -> "Frontend":
        """The model, once it is ready. If the load failed, its error is raised."""
        if not self.is_running:
            return self._frontend.result()
        with self.showing_progress() as display:
            display(self._stage, 0, 1)
            return self._frontend.result()

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[Progress]:
        """Show the stages of the load, or of a program that a later request waits for."""
        display = self._display = Progress()
        try:
            yield display
        finally:
            display.mute()

    def _report(self, stage: str, done: int, total: int) -> None:
        self._stage = stage
        if self._display:
            self._display(stage, done, total)

    def _load(self, model: str, options: LoadOptions, warm_up: Callable[["Frontend"], object]) -> None:
        try:
            from huggingface_hub.utils.tqdm import disable_progress_bars

            from tomlm.frontend import Frontend

            with disable_progress_bars():  # They would draw over the line that is being typed.
                frontend = Frontend.open(model, options, self._report)
            warm_up(frontend)
        except BaseException as error:
            self._frontend.set_exception(error)
        else:
            self._frontend.set_result(frontend)
