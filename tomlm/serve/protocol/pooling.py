"""`/v1/embeddings`, as OpenAI has it, and `/v1/rerank`, as Cohere, Jina and vLLM have it."""

import base64
import contextlib
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Annotated, Any, Literal

from pydantic import Field

from tomlm.frontend import Frontend
from tomlm.frontend.futures import chained
from tomlm.frontend.pooling import PoolResult, listed_inputs
from tomlm.frontend.pooling_inputs import InputTooLongError
from tomlm.options.pooling import EmbedOptions, ScoreOptions
from tomlm.serve.protocol.bodies import Body, BodyPart, Many, with_fields_of
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json

MAX_INPUTS = 2048


class _PoolingBody(Body):
    user: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Literal[-1] | None = None
    """vLLM's way to say `crop_prompt`."""

    @property
    def cropping(self) -> dict[str, Any]:
        return {"truncate": True if self.truncate_prompt_tokens else self.truncate}


@with_fields_of(EmbedOptions)
class EmbeddingsBody(_PoolingBody):
    input: str | Many[str] | Many[int] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] = "float"


class TextDocument(BodyPart):
    text: str


@with_fields_of(ScoreOptions)
class RerankBody(_PoolingBody):
    query: str
    documents: Many[str | TextDocument]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True


def answer_embeddings(frontend: Frontend, name: str, body: EmbeddingsBody, is_background: bool) -> Future[Json]:
    embedder, (inputs, _) = frontend.pooling("embed"), listed_inputs(body.input)

    def respond(result: PoolResult) -> Json:
        if body.encoding_format == "base64":
            vectors = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in result.values]
        else:
            vectors = result.values.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
        return {"object": "list", "data": data, "model": name, "usage": _usage(result)}

    with _inputs_of("input", len(inputs)):
        options = EmbedOptions.parse(**body.fields_for(EmbedOptions), **body.cropping)
        return chained(embedder.embed(inputs, options, is_background), respond)


def answer_rerank(frontend: Frontend, name: str, body: RerankBody, is_background: bool) -> Future[Json]:
    reranker = frontend.pooling("rerank")
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def respond(result: PoolResult) -> Json:
        scores = result.values[:, 0].tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
        ]
        return {"id": f"rerank-{uuid.uuid4().hex}", "model": name, "results": results, "usage": _usage(result)}

    with _inputs_of("documents", len(texts)):
        options = ScoreOptions.parse(**body.fields_for(ScoreOptions), **body.cropping)
        return chained(reranker.rerank(body.query, texts, options, is_background), respond)


@contextlib.contextmanager
def _inputs_of(field: str, count: int) -> Iterator[None]:
    """Refuse too few or too many inputs, and give the refusal of an overlong one the code that clients look for."""
    if not 1 <= count <= MAX_INPUTS:
        raise RequestError(f"{field} holds {count:,} texts. Send from 1 to {MAX_INPUTS:,}.", param=field)
    try:
        yield
    except InputTooLongError as error:
        raise RequestError(str(error), param=field, code="context_length_exceeded") from None


def _usage(result: PoolResult) -> Json:
    return {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
