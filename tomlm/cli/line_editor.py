"""The line on which a user types to `tomlm chat`."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.patch_stdout import patch_stdout

from tomlm.cli.background import BackgroundLoad
from tomlm.cli.conversation import COMMANDS
from tomlm.core.files import cache_folder

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.1


def typed_lines(load: BackgroundLoad) -> Iterator[str]:
    """Yield what is typed, until Ctrl-D. The load's stage shows beside the line, and its failure is raised at once."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    # Replies may be redirected, so the line goes with the notices. Not every terminal reports its cursor's position.
    screen = Vt100_Output.from_pty(sys.stderr, term=os.environ.get("TERM"))
    screen.enable_cpr = False
    with create_app_session(output=screen):
        session = PromptSession[str](
            "> ",
            history=_history(),
            key_bindings=keys,
            completer=_CommandCompleter(),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            rprompt=lambda: [] if get_app().is_done else [("dim", load.stage)],
        )

        async def watch_load() -> None:
            while load.is_running:
                await asyncio.sleep(_REFRESH_SECONDS)
                session.app.invalidate()
            if load.failure and not session.app.is_done:
                session.app.exit(exception=load.failure)

        def start_watching() -> None:
            session.app.create_background_task(watch_load())

        while True:
            try:
                with patch_stdout(raw=True):  # Notices then appear above the line, and leave it whole.
                    line = session.prompt(pre_run=start_watching)
            except EOFError:
                return
            except KeyboardInterrupt:
                if not session.default_buffer.text:
                    logger.info("Ctrl-D leaves.")
            else:
                yield line


def _history() -> History:
    path = cache_folder() / "chat-history"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        if os.access(path, os.R_OK | os.W_OK):
            return FileHistory(path)
    logger.warning("Cannot write to %s, so lines are remembered only until you leave.", path)
    return InMemoryHistory()


class _CommandCompleter(Completer):
    """Completes a command's name, and the path of an image."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/image "):
            path = Document(typed.removeprefix("/image "))
            return PathCompleter(expanduser=True).get_completions(path, complete_event)
        return [Completion(name, -len(typed)) for name in COMMANDS if typed and name.startswith(typed)]
