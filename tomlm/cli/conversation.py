"""What `tomlm chat` does with each line: it obeys a command, or prints the model's reply."""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tomlm.cli.background import BackgroundLoad
from tomlm.cli.console import stderr
from tomlm.cli.summary import summarize
from tomlm.completion import CompletionDelta
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.options import LoadOptions, RequestOptions

if TYPE_CHECKING:
    from tomlm.chat.style import ChatStyle
    from tomlm.frontend import Frontend
    from tomlm.frontend.turn import PreparedTurn

logger = logging.getLogger(__name__)

COMMANDS = {
    "/clear": "Start again, with the same system message.",
    "/system": "Set the system message to the text that follows. With none, remove it.",
    "/image": "Attach the file that follows to your next message.",
    "/help": "List the commands and keys.",
    "/exit": "Leave. So do /quit and Ctrl-D.",
}
_KEYS = "Ctrl-C stops a reply. Alt-Enter starts a new line. Up and Ctrl-R recall earlier lines. Tab completes."
_COMMAND = re.compile(r"(?P<name>/[a-z]+)(?:\s+(?P<argument>.*))?", re.DOTALL)
_WARM_UP_TOKENS = 3


class Conversation:
    """A chat's messages, and the model that adds to them. The model starts to load at once."""

    def __init__(
        self,
        model: str,
        load_options: LoadOptions,
        options: RequestOptions,
        *,
        chat_format: str | None,
        as_json: bool,
        warms_up: bool,
    ) -> None:
        self.is_over = False
        self._options = options.replace(image=None)  # Images go with the first message, and not with every one.
        self._chat_format, self._as_json, self._warms_up = chat_format, as_json, warms_up
        self._style: ChatStyle | None = None
        self._messages: list[dict[str, Any]] = []
        self._images = [_read_image(path) for path in options.image]
        """The pictures for the next message. They are read at once, so that a later turn never misses a file."""
        self.load = BackgroundLoad(model, load_options, self._get_ready)

    def take(self, line: str) -> None:
        """Act on a line. One that is refused leaves the conversation as it was."""
        if command := _COMMAND.fullmatch(line.rstrip()):
            self._obey(command["name"], command["argument"] or "")
        elif line.strip():
            self._answer(line.strip())

    def _obey(self, name: str, argument: str) -> None:
        match name, argument:
            case "/system", text:
                self._options = self._options.replace(system=text or None)
                logger.info("The system message is %s.", "set" if text else "removed")
            case "/image", path:
                self._attach(path)
            case "/clear", "":
                self._messages, self._images = [], []
                logger.info("The conversation is cleared.")
            case "/help", "":
                listed = [f"{command:<9}{meaning}" for command, meaning in COMMANDS.items()]
                stderr.print("\n".join([*listed, _KEYS]), markup=False)
            case "/exit" | "/quit", "":
                self.is_over = True
            case "/clear" | "/help" | "/exit" | "/quit", _:
                raise TomlmError(f"{name} takes nothing after it. To send this as a message, begin with a space.")
            case _:
                repair = did_you_mean(name, COMMANDS) or " /help lists them."
                raise TomlmError(f"There is no command {name}.{repair} To send it as a message, begin with a space.")

    def _attach(self, typed: str) -> None:
        if not typed:
            raise TomlmError("/image needs a file, as in /image photo.png.")
        self.load.wait().require_image_tower()
        path = _existing_file(typed)
        self._images.append(_read_image(path))
        logger.info("%s goes with your next message.", path)

    def _get_ready(self, frontend: "Frontend") -> None:
        """Try a first turn. That finds a bad option now, and compiles what a real turn needs while the user types."""
        from tomlm.chat.style import ChatStyle

        self._style = ChatStyle(frontend.chat_template, self._chat_format)
        if self._images:
            frontend.require_image_tower()
        prepared = self._prepare(frontend, [{"role": "user", "content": "Hello"}]).prepared
        if self._warms_up:
            new_tokens = min(prepared.request.max_new_tokens, _WARM_UP_TOKENS)
            brief = dataclasses.replace(prepared.request, max_new_tokens=new_tokens)
            frontend.complete([dataclasses.replace(prepared, request=brief)])

    def _prepare(self, frontend: "Frontend", messages: list[dict[str, Any]]) -> "PreparedTurn":
        from tomlm.frontend import ContextLengthError
        from tomlm.frontend.turn import prepare_turn

        try:
            return prepare_turn(frontend, messages, self._options, style=self._style)
        except ContextLengthError as error:
            repair = "Shorten the message or the system message"
            if len(messages) > 1:
                repair = "The conversation has outgrown it. Type /clear to start again, send a shorter message"
            flags = "a larger --max-context" if error.prompt_tokens >= error.limit else "a smaller --max-new-tokens"
            raise TomlmError(f"{error.cause} {repair}, or run with {flags}.") from None

    def _answer(self, text: str) -> None:
        frontend = self.load.wait()
        images = [{"type": "image", "image": image} for image in self._images]
        question = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        turn = self._prepare(frontend, [*self._messages, question])
        parser, reply = turn.new_parser(), _Reply(is_shown=not self._as_json)
        try:
            with contextlib.closing(frontend.deltas(turn.prepared)) as deltas:
                for delta in self._once_flowing(deltas):
                    for piece in parser.feed(delta.text, last=delta.completion is not None):
                        reply.add(piece.text, is_reasoning=piece.kind == "reasoning")
        except KeyboardInterrupt:
            if reply.content:  # The user has read it, and may refer to it.
                self._remember(question, reply)
            raise
        finally:
            reply.end()
        self._remember(question, reply)
        assert delta.completion
        if self._as_json:
            parts = {"content": reply.content, "reasoning": reply.reasoning or None}
            print(json.dumps(turn.read(delta.completion).to_dict() | parts), flush=True)
        else:
            logger.info("%s", summarize([delta.completion]))

    def _once_flowing(self, deltas: Iterator[CompletionDelta]) -> Iterable[CompletionDelta]:
        """Show progress until the second token, which may have to wait for a program of its own."""
        with self.load.showing_progress():
            return itertools.chain(list(itertools.islice(deltas, 2)), deltas)

    def _remember(self, question: dict[str, Any], reply: "_Reply") -> None:
        answer = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning or None}
        self._messages += [question, answer]
        self._images = []


class _Reply:
    """Gathers a reply, and prints it as it comes: content on standard output, and reasoning dimmed with the notices."""

    def __init__(self, is_shown: bool) -> None:
        self.content = self.reasoning = ""
        self._is_shown = is_shown
        self._is_reasoning = False

    def add(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning:
            self.reasoning += text
        else:
            self.content += text
        if not self._is_shown:
            return
        if is_reasoning:
            stderr.out(text, style="dim", end="")
            self._is_reasoning = True
        else:
            self._end_reasoning()
            print(text, end="", flush=True)

    def end(self) -> None:
        if self._is_shown:
            self._end_reasoning()
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            stderr.out("\n")
            self._is_reasoning = False


def _read_image(path: str | Path) -> Any:
    from tomlm.images.reading import read_image

    return read_image(path)


def _existing_file(typed: str) -> Path:
    """A path as it was typed, or as a terminal quotes one that is dragged onto it."""
    spellings = [typed]
    with contextlib.suppress(ValueError):
        spellings.append(" ".join(shlex.split(typed)))
    for spelling in spellings:
        with contextlib.suppress(OSError, RuntimeError):
            if (path := Path(spelling).expanduser()).is_file():
                return path
    raise TomlmError(f"There is no file {typed!r:.200}. Check the path.")
