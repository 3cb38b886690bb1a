"""The forms that a prompt may take, and how much of one fits the context."""

import logging
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeGuard

from tomlm.core.errors import TomlmError
from tomlm.options import RequestOptions
from tomlm.text.template import Message

logger = logging.getLogger(__name__)

RAW_NEW_TOKENS = 256
"""The default for a raw prompt. Unlike a chat, it seldom ends by itself."""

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


def fit_to_context(
    ids: Sequence[int], options: RequestOptions, default_new_tokens: int, limit: int
) -> tuple[Sequence[int], int]:
    """The prompt and the number of new tokens, such that both fit the context. Only a default is cut unasked."""
    asked = options.max_new_tokens
    if asked is None:
        needed, kept_by_cropping = 1, min(default_new_tokens, RAW_NEW_TOKENS, limit // 2)
    else:
        needed = kept_by_cropping = asked
    if len(ids) + needed > limit:
        room = limit - kept_by_cropping
        if not options.crop_prompt or room <= 0:
            raise TomlmError(
                f"The prompt's {len(ids):,} tokens and {needed:,} new ones exceed the context of {limit:,} tokens. "
                "Shorten the prompt, lower max_new_tokens, or drop the prompt's start with crop_prompt (--crop-prompt)."
            )
        logger.warning("Dropped the first %d of the prompt's %d tokens.", len(ids) - room, len(ids))
        ids = ids[-room:]
    new_tokens = min(default_new_tokens, limit - len(ids)) if asked is None else asked
    return ids, new_tokens
