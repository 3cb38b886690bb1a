"""The one path of every request to embed, rerank or classify."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tomlm.core.contract.pooling import ScoreActivation
from tomlm.core.errors import TomlmError
from tomlm.frontend.futures import chained
from tomlm.frontend.pooling_inputs import Input, InputReader
from tomlm.options.pooling import EmbedOptions, PoolingOptions, ScoreOptions
from tomlm.runtime.pooling import Pooled, PoolingEngine
from tomlm.text.assets import TextAssets

_WAYS = {
    "generate": "generate text (model.generate, model.chat, /v1/chat/completions)",
    "embed": "embed texts (model.embed, tomlm embed, /v1/embeddings)",
    "rerank": "rerank documents (model.rerank, /v1/rerank)",
    "classify": "classify texts (model.classify)",
}


class WrongTaskError(TomlmError):
    """The model was asked for something that it does not do."""

    def __init__(self, name: str, asked: str, tasks: Sequence[str]) -> None:
        repair = "Choose a model that was made for that."
        if "generate" in tasks and asked != "classify":
            repair += f" If this one was, load it with --task {asked}."
        can = " and ".join(_WAYS[task] for task in tasks)
        super().__init__(f"{name} cannot {_WAYS[asked].partition(' (')[0]}. It can {can}. {repair}")


@dataclasses.dataclass(frozen=True)
class PoolResult:
    values: Pooled
    """A vector, or a score for each label, for each input in order."""
    tokens: int


class PoolingFrontend:
    """Takes requests to embed, rerank and classify.

    Each method tokenises on the caller's thread, and returns a future. Cancelling the future cancels the work.
    """

    def __init__(self, name: str, engine: PoolingEngine, text: TextAssets) -> None:
        self.engine, self.info = engine, engine.info
        self._reader = InputReader(name, text, engine.info.text, engine.max_context)

    def embed(self, inputs: Sequence[Input], options: EmbedOptions, is_background: bool = False) -> Future[PoolResult]:
        width = options.dimensions or self.info.width
        if width > self.info.width:
            raise TomlmError(f"dimensions is {width:,}, and the model's vectors have {self.info.width:,}. Lower it.")
        rescales = options.normalize or (self.info.is_normalized and width < self.info.width)

        def finish(vectors: Pooled) -> Pooled:
            kept = np.ascontiguousarray(vectors[:, :width])
            return kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), 1e-12) if rescales else kept

        return self._submit(inputs, options, finish, is_background)

    def rerank(
        self, query: str, documents: Sequence[str], options: ScoreOptions, is_background: bool = False
    ) -> Future[PoolResult]:
        if not isinstance(query, str) or not all(isinstance(document, str) for document in documents):
            raise TomlmError("rerank takes a query and a list of documents, all of them texts.")
        activation = "identity" if options.raw_scores else self.info.rerank_activation
        pairs = [(query, document) for document in documents]
        return self._submit(pairs, options, functools.partial(_activate, activation), is_background)

    def classify(self, inputs: Sequence[Input], options: ScoreOptions) -> Future[PoolResult]:
        activation = "identity" if options.raw_scores else self.info.label_activation
        return self._submit(inputs, options, functools.partial(_activate, activation))

    def _submit(
        self,
        inputs: Sequence[Input],
        options: PoolingOptions,
        finish: Callable[[Pooled], Pooled],
        is_background: bool = False,
    ) -> Future[PoolResult]:
        read = self._reader.read(inputs, options)
        tokens = sum(len(each.ids) for each in read)
        return chained(self.engine.submit(read, is_background), lambda values: PoolResult(finish(values), tokens))


def listed_inputs(given: Any) -> tuple[list[Any], bool]:
    """Return the inputs as a list, and whether the caller gave just one (a text, token ids or a chat) with no list."""
    if isinstance(given, str):
        return [given], True
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise TomlmError(f"Give a text or a list of texts, not {given!r:.80}.")
    inputs = list(given)
    is_one = bool(inputs) and isinstance(inputs[0], int | np.integer | Mapping)
    return ([inputs], True) if is_one else (inputs, False)


def _activate(activation: ScoreActivation, scores: Pooled) -> Pooled:
    if activation == "softmax":
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)))
    if activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -scores)))
    return np.tanh(scores) if activation == "tanh" else scores
