"""The Python API: `tomlm.load`, and the `Model` that it returns."""

import asyncio
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
from jaxtyping import Float32
from pydantic import BaseModel

from tomlm.chat.style import Tools
from tomlm.completion import ChatReply, Completion
from tomlm.core.errors import TomlmError
from tomlm.decide import Decider, Decision, Schema
from tomlm.frontend import Frontend, streams
from tomlm.frontend.futures import wait_for
from tomlm.frontend.messages import images_in
from tomlm.frontend.pooling import listed_inputs
from tomlm.frontend.pooling_inputs import Input
from tomlm.frontend.prompts import Prompt, as_ids, each_prompt, is_chat
from tomlm.frontend.request import PreparedRequest
from tomlm.frontend.turn import PreparedTurn, prepare_turn
from tomlm.options import DEFAULT_MODEL, DecideOptions, LoadOptions, RequestOptions
from tomlm.options.keywords import DecideKeywords, EmbedKeywords, LoadKeywords, RequestKeywords, ScoreKeywords
from tomlm.options.pooling import EmbedOptions, ScoreOptions
from tomlm.text.template import Message

logger = logging.getLogger(__name__)

Chat = str | Sequence[Message | BaseModel]
"""Messages, as dicts or as the openai package's objects. A string is one message from the user."""


class Model:
    """A loaded model, as `tomlm.load` returns it.

    Any number of threads may call it, and their requests share one batch. A `with` block closes it at its end.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        per_prompt: Sequence[RequestKeywords] | None = None,
        **options: Unpack[RequestKeywords],
    ) -> list[Completion]:
        """Generate from one prompt or a list of them, in one batch. Each prompt gives `n` completions, in order.

        A string or a list of token ids is continued as it is, and a list of messages goes through the chat template.
        `per_prompt` holds a dict of options for each prompt, which override the common ones.
        """
        return self._frontend.complete(self._prepare_all(prompts, per_prompt, options))

    async def agenerate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        per_prompt: Sequence[RequestKeywords] | None = None,
        **options: Unpack[RequestKeywords],
    ) -> list[Completion]:
        """The same as `generate`, as a coroutine. Cancelling its task cancels the requests."""
        requests = await asyncio.to_thread(self._prepare_all, prompts, per_prompt, options)
        return await streams.complete(self._frontend, requests)

    def chat(self, messages: Chat, *, tools: Tools | None = None, **options: Unpack[RequestKeywords]) -> ChatReply:
        """Generate the assistant's next message, with its reasoning and its calls to `tools` parsed."""
        turn = self._prepare_turn(messages, tools, _for_one_sample("chat", options))
        (completion,) = self._frontend.complete([turn.prepared])
        return turn.read(completion)

    async def achat(
        self, messages: Chat, *, tools: Tools | None = None, **options: Unpack[RequestKeywords]
    ) -> ChatReply:
        """The same as `chat`, as a coroutine. Cancelling its task cancels the request."""
        turn = await asyncio.to_thread(self._prepare_turn, messages, tools, _for_one_sample("achat", options))
        (completion,) = await streams.complete(self._frontend, [turn.prepared])
        return turn.read(completion)

    def stream(self, prompt: Prompt, **options: Unpack[RequestKeywords]) -> streams.Stream:
        """Generate from one prompt, and yield the text piece by piece as it comes."""
        self._frontend.require_tokenizer()  # Now, and not at the first piece.
        prepared = self._frontend.prepare(_with_plain_messages(prompt), _for_one_sample("stream", options))
        return streams.Stream(self._frontend.deltas(prepared))

    def astream(self, prompt: Prompt, **options: Unpack[RequestKeywords]) -> streams.AsyncStream:
        """The same as `stream`, for `async for`."""
        self._frontend.require_tokenizer()
        plain, checked = _with_plain_messages(prompt), _for_one_sample("astream", options)
        return streams.AsyncStream(self._frontend, lambda: self._frontend.prepare(plain, checked))

    def tokenize(self, prompt: Chat, *, add_special_tokens: bool = True) -> list[int]:
        """Give the token ids that `generate` would use for a text or for messages, even if they exceed the context.

        `add_special_tokens` applies only to a text, since a chat template writes its own special tokens.
        """
        frontend, plain = self._frontend, _with_plain_messages(prompt)
        if isinstance(plain, str):
            return frontend.tokenizer.encode(plain, add_special_tokens)
        if not is_chat(plain):
            raise TomlmError(f"tokenize takes one text or one list of messages, not {prompt!r:.80}.")
        if images_in(plain):  # Only the request's own path knows how many tokens a picture takes.
            return list(frontend.prepare_chat(plain, RequestOptions()).request.prompt_ids)
        return frontend.tokenizer.encode(frontend.chat_style.render(plain, None, True), add_special_tokens=False)

    def detokenize(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        """Give the text of some token ids."""
        checked, size = as_ids(ids), self._frontend.manifest.vocab_size
        if wrong := [id for id in checked if not 0 <= id < size]:
            raise TomlmError(f"There is no token {wrong[0]}. Use ids from 0 to {size - 1}.")
        return self._frontend.tokenizer.decode(checked, keep_special_tokens)

    def update_weights(self, weights: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        """Replace some or all of the weights, from the tree of `as_function`, a checkpoint's tree or a folder.

        This returns once the running requests have ended on the old weights. If it raises, nothing has changed.
        """
        self._frontend.update_weights(weights)

    def decide(self, schema: Schema, context: str, **options: Unpack[DecideKeywords]) -> Decision[Any]:
        """Choose a value for each field of `schema`, with probabilities, after reading the text `context`.

        The schema is a Pydantic class or a JSON Schema. The choices are scored, and no text is generated.
        """
        return Decider(self._frontend, schema, DecideOptions.parse(**options)).decide(context)

    def decide_many(
        self, schema: Schema, contexts: Iterable[str], **options: Unpack[DecideKeywords]
    ) -> Iterator[Decision[Any]]:
        """Yield a decision for each text of `contexts`, in order. The texts are read as they are needed."""
        return Decider(self._frontend, schema, DecideOptions.parse(**options)).decide_many(contexts)

    def embed(self, texts: Input | Iterable[Input], **options: Unpack[EmbedKeywords]) -> Float32[np.ndarray, "..."]:
        """Give a vector for each text or list of token ids, as the rows of an array. One text gives one vector."""
        embedder, (inputs, is_one) = self._frontend.pooling("embed"), listed_inputs(texts)
        vectors = wait_for(embedder.embed(inputs, EmbedOptions.parse(**options))).values
        return vectors[0] if is_one else vectors

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[ScoreKeywords]
    ) -> Float32[np.ndarray, " documents"]:
        """Score how well each document answers the query. The scores are in the documents' order."""
        reranker, (texts, _) = self._frontend.pooling("rerank"), listed_inputs(documents)
        return wait_for(reranker.rerank(query, texts, ScoreOptions.parse(**options))).values[:, 0]

    def classify(self, texts: Input | Iterable[Input], **options: Unpack[ScoreKeywords]) -> list[dict[str, float]]:
        """Give each label's probability for each text, pair of texts, list of ids or chat."""
        classifier, (inputs, _) = self._frontend.pooling("classify"), listed_inputs(texts)
        scores = wait_for(classifier.classify(inputs, ScoreOptions.parse(**options))).values
        return [dict(zip(classifier.info.labels, row, strict=True)) for row in scores.tolist()]

    def close(self) -> None:
        """Cancel the running requests. The model's memory is freed once nothing refers to it."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tomlm.Model {self._frontend.name}>"

    def _prepare_all(
        self, prompts: Any, per_prompt: Sequence[RequestKeywords] | None, options: RequestKeywords
    ) -> list[PreparedRequest]:
        listed = [_with_plain_messages(prompt) for prompt in each_prompt(_with_plain_messages(prompts))]
        checked = [RequestOptions.parse(**options)] * len(listed)
        if per_prompt is not None:
            if len(per_prompt) != len(listed) or not all(isinstance(own, Mapping) for own in per_prompt):
                raise TomlmError(f"per_prompt must be a list of {len(listed)} dicts of options: one for each prompt.")
            common = RequestOptions.under_own_names(dict(options))
            checked = [RequestOptions.parse(**common | RequestOptions.under_own_names(dict(own))) for own in per_prompt]
        requests = [self._frontend.prepare(prompt, own) for prompt, own in zip(listed, checked, strict=True)]
        _warn_of_equal_samples(requests)
        return requests

    def _prepare_turn(self, chat: Chat, tools: Tools | None, options: RequestOptions) -> PreparedTurn:
        messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else _with_plain_messages(chat)
        style = self._frontend.chat_style
        if tools and style.sets_aside_tools:
            logger.warning("No chat format reads this template's form of call, so calls are left in the reply's text.")
            style = style.keeping_tools()
        return prepare_turn(self._frontend, messages, options, tools=tools, style=style)


def load(model: str | os.PathLike[str] | Mapping[str, Any] = DEFAULT_MODEL, **options: Unpack[LoadKeywords]) -> Model:
    """Load a model from a hub id, a checkpoint folder, a GGUF file, an artifact or a spec file.

    With the option `config`, it also loads an Orbax folder or a pytree of weights. Programs are compiled when they are
    first needed.
    """
    return Model(Frontend.open(model, LoadOptions.parse(**options)))


def _with_plain_messages(prompt: Any) -> Any:
    """The prompt, with any of an SDK's message objects turned into dicts."""
    if not isinstance(prompt, list | tuple):
        return prompt
    return [_plain_message(each) for each in prompt]


def _plain_message(message: Any) -> Any:
    if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list | tuple):
        return message | {"tool_calls": _with_plain_messages(calls)}  # They are often copied from the SDK's reply.
    return message.model_dump(exclude_none=True) if isinstance(message, BaseModel) else message


def _warn_of_equal_samples(requests: Sequence[PreparedRequest]) -> None:
    seeded = [
        (request.prompt_ids, repr(request.sampling), request.adapter and request.adapter.digest)
        for request in (each.request for each in requests)
        # Equal ids may stand for different images.
        if request.sampling.temperature > 0 and request.sampling.seed is not None and request.images is None
    ]
    if len(set(seeded)) < len(seeded):
        logger.warning(
            "Equal prompts under one seed give equal samples. For different ones, give the prompt once, with n."
        )


def _for_one_sample(method: str, options: RequestKeywords) -> RequestOptions:
    checked = RequestOptions.parse(**options)
    if checked.n > 1:
        raise TomlmError(f"{method} gives one sample. For n={checked.n}, use generate, which takes chats too.")
    return checked
