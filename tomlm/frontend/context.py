"""Fit a prompt and its reply into the model's context, or say why they do not fit."""

import logging
from collections.abc import Sequence

from tomlm.core.errors import TomlmError
from tomlm.options import RequestOptions
from tomlm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

RAW_NEW_TOKENS = 256
"""The default limit on a raw prompt's reply. Unlike a chat's reply, it seldom ends by itself."""
ALWAYS_COUNTED_TOKENS = 2**17
_PIECE_CHARACTERS = 2**15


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
    """A prompt with images does not fit the context. Such a prompt is never cropped."""

    def __init__(self, error: ContextLengthError) -> None:
        super().__init__(error.prompt_ids, error.new_tokens, error.limit)
        self.prompt_tokens, self._cause = error.prompt_tokens, error.cause

    @property
    def cause(self) -> str:
        return self._cause

    def __str__(self) -> str:
        return f"{self.cause} Send fewer images or less text, or lower max_new_tokens: crop_prompt can't cut images."


class LongTextError(ContextLengthError):
    """A text so far past the context that only its end was tokenised. `prompt_tokens` is an estimate."""

    def __init__(self, estimate: int, limit: int) -> None:
        super().__init__((), 0, limit)
        self.prompt_tokens = estimate

    @property
    def cause(self) -> str:
        return f"The prompt's tokens, about {self.prompt_tokens:,}, far exceed the context of {self.limit:,} tokens."


def encode_within(tokenizer: Tokenizer, text: str, context: int, add_special_tokens: bool, may_crop: bool) -> list[int]:
    """Encode a text. If it has over twice the context's tokens, refuse it, or with `may_crop` encode only its end.

    Tokenising takes hundreds of bytes for each token, so a text that is far too long is never tokenised whole.
    """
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


def fit_to_context(
    ids: Sequence[int], options: RequestOptions, default_new_tokens: int, limit: int
) -> tuple[Sequence[int], int]:
    """Return the prompt and a limit on new tokens that together fit a context of `limit` tokens.

    A default limit is lowered to fit, but one that the request gave is not. The prompt is cut only with `crop_prompt`.
    """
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
