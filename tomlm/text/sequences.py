"""Tokenise texts and pairs for a model that reads each input whole: with its special tokens, within its limit."""

import dataclasses
from collections.abc import Sequence

import tokenizers

from tomlm.text.tokenizer import Tokenizer, library_faults, require_unicode

_FIRST_LOOK_CHARACTERS = 2**15


@dataclasses.dataclass(frozen=True)
class Framing:
    """The special tokens that a tokenizer puts around one text or two, and each token's type."""

    pieces: tuple[tuple[int | None, int, int], ...]
    """In order: the number of a text, or None for a special token; that token's id; and the type."""

    @classmethod
    def of(cls, example: tokenizers.Encoding) -> "Framing":
        tokens = zip(example.sequence_ids, example.ids, example.type_ids, strict=True)
        pieces: list[tuple[int | None, int, int]] = []
        for text, id, kind in tokens:
            if text is None or not pieces or pieces[-1][0] != text:
                pieces.append((text, id, kind))
        return cls(tuple(pieces))

    @property
    def special_tokens(self) -> int:
        return sum(text is None for text, _, _ in self.pieces)

    def around(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """The ids of the whole input, and their types."""
        ids: list[int] = []
        types: list[int] = []
        for text, special_id, kind in self.pieces:
            piece = [special_id] if text is None else texts[text]
            ids += piece
            types += [kind] * len(piece)
        return ids, types


class SequenceTokenizer:
    """Tokenises and crops the inputs of a model that embeds or scores.

    `limit` is the most tokens in one input. Cropping keeps a text's start, or with `crops_start` its end.
    """

    def __init__(self, tokenizer: Tokenizer, limit: int, lower_case: bool, crops_start: bool) -> None:
        self._limit, self._crops_start = limit, crops_start
        self._backend = tokenizer.backend
        with library_faults("The tokenizer cannot encode a text"):
            if lower_case:
                self._backend = tokenizers.Tokenizer.from_str(tokenizer.json)
                steps = [tokenizers.normalizers.Lowercase(), *filter(None, [self._backend.normalizer])]
                self._backend.normalizer = tokenizers.normalizers.Sequence(steps)
            word = next((word for word in ("a", "0") if self._encode([word])[0]), tokenizer.decode([0], True))
            self.framings = {1: Framing.of(self._backend.encode(word)), 2: Framing.of(self._backend.encode(word, word))}
            """The framing of one text, and that of a pair."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's own ids. Of a text far past the limit, only enough is tokenised to show that, and to crop it."""
        for text in texts:
            require_unicode(text, "a text")
        with library_faults("The tokenizer cannot encode this text"):
            return self._encode([self._shortened(text) for text in texts])

    def crop(self, texts: Sequence[Sequence[int]], room: int) -> list[Sequence[int]]:
        """Cut one text, or the longer of two first, until they have `room` tokens together."""
        if len(texts) == 1:
            return [self._keep(texts[0], room)]
        first, second = texts
        shorter_keeps = min(len(first), len(second), room // 2)
        first_keeps = shorter_keeps if len(first) <= len(second) else room - shorter_keeps
        return [self._keep(first, first_keeps), self._keep(second, room - first_keeps)]

    def _keep(self, ids: Sequence[int], count: int) -> Sequence[int]:
        return ids[max(len(ids) - count, 0) :] if self._crops_start else ids[:count]

    def _shortened(self, text: str) -> str:
        size = _FIRST_LOOK_CHARACTERS
        while size < len(text):
            piece = text[-size:] if self._crops_start else text[:size]
            if len(self._encode([piece])[0]) > 2 * self._limit + 100:  # The cut changes only the tokens next to it.
                return piece
            size *= 4
        return text

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
