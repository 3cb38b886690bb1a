"""`/v1/completions`: raw prompts, as text or ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from tomlm.completion import Delta
from tomlm.options import RequestOptions
from tomlm.runtime.request import Token
from tomlm.serve.protocol import logprobs
from tomlm.serve.protocol.bodies import CompletionBody
from tomlm.serve.protocol.exchange import Exchange, Json

if TYPE_CHECKING:
    from tomlm.model import Model


def open_completion(model: "Model", name: str, adapter: Path | None, body: CompletionBody) -> Exchange:
    options = RequestOptions.parse(
        **body.options,
        max_new_tokens=body.max_tokens,
        logprobs=body.echo and body.logprobs is not None,
        top_logprobs=body.logprobs,
        json_schema=body.response_format.output_schema,
        adapter=adapter,
    )
    prompts = [model.prepare(prompt, options) for prompt in body.prompts]
    choices = [
        TextChoice(model, body, prompt, prepared.request.prompt_ids)
        for prompt, prepared in zip(body.prompts, prompts, strict=True)
        for _ in range(body.n)
    ]
    return Exchange(model, name, body, prompts, choices)


class TextChoice:
    ID_PREFIX: ClassVar[str] = "cmpl"
    OBJECT: ClassVar[str] = "text_completion"
    CHUNK_OBJECT: ClassVar[str] = "text_completion"

    def __init__(self, model: "Model", body: CompletionBody, prompt: str | list[int], ids: Sequence[int]) -> None:
        self._model, self._echo, self._logprobs, self._prompt_ids = model, body.echo, body.logprobs is not None, ids
        if not isinstance(prompt, str):
            needed = model.has_tokenizer and (self._echo or self._logprobs)
            prompt = model.tokenizer.decode(prompt, keep_special_tokens=True) if needed else ""
        self._prompt, self._offset = prompt, len(prompt)

    def chunks(self, delta: Delta) -> list[Json]:
        return [self.whole(delta)]

    def whole(self, delta: Delta) -> Json:
        echo, self._echo = self._echo, False
        entry: Json = {
            "text": self._prompt + delta.text if echo else delta.text,
            "logprobs": self._write_logprobs(delta, echo) if self._logprobs else None,
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }
        if not self._model.has_tokenizer:
            entry["token_ids"] = [*(self._prompt_ids if echo else ()), *(token.id for token in delta.tokens)]
        return entry

    def _write_logprobs(self, delta: Delta, echo: bool) -> Json:
        tokens: list[Token | int] = [self._prompt_ids[0], *(delta.prompt or ())] if echo else []
        offsets = self._prompt_offsets() if echo else []
        for token in delta.tokens:
            tokens.append(token)
            offsets.append(self._offset)
            if self._model.has_tokenizer and token.id not in self._model.tokenizer.special_ids:
                self._offset += _characters(logprobs.token_bytes(self._model, token.id))
        return logprobs.for_completion(self._model, tokens, offsets)

    def _prompt_offsets(self) -> list[int]:
        """What the tokenizer added, a BOS or a leading space, is not in the text and so has no width."""
        text, position, offset, offsets = self._prompt.encode(), 0, 0, []
        for token in self._prompt_ids:
            offsets.append(min(offset, len(self._prompt)))
            data = logprobs.token_bytes(self._model, token)
            if not text.startswith(data, position):
                data = b"" if data and token in self._model.tokenizer.special_ids else data.removeprefix(b" ")
            position, offset = position + len(data), offset + _characters(data)
        return offsets


def _characters(data: bytes) -> int:
    """How many characters begin in these UTF-8 bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
