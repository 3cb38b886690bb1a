"""The forms that a prompt may take: a text, token ids or a chat."""

import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeGuard

from tomlm.core.errors import TomlmError
from tomlm.text.template import Message

Prompt = str | Sequence[int] | Sequence[Message]


def is_chat(prompt: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def each_prompt(prompts: Any) -> list[Any]:
    """Tell one prompt from a list of them. Whatever is neither is left for `as_ids` to refuse."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one_prompt = bool(items) and isinstance(items[0], Mapping | numbers.Integral)
    return [items] if is_one_prompt else items


def as_ids(prompt: Any) -> list[int]:
    try:
        if not isinstance(prompt, bytes | Mapping | Set):
            return [operator.index(id) for id in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        pass
    raise TomlmError(f"A prompt is a string, a list of token ids or a list of messages, not {prompt!r:.80}.")
