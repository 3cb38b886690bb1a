"""Text to ids and back."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator

import tokenizers

from tomlm.core.errors import TomlmError

# Byte-level vocabularies spell a printable byte as itself, and the others as the code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@contextlib.contextmanager
def library_faults(problem: str, repair: str = "Check its tokenizer.json.") -> Iterator[None]:
    """Explain the tokenizers library's faults. It raises a bare Exception, and its panics are not even that."""
    try:
        yield
    except (TomlmError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise TomlmError(f"{problem}: {error}. {repair}") from None


def require_unicode(text: str, name: str) -> None:
    """Refuse a text that holds half of a surrogate pair, which the tokenizers library cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TomlmError(f"Character {error.start} of {name} is not valid Unicode. Send UTF-8 text.") from None


class Tokenizer:
    """A checkpoint's tokenizer, which is safe to share between threads.

    Every token stands for some bytes, and a text is its tokens' bytes joined.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._byte_level = self._spell(["a", "Ġ", "a"]) == "a a"
        self._byte_fallback = self._spell(["a", "<0x62>", "a"]) == "aba"
        self._bytes: dict[int, bytes] = {}
        self._special_texts = {id: token.content for id, token in self._added.items() if token.special}
        self.special_ids = frozenset(self._special_texts)
        self.size: int = max(self.vocabulary.values(), default=-1) + 1

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The library's own object. Threads share it, so it must not be changed."""
        return self._backend

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab(with_added_tokens=True))

    @functools.cached_property
    def json(self) -> str:
        """The tokenizer as the text of a tokenizer.json."""
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text, "the prompt")
        with library_faults("The tokenizer cannot encode this text"):
            # Unlike `encode`, this lets go of the GIL, so a long prompt doesn't stall the engine.
            return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: Iterable[int], keep_special_tokens: bool = False) -> str:
        """Decode a whole text. Some tokenizers drop its first space; a `Detokenizer` continues a text and keeps it."""
        with library_faults("The tokenizer cannot decode these tokens"):
            return str(self._backend.decode(list(ids), skip_special_tokens=not keep_special_tokens))

    def token_id(self, token: str) -> int | None:
        id: int | None = self._backend.token_to_id(token)
        return id

    def special_tokens_in(self, text: str) -> dict[int, str]:
        """The special tokens that this text spells, by id."""
        return {id: token for id, token in self._special_texts.items() if token in text}

    def token_bytes(self, id: int) -> bytes:
        """The bytes that a token stands for, or none for an id that the tokenizer lacks."""
        if id not in self._bytes:
            self._bytes[id] = self._find_bytes(id)
        return self._bytes[id]

    def _find_bytes(self, id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(id)
        if piece is None:
            return b""
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if id in self.special_ids:
            return piece.encode()
        if self._byte_level:
            spelt_in_bytes = id not in self._added and all(letter in BYTE_OF_LETTER for letter in piece)
            return bytes(BYTE_OF_LETTER[letter] for letter in piece) if spelt_in_bytes else piece.encode()
        # Decoders trim the ends of a text, so read the piece between two others.
        framed, frame = self._spell(["a", piece, "a"]), self._spell(["a", "a"])
        return framed[1 : len(framed) - len(frame) + 1].encode()

    def _spell(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        with library_faults("The tokenizer cannot decode a token"):
            return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))
