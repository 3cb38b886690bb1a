"""`/v1/completions`: raw prompts, as text or ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from tomlm.completion import CompletionDelta
from tomlm.frontend import Frontend
from tomlm.options import RequestOptions
from tomlm.runtime.request import Token
from tomlm.serve.protocol import logprobs
from tomlm.serve.protocol.bodies import CompletionBody
from tomlm.serve.protocol.exchange import Exchange, Json


def open_completion(frontend: Frontend, name: str, adapter: Path | None, body: CompletionBody) -> Exchange:
    options = RequestOptions.parse(
        **body.fields_for(RequestOptions),
        max_new_tokens=_max_tokens(body),
        skip_special_tokens=body.skip_special_tokens,
        logprobs=body.echo and body.logprobs is not None,
        top_logprobs=body.logprobs,
        json_schema=body.response_format.output_schema,
        adapter=adapter,
    )
    prompts = [frontend.prepare(prompt, options, raw_new_tokens=frontend.engine.max_context) for prompt in body.prompts]
    choices = [
        TextChoice(frontend, body, prompt, prepared.request.prompt_ids)
        for prompt, prepared in zip(body.prompts, prompts, strict=True)
        for _ in range(body.n)
    ]
    return Exchange(frontend, name, body, prompts, choices)


def _max_tokens(body: CompletionBody) -> int | None:
    """OpenAI's default gives way to an `n_predict` that lifts it, and to a larger `min_tokens`."""
    if "max_tokens" in body.model_fields_set:
        return body.max_tokens
    return None if body.n_predict else max(body.max_tokens, body.fields_for(RequestOptions)["min_tokens"] or 0)


class TextChoice:
    """Writes one sample as text, after its prompt if that is to be echoed."""

    ID_PREFIX: ClassVar[str] = "cmpl"
    OBJECT: ClassVar[str] = "text_completion"
    CHUNK_OBJECT: ClassVar[str] = "text_completion"

    def __init__(self, frontend: Frontend, body: CompletionBody, prompt: str | list[int], ids: Sequence[int]) -> None:
        self._frontend, self._body, self._prompt_ids = frontend, body, ids
        self._logprobs = body.logprobs is not None
        self._is_first = True
        if not isinstance(prompt, str):
            needed = frontend.has_tokenizer and (body.echo or self._logprobs)
            prompt = frontend.tokenizer.decode(prompt, keep_special_tokens=True) if needed else ""
        self._prompt, self._offset = prompt, len(prompt)

    def chunks(self, delta: CompletionDelta) -> list[Json]:
        return [self.whole(delta)]

    def whole(self, delta: CompletionDelta) -> Json:
        is_first, self._is_first = self._is_first, False
        echo = self._body.echo and is_first  # Only a stream's first chunk holds the prompt.
        entry: Json = {
            "text": self._prompt + delta.text if echo else delta.text,
            "logprobs": self._write_logprobs(delta, echo) if self._logprobs else None,
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }
        if self._body.return_token_ids:
            entry["token_ids"] = [token.id for token in delta.tokens]
            entry["prompt_token_ids"] = list(self._prompt_ids) if is_first else None
        elif not self._frontend.has_tokenizer:
            entry["token_ids"] = [*(self._prompt_ids if echo else ()), *(token.id for token in delta.tokens)]
        return entry

    def _write_logprobs(self, delta: CompletionDelta, echo: bool) -> Json:
        tokens: list[Token | int] = [self._prompt_ids[0], *(delta.prompt or ())] if echo else []
        offsets = self._prompt_offsets() if echo else []
        for token in delta.tokens:
            tokens.append(token)
            offsets.append(self._offset)
            if self._is_in_text(token.id):
                self._offset += _characters(logprobs.token_bytes(self._frontend, token.id))
        return logprobs.for_completion(self._frontend, tokens, offsets)

    def _is_in_text(self, token: int) -> bool:
        if not self._frontend.has_tokenizer:
            return False
        return not self._body.skip_special_tokens or token not in self._frontend.tokenizer.special_ids

    def _prompt_offsets(self) -> list[int]:
        """Where each token starts in the prompt. What the tokenizer added, such as a BOS, has no width."""
        text, offsets = self._prompt.encode(), []
        position = offset = 0  # In bytes, and in characters.
        for token in self._prompt_ids:
            offsets.append(min(offset, len(self._prompt)))
            data = logprobs.token_bytes(self._frontend, token)
            if not text.startswith(data, position):
                data = b"" if data and token in self._frontend.tokenizer.special_ids else data.removeprefix(b" ")
            position, offset = position + len(data), offset + _characters(data)
        return offsets


def _characters(data: bytes) -> int:
    """How many characters begin in these UTF-8 bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
