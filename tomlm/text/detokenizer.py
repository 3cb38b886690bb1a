"""Turn tokens into text as they arrive, and watch for stop strings."""

import codecs
from collections.abc import Sequence

from tomlm.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sample. Text is held back while it is part of a character, or could be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), keep_special_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._stop = stop
        self._hidden = frozenset() if keep_special_tokens else tokenizer.special_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False
        """Whether a stop string came. Neither it nor what follows is ever returned."""

    def add(self, token: int) -> str:
        """Take a token, and return the text that it makes certain."""
        if self.stopped or token in self._hidden:
            return ""
        return self._release(self._utf8.decode(self._tokenizer.token_bytes(token)))

    def flush(self) -> str:
        """Return the text that was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._stop:
            return new
        text = self._held + new
        matches = [start for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        open_ends = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stop))
        certain = next(open_ends, len(text))
        self._held = text[certain:]
        return text[:certain]
