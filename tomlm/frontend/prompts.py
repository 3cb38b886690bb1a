"""The forms that a prompt may take, and how much of one fits the context."""

import logging
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeGuard

from tomlm.core.errors import TomlmError
from tomlm.options import RequestOptions
from tomlm.text.template import Message, require_messages

logger = logging.getLogger(__name__)

RAW_NEW_TOKENS = 256
"""The default for a raw prompt. Unlike a chat, it seldom ends by itself."""

IMAGE_PARTS = ("image", "image_url", "input_image")
"""The `type` of an image among a message's content parts: ours and transformers', and then OpenAI's two."""

_END_MARK = "TOMLM_END_OF_MESSAGE"

Prompt = str | Sequence[int] | Sequence[Message]


class ContextLengthError(TomlmError):
    """A prompt and its reply that don't fit the context. With the numbers, a caller can word the repair its own way."""

    def __init__(self, prompt_ids: Sequence[int], new_tokens: int, limit: int) -> None:
        super().__init__(prompt_ids, new_tokens, limit)
        self.prompt_ids, self.prompt_tokens = prompt_ids, len(prompt_ids)
        self.new_tokens, self.limit = new_tokens, limit

    @property
    def cause(self) -> str:
        return (
            f"The prompt's {self.prompt_tokens:,} tokens and {self.new_tokens:,} new ones "
            f"exceed the context of {self.limit:,} tokens."
        )

    def __str__(self) -> str:
        return (
            f"{self.cause} Shorten the prompt, lower max_new_tokens, "
            "or drop the prompt's start with crop_prompt (--crop-prompt)."
        )


class ImagesTooLongError(ContextLengthError):
    """The same fault in a prompt with images, which is never cropped."""

    def __init__(self, error: ContextLengthError) -> None:
        super().__init__(error.prompt_ids, error.new_tokens, error.limit)
        self.prompt_tokens, self._cause = error.prompt_tokens, error.cause

    @property
    def cause(self) -> str:
        return self._cause

    def __str__(self) -> str:
        return f"{self.cause} Send fewer images or less text, or lower max_new_tokens: crop_prompt can't cut images."


def is_chat(prompt: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _content_parts(message: object) -> Sequence[Any]:
    """A message's content, if that is a list of parts."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    return parts if isinstance(parts, list | tuple) else ()


def _is_image(part: object) -> bool:
    """Whether a part of a message is an image. Video and audio are refused."""
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    for medium in ("video", "audio"):
        if medium in kind:
            raise TomlmError(f"A message holds {medium}, and only text and images are supported. Remove it.")
    return kind in IMAGE_PARTS


def images_in(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    """A chat's image parts, in order."""
    return [part for message in messages for part in _content_parts(message) if _is_image(part)]


def without_pixels(messages: Sequence[Message]) -> list[Message]:
    """The chat as a template expects it, with each image as a bare part."""

    def bare(message: Message) -> Message:
        parts = [{"type": "image"} if _is_image(part) else part for part in _content_parts(message)]
        return {**message, "content": parts} if parts else message

    return [bare(message) for message in messages]


def with_images(messages: Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """The chat, with these images at the start of the user's last message."""
    require_messages(messages)
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    if last is None:
        raise TomlmError("An image needs a message of the user's to go in. Add one.")
    content = messages[last].get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else _content_parts(messages[last])
    shown = {**messages[last], "content": [*image_parts(images), *parts]}
    return [*messages[:last], shown, *messages[last + 1 :]]


def image_parts(images: Sequence[Any]) -> list[dict[str, Any]]:
    return [{"type": "image", "image": image} for image in images]


def render_unfinished(render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
    """A chat's text up to the end of its last message's content, without whatever the template closes that with."""
    marked = _with_mark(messages[-1].get("content")) if isinstance(messages[-1], Mapping) else None
    if marked is None:
        raise TomlmError("continue_final_message needs a last message with text in it. Give one, or leave it out.")
    if messages[-1].get("tool_calls"):  # They come after its text, so they would be cut off.
        raise TomlmError("The last message holds tool calls, so it cannot be continued. Send their results after it.")
    before, mark, after = render([*messages[:-1], {**messages[-1], "content": marked}]).rpartition(_END_MARK)
    if not mark:
        raise TomlmError("The chat template does not show the last message. Leave out continue_final_message.")
    # A template that trims the blank after the mark would have trimmed the message's own.
    return before if after.startswith(" ") else before.rstrip()


def _with_mark(content: Any) -> Any:
    """A message's content with a mark and a blank after its text, or None if it does not end in text."""
    match content:
        case str():
            return f"{content}{_END_MARK} "
        case [*earlier, {"text": str(text)} as last]:
            return [*earlier, {**last, "text": _with_mark(text)}]
    return None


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
        needed = max(options.min_tokens, 1)
        default_new_tokens = max(default_new_tokens, needed)
        kept_by_cropping = max(min(default_new_tokens, RAW_NEW_TOKENS, limit // 2), options.min_tokens)
    else:
        needed = kept_by_cropping = asked
    if len(ids) + needed > limit:
        room = limit - kept_by_cropping
        if not options.crop_prompt or room <= 0:
            raise ContextLengthError(ids, needed, limit)
        logger.warning("Dropped the first %d of the prompt's %d tokens.", len(ids) - room, len(ids))
        ids = ids[-room:]
    new_tokens = min(default_new_tokens, limit - len(ids)) if asked is None else asked
    return ids, new_tokens
