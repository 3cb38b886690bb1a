"""Turn tokens into text as they arrive, and watch for stop strings."""

import codecs
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from tomlm.text.tokenizer import Tokenizer


class StopScope(Protocol):
    """Reads a sample's text, and says where in it a stop string counts."""

    def feed(self, text: str, *, last: bool) -> object: ...

    def counts(self, stop: str, position: int) -> bool | None:
        """Whether the stop string that starts at this position ends the sample. None if more text must decide."""


class Detokenizer:
    """Decodes one sample. Text is held back while it is part of a character, or could be the start of a stop string.

    `shown` are special tokens to keep even if the others are not. With no `scope`, a stop string counts anywhere.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        keep_special_tokens: bool = False,
        *,
        shown: Collection[int] = (),
        scope: StopScope | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop, self._shown, self._scope = stop, shown, scope
        self._hidden = frozenset() if keep_special_tokens else tokenizer.special_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._released = 0
        self.stop_string: str | None = None
        """The stop string that came. Neither it nor what follows is ever returned."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, token: int, may_stop: bool = True) -> str:
        """Take a token, and return the text that it makes certain."""
        if self.stop_string is not None or (token in self._hidden and token not in self._shown):
            return ""
        return self._release(self._utf8.decode(self._tokenizer.token_bytes(token)), may_stop, last=False)

    def flush(self) -> str:
        """Return the text that was held back, once no more tokens will come."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), may_stop=True, last=True)

    def _release(self, new: str, may_stop: bool, last: bool) -> str:
        if not self._stop:
            return new
        if self._scope:
            self._scope.feed(new, last=last)
        text = self._held + new
        certain = self._certain(text, last) if may_stop else len(text)
        self._held = text[certain:]
        self._released += certain
        return text[:certain]

    def _certain(self, text: str, last: bool) -> int:
        """How much of the text surely comes before any stop string."""
        for start, stop in sorted(self._matches(text)):
            counts = self._scope.counts(stop, self._released + start) if self._scope else True
            if counts:
                self.stop_string = stop
            if counts or counts is None:
                return start if counts else min(start, self._open_end(text))
        return len(text) if last else self._open_end(text)

    def _matches(self, text: str) -> Iterator[tuple[int, str]]:
        for stop in self._stop:
            start = -1
            while (start := text.find(stop, start + 1)) >= 0:
                yield start, stop

    def _open_end(self, text: str) -> int:
        """Where the end of the text begins that more text could turn into a stop string."""
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stop))
        return next(starts, len(text))
