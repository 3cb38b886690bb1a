"""Edit a chat's messages for the template: find and add images, and leave the last message open."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.text.template import Message, require_messages

IMAGE_PARTS = ("image", "image_url", "input_image")
"""The `type` of an image among a message's content parts: ours and transformers', and then OpenAI's two."""

_END_MARK = "TOMLM_END_OF_MESSAGE"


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
