"""`/tokenize` and `/detokenize`, in the spellings of both vLLM and llama.cpp."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from tomlm.frontend import ContextLengthError, Frontend
from tomlm.options.request import Count
from tomlm.serve.protocol import logprobs
from tomlm.serve.protocol.bodies import Body, Many
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.translation import OpenChat
from tomlm.text.tokenizer import Tokenizer

_CHAT_FIELDS = {"messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}


class TokenizeBody(Body):
    prompt: str | None = None
    """vLLM's name for the text. Special tokens such as a BOS are added to it by default."""
    content: str | None = None
    """llama.cpp's name for the text. By default none are added."""
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    parse_special: Literal[True] = True
    return_token_strs: bool = False
    with_pieces: bool = False

    # The chat checks these.
    messages: Any = None
    tools: Any = None
    chat_template_kwargs: Any = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if len(self.model_fields_set & {"prompt", "content", "messages"}) != 1:
            raise ValueError("give exactly one of prompt, content and messages")
        if self.messages is None and (of_a_chat := self.model_fields_set & _CHAT_FIELDS):
            raise ValueError(f"{min(of_a_chat)} needs messages")
        if self.messages is not None and self.add_special_tokens:
            raise ValueError("a chat's template writes its own special tokens. Remove add_special_tokens")
        return self


class DetokenizeBody(Body):
    tokens: Many[Count]


def tokenize(frontend: Frontend, body: TokenizeBody, open_chat: OpenChat) -> Json:
    tokenizer = frontend.tokenizer
    if body.prompt is not None:
        ids: Sequence[int] = frontend.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
    elif body.content is not None:
        ids = frontend.encode(body.content, add_special_tokens=bool(body.add_special_tokens))
    else:
        ids = chat_prompt_ids({name: getattr(body, name) for name in _CHAT_FIELDS}, open_chat)
    return {
        "tokens": [{"id": id, "piece": _piece(tokenizer, id)} for id in ids] if body.with_pieces else list(ids),
        "token_strs": [logprobs.label(frontend, id) for id in ids] if body.return_token_strs else None,
        "count": len(ids),
        "max_model_len": frontend.any_engine.max_context,
    }


def detokenize(frontend: Frontend, body: DetokenizeBody) -> Json:
    tokenizer = frontend.tokenizer
    size = max(tokenizer.size, frontend.manifest.vocab_size)
    if (largest := max(body.tokens, default=0)) >= size:
        raise RequestError(f"There is no token {largest}. Give ids below {size}.", param="tokens")
    text = tokenizer.decode(body.tokens, keep_special_tokens=True)
    return {"prompt": text, "content": text}


def chat_prompt_ids(chat: Json, open_chat: OpenChat) -> Sequence[int]:
    """The tokens that a chat would start from. Clients count them to learn whether it fits, so it need not."""
    try:
        return open_chat(chat).prompt_ids
    except ContextLengthError as error:
        if not error.prompt_ids:  # It is so long that it was never tokenised.
            raise
        return error.prompt_ids


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
