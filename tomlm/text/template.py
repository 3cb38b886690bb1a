"""Chat templates, rendered as transformers renders them, within limits."""

import contextlib
import dataclasses
import json
import logging
import re
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tomlm.core.errors import TomlmError

logger = logging.getLogger(__name__)

MAX_CPU_SECONDS = 3.0
MAX_MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**25
MAX_WARNINGS = 100
_LIMITS = {
    "time": f"{MAX_CPU_SECONDS:g} s of processor time",
    "memory": f"{MAX_MEMORY_BYTES // 2**20} MiB of memory",
    "output": f"{MAX_CHARACTERS:,} characters of output",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ASKS_FOR_NULL_CONTENT = re.compile(r"""message(\.content|\[['"]content['"]\]) is (not )?none""")

Message = Mapping[str, Any]


class TemplateLimitError(TomlmError):
    """A template took more time, memory or output than it may."""


class ChatTemplate:
    """A checkpoint's chat template, and its other one for tools, if any. It is safe to share between threads."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], origin: str, tool_source: str | None = None):
        self.source = source
        self.tool_source = tool_source or source
        self._special_tokens = special_tokens
        self._origin = origin
        self._words = frozenset(re.findall(r"\w+", f"{self.source} {self.tool_source}"))
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def reads(self, name: str) -> bool:
        """Whether the template so much as mentions this variable."""
        return name in self._words

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_args: Any,
    ) -> str:
        """Write a chat as text. That holds its own special tokens, so encode it without adding any."""
        self._warn_of_unread(template_args)
        variables = {"documents": None, **self._special_tokens, **template_args}
        source = self.source if tools is None else self.tool_source
        messages = _tidy(messages, keep_null_content=bool(_ASKS_FOR_NULL_CONTENT.search(source)))
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        match self._ask(_as_json([source, variables])):
            case {"text": str(text)}:
                return text
            case {"refusal": reason}:
                raise TomlmError(f"The model's chat template refuses these messages: {reason}")
            case {"limit": limit}:
                error: type[TomlmError] = TemplateLimitError
                problem = f"went past its limit of {_LIMITS[limit]}"
            case answer:
                error = TomlmError
                problem = f"failed: {answer['fault'].removesuffix('.')}"
        raise error(
            f"The chat template in {self._origin} {problem}. Check the messages and the template, or use a raw prompt."
        )

    def _warn_of_unread(self, template_args: Mapping[str, Any]) -> None:
        """Warn once for each name. A server's clients choose them, so their length and number are bounded."""
        with self._lock:
            for shown in (f"{name!r:.80}" for name in template_args if not self.reads(name)):
                if shown not in self._warned and len(self._warned) < MAX_WARNINGS:
                    self._warned.add(shown)
                    last = " No more such arguments will be named." if len(self._warned) == MAX_WARNINGS else ""
                    logger.warning("The chat template never reads %s, so that argument changes nothing.%s", shown, last)

    def _ask(self, question: str) -> dict[str, str]:
        with self._lock:
            # A worker is kept only after a whole answer, so an interrupted call can't leave one for the next.
            worker = self._worker or _Worker()
            self._worker = None
            answer = worker.ask(question)
            if "limit" not in answer:
                self._worker = worker
            return answer


class _Worker:
    """A process that runs template_worker.py."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("template_worker.py")
        limits = json.dumps([MAX_CPU_SECONDS, MAX_MEMORY_BYTES, MAX_CHARACTERS])
        # In a session of its own, Ctrl-C reaches only us. It ends when its input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        weakref.finalize(self, _end, self._process)

    def ask(self, question: str) -> dict[str, str]:
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(question.encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            return {"limit": "time" if self._process.wait() < 0 else "memory"}
        return dict(json.loads(line))


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def plain_data(value: Any) -> Any:
    """A copy made of JSON's types alone, as a template would see it."""
    return json.loads(_as_json(value))


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise TomlmError(f"Messages, tools and template arguments must be plain JSON data: {error}.") from None


def require_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise TomlmError("A chat is a list of one or more messages, such as [{'role': 'user', 'content': 'Hello'}].")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TomlmError(f"Message {index} has no role. Write it as {{'role': 'user', 'content': 'Hello'}}.")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"{type(value).__name__} is not")


def _tidy(messages: Sequence[Message], keep_null_content: bool) -> list[dict[str, Any]]:
    """Drop null fields, and offer reasoning under each name that templates read.

    Some templates show a message's tool calls only if its content is null, so for them that one null stays.
    """
    require_messages(messages)
    tidied = []
    for message in messages:
        fields = {key: value for key, value in message.items() if value is not None}
        if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        if keep_null_content and "content" in message:
            fields = {"content": None} | fields
        tidied.append(fields)
    return tidied
