"""Where a stop string counts in a chat's reply."""

from collections.abc import Collection

from tomlm.chat.parser import ReplyParser


class AnswerScope:
    """A stop string counts in the answer, and not in reasoning or in a call.

    One that holds a tag of the chat format, such as `</think>`, is meant for the markup, so it counts anywhere.
    """

    def __init__(self, parser: ReplyParser, tags: Collection[str]) -> None:
        self._parser, self._tags = parser, tags

    def feed(self, text: str, *, last: bool) -> None:
        self._parser.feed(text, last=last)

    def counts(self, stop: str, position: int) -> bool | None:
        return any(tag in stop for tag in self._tags) or self._parser.in_answer(position)
