"""Tokenising takes hundreds of bytes for each token, so a text that is far too long is never tokenised whole."""

import logging

from tomlm.frontend.prompts import ContextLengthError
from tomlm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ALWAYS_COUNTED_TOKENS = 2**17
_PIECE_CHARACTERS = 2**15


class LongTextError(ContextLengthError):
    """A text so far past the context that only its end was tokenised. `prompt_tokens` is an estimate."""

    def __init__(self, estimate: int, limit: int) -> None:
        super().__init__((), 0, limit)
        self.prompt_tokens = estimate

    @property
    def cause(self) -> str:
        return f"The prompt's tokens, about {self.prompt_tokens:,}, far exceed the context of {self.limit:,} tokens."


def encode_within(tokenizer: Tokenizer, text: str, context: int, add_special_tokens: bool, may_crop: bool) -> list[int]:
    """Encode a text, unless it has over twice the context's tokens. Then refuse it, or encode only its end."""
    most = max(2 * context, ALWAYS_COUNTED_TOKENS)
    start, count = len(text), 0
    if len(text) > most:  # A cut adds a token or two, which the margin of a whole context absorbs.
        while start > 0 and count <= most:
            start, end = max(start - _PIECE_CHARACTERS, 0), start
            count += len(tokenizer.encode(text[start:end], add_special_tokens=False))
    if count > most and start > 0:
        if not may_crop:
            raise LongTextError(count * len(text) // (len(text) - start), context)
        logger.warning("Dropped the first %d of the prompt's %d characters.", start, len(text))
        text = text[start:]
    return tokenizer.encode(text, add_special_tokens)
