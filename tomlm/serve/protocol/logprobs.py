"""Log-probs in the two shapes that OpenAI gives them."""

from collections.abc import Sequence
from typing import Any

from tomlm.frontend import Frontend
from tomlm.runtime.request import Token

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def label(frontend: Frontend, token: int) -> str:
    """A token as text. Part of a character is spelt out in bytes, so that different tokens stay different."""
    data = token_bytes(frontend, token)
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_bytes(frontend: Frontend, token: int) -> bytes:
    return frontend.tokenizer.token_bytes(token) if frontend.has_tokenizer else b""


def for_chat(frontend: Frontend, tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": label(frontend, token),
            "logprob": max(logprob, _FLOOR),
            "bytes": list(token_bytes(frontend, token)),
        }

    content = [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]} for token in tokens
    ]
    return {"content": content, "refusal": None}


def for_completion(frontend: Frontend, tokens: Sequence[Token | int], offsets: list[int]) -> dict[str, Any]:
    """The log-probs of a text completion. A bare id stands for a prompt's first token, which has none."""

    def alternatives(token: Token) -> dict[str, float]:
        found: dict[str, float] = {}
        for candidate, logprob in (*token.top, (token.id, token.logprob)):
            found.setdefault(label(frontend, candidate), max(logprob, _FLOOR))
        return found

    return {
        "tokens": [label(frontend, token if isinstance(token, int) else token.id) for token in tokens],
        "token_logprobs": [None if isinstance(token, int) else max(token.logprob, _FLOOR) for token in tokens],
        "top_logprobs": [None if isinstance(token, int) else alternatives(token) for token in tokens],
        "text_offset": offsets,
    }
