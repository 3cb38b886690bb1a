"""A model behind the request and response bodies of OpenAI's and Anthropic's APIs."""

import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tomlm.chat.style import ChatStyle
from tomlm.core.errors import TomlmError
from tomlm.frontend import ContextLengthError, Frontend
from tomlm.frontend.futures import settle
from tomlm.serve.protocol import tokens
from tomlm.serve.protocol.bodies import Body, ChatBody, CompletionBody, DecideBody
from tomlm.serve.protocol.chat import open_chat
from tomlm.serve.protocol.completions import open_completion
from tomlm.serve.protocol.decisions import answer_decision
from tomlm.serve.protocol.errors import RequestError, past_the_context
from tomlm.serve.protocol.exchange import Exchange, Json
from tomlm.serve.protocol.messages.body import CountTokensBody, MessagesBody
from tomlm.serve.protocol.messages.request import count_tokens, open_message
from tomlm.serve.protocol.pooling import EmbeddingsBody, RerankBody, answer_embeddings, answer_rerank
from tomlm.serve.protocol.responses.body import ResponsesBody
from tomlm.serve.protocol.responses.request import open_response
from tomlm.serve.protocol.responses.store import ResponseStore
from tomlm.serve.protocol.thinking import ThinkingSwitch
from tomlm.serve.protocol.translation import TranslatedExchange

COMPLETIONS, CHAT, DECIDE = "/v1/completions", "/v1/chat/completions", "/v1/decide"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
BATCHABLE = (*GENERATING, DECIDE, EMBEDDINGS, RERANK)
"""The routes that `Service.answer` takes."""
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
_DECIDE_THREADS = 16
MAX_MESSAGES = 2**14

AnyExchange = Exchange | TranslatedExchange


class Service:
    """Answers request bodies, for the server and for batch files.

    A body's `model` is `name` or a key of `adapters`. With no `name`, any other value means the base model.
    With `keeps_responses`, a request to `/v1/responses` can go on from an earlier one.
    """

    def __init__(
        self,
        frontend: Frontend,
        *,
        name: str | None = None,
        adapters: Mapping[str, Path] | None = None,
        chat_format: str | None = None,
        keeps_responses: bool = False,
    ) -> None:
        self.frontend, self.name, self._any_name = frontend, name or frontend.name, name is None
        self._adapters = dict(adapters or {})
        if self.name in self._adapters:
            raise TomlmError(f"An adapter has the model's own name, '{self.name}'. Give it another.")
        for folder in self._adapters.values():
            frontend.adapter(folder)
        self._style: ChatStyle | None = None
        if frontend.has_chat_template:
            self._style = ChatStyle(frontend.chat_template, chat_format) if chat_format else frontend.chat_style
        self.chat_format = self._style.name if self._style else None
        self.responses = ResponseStore() if keeps_responses else ResponseStore(max_bytes=0)
        self._created = int(time.time())
        self._deciders = ThreadPoolExecutor(_DECIDE_THREADS, thread_name_prefix="tomlm-decide")
        self._background_deciders = ThreadPoolExecutor(_DECIDE_THREADS, thread_name_prefix="tomlm-decide")

    def models(self) -> Json:
        return {"object": "list", "data": [self.describe(name) for name in (self.name, *self._adapters)]}

    def describe(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tomlm",
            "parent": self.name if self._adapter(name) else None,
            "max_model_len": self.frontend.any_engine.max_context,
        }

    def open(self, url: str, body: Any) -> AnyExchange:
        """Check and tokenise a request to generate, which can take a moment. Nothing runs until it is started."""
        _refuse_many_messages(body)
        if url == RESPONSES:
            response = ResponsesBody.parse(body)
            return open_response(self.frontend, response, self._open_chat, self._thinking, self.responses)
        if url == MESSAGES:
            return open_message(self.frontend, MessagesBody.parse(body), self._open_chat, self._thinking)
        try:
            if url == COMPLETIONS:
                completion = CompletionBody.parse(body)
                return open_completion(self.frontend, *self._target(completion), completion)
            if url == CHAT:
                return self._open_chat(body)
        except ContextLengthError as error:
            prompt_field, note = "messages" if url == CHAT else "prompt", " crop_prompt would drop the prompt's start."
            raise past_the_context(error, prompt_field, _limit_field(url, body), note) from None
        known = ", ".join(BATCHABLE)
        raise RequestError(f"There is no route {url!r:.80}. Use one of: {known}.", status=404)

    def tokenize(self, body: Any) -> Json:
        _refuse_many_messages(body)
        request = tokens.TokenizeBody.parse(body)
        self._target(request)
        return tokens.tokenize(self.frontend, request, self._open_chat)

    def detokenize(self, body: Any) -> Json:
        request = tokens.DetokenizeBody.parse(body)
        self._target(request)
        return tokens.detokenize(self.frontend, request)

    def count_tokens(self, body: Any) -> Json:
        _refuse_many_messages(body)
        return count_tokens(self.frontend, CountTokensBody.parse(body), self._open_chat, self._thinking)

    def answer(self, url: str, body: Any, is_background: bool = False) -> Future[Json]:
        """Start a request, and return a future of its whole response. Cancelling the future cancels the request."""
        if url == EMBEDDINGS:
            embeddings = EmbeddingsBody.parse(body)
            return answer_embeddings(self.frontend, self._target(embeddings)[0], embeddings, is_background)
        if url == RERANK:
            rerank = RerankBody.parse(body)
            return answer_rerank(self.frontend, self._target(rerank)[0], rerank, is_background)
        if url == DECIDE:
            decision = DecideBody.parse(body)
            threads = self._background_deciders if is_background else self._deciders
            return answer_decision(self.frontend, *self._target(decision), decision, threads, is_background)
        exchange = self.open(url, body)
        response = Future[Json]()
        if exchange.stream:
            raise RequestError("Only a server can stream. Remove stream.", param="stream")
        exchange.start(lambda: settle(response, exchange.response), is_background)
        response.add_done_callback(lambda _: exchange.cancel())
        return response

    def _open_chat(self, body: Any) -> Exchange:
        chat = ChatBody.parse(body)
        return open_chat(self.frontend, *self._target(chat), chat, body.get("tools"), self._style)

    @functools.cached_property
    def _thinking(self) -> ThinkingSwitch:
        return ThinkingSwitch.of(self._style or self.frontend.chat_style)

    def _target(self, body: Body) -> tuple[str, Path | None]:
        """The name under which a request is answered, and its adapter's folder."""
        adapter = self._adapter(body.model)
        if body.model and adapter:
            return body.model, adapter
        return self.name, None

    def _adapter(self, name: str | None) -> Path | None:
        if name is not None and name in self._adapters:
            return self._adapters[name]
        if name in (None, self.name) or self._any_name:
            return None
        served = ", ".join(map(repr, (self.name, *self._adapters)))
        message = f"There is no model {name!r:.80} here. Use one of: {served}."
        raise RequestError(message, param="model", status=404, code="model_not_found")


def _refuse_many_messages(body: Any) -> None:
    """Refuse too many messages before the body is validated, since validating and rendering take time for each."""
    for field in ("messages", "input"):
        if isinstance(body, dict) and isinstance(body.get(field), list) and len(body[field]) > MAX_MESSAGES:
            message = f"There are more than {MAX_MESSAGES:,} messages. Shorten {field}."
            raise RequestError(message, param=field, code="context_length_exceeded")


def _limit_field(url: str, body: Json) -> str | None:
    """The field that bounds a reply's length, as the client spelt it. A completion has one even when left out."""
    given = [name for name in _LIMIT_FIELDS if body.get(name) not in (None, -1)]
    if given:
        return given[0]
    return "max_tokens" if url == COMPLETIONS else None
