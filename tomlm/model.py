"""The Python API: `tomlm.load`, and the `Model` that it returns."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
from jaxtyping import Float32

from tomlm.completion import ChatReply, Completion
from tomlm.core.errors import TomlmError
from tomlm.decide import Decider, Decision, Schema
from tomlm.frontend import Frontend, Tools
from tomlm.frontend.pooling import listed_inputs, wait_for
from tomlm.frontend.pooling_inputs import Input
from tomlm.frontend.prompts import Prompt, each_prompt
from tomlm.frontend.turn import prepare_turn
from tomlm.options import DEFAULT_MODEL, DecideOptions, LoadOptions, RequestOptions
from tomlm.options.keywords import DecideKeywords, EmbedKeywords, LoadKeywords, RequestKeywords, ScoreKeywords
from tomlm.options.pooling import EmbedOptions, ScoreOptions
from tomlm.text.template import Message

logger = logging.getLogger(__name__)


class Model:
    """A loaded model, as `tomlm.load` returns it. Requests from any number of threads share one batch."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Unpack[RequestKeywords]) -> list[Completion]:
        """Continue raw texts, lists of ids or chats, all in one batch. Each prompt gives `n` completions, in order."""
        checked = RequestOptions.parse(**options)
        return self._frontend.complete([self._frontend.prepare(prompt, checked) for prompt in each_prompt(prompts)])

    def chat(
        self, messages: Sequence[Message], *, tools: Tools | None = None, **options: Unpack[RequestKeywords]
    ) -> ChatReply:
        """Generate the assistant's next message, with its reasoning and its calls to `tools` parsed."""
        style = self._frontend.chat_style
        if tools and style.sets_aside_tools:
            logger.warning("No chat format reads this template's form of call, so calls are left in the reply's text.")
            style = style.keeping_tools()
        turn = prepare_turn(self._frontend, messages, _for_one_sample("chat", options), tools=tools, style=style)
        (completion,) = self._frontend.complete([turn.prepared])
        return turn.read(completion)

    def stream(self, prompt: Prompt, **options: Unpack[RequestKeywords]) -> Iterator[str]:
        """Yield pieces of text as they come. Closing the iterator cancels the request."""
        self._frontend.require_tokenizer()  # Now, and not at the first piece.
        deltas = self._frontend.deltas(self._frontend.prepare(prompt, _for_one_sample("stream", options)))
        return (delta.text for delta in deltas if delta.text)

    def decide(self, schema: Schema, context: str, **options: Unpack[DecideKeywords]) -> Decision[Any]:
        """Choose values, with probabilities, for the fields of a Pydantic class or a JSON Schema. No text is made."""
        return Decider(self._frontend, schema, DecideOptions.parse(**options)).decide(context)

    def decide_many(
        self, schema: Schema, contexts: Iterable[str], **options: Unpack[DecideKeywords]
    ) -> Iterator[Decision[Any]]:
        """Yield a decision for each context, in order."""
        return Decider(self._frontend, schema, DecideOptions.parse(**options)).decide_many(contexts)

    def embed(self, texts: Input | Iterable[Input], **options: Unpack[EmbedKeywords]) -> Float32[np.ndarray, "..."]:
        """Give a vector for each text or list of ids, as the rows of an array. A lone text gives a lone vector."""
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
        """Cancel what is running. Memory is freed once nothing refers to the model."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tomlm.Model {self._frontend.name}>"


def load(model: str | os.PathLike[str] | Mapping[str, Any] = DEFAULT_MODEL, **options: Unpack[LoadKeywords]) -> Model:
    """Load a hub id, a checkpoint folder, an artifact or a spec file; or, given `config`, an Orbax folder or a pytree.

    The options are the CLI's compile options, with underscores. Programs are compiled when they are first needed.
    """
    return Model(Frontend.open(model, LoadOptions.parse(**options)))


def _for_one_sample(method: str, options: RequestKeywords) -> RequestOptions:
    checked = RequestOptions.parse(**options)
    if checked.n > 1:
        raise TomlmError(f"{method} gives one sample. For n={checked.n}, use generate, which takes chats too.")
    return checked
