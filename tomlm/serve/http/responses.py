"""Results and errors as HTTP responses."""

import logging

import pydantic_core
from fastapi import Response
from fastapi.responses import JSONResponse

from tomlm.serve.protocol.errors import RequestError, anthropic_error_body, as_request_error, error_body
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.service import MESSAGES

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Json) -> Response:
    return Response(pydantic_core.to_json(body, inf_nan_mode="null"), media_type="application/json")


def error_response(error: Exception, path: str) -> Response:
    """An error, in the shape of the API that `path` belongs to."""
    refusal = logged_refusal(error)
    is_anthropics = path == MESSAGES or path.startswith(f"{MESSAGES}/")
    body = anthropic_error_body(refusal) if is_anthropics else error_body(refusal)
    return JSONResponse(body, refusal.status, _HEADERS.get(refusal.status))


def event(chunk: Json) -> bytes:
    """A server-sent event. It is named if the chunk has a `type`, as those of responses and messages do."""
    name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
    # ASCII only, since some clients split lines at U+2028 and U+0085 too.
    return name + b"data: " + pydantic_core.to_json(chunk, ensure_ascii=True, inf_nan_mode="null") + b"\n\n"


def logged_refusal(error: Exception) -> RequestError:
    """What to tell a client. It learns why its request was bad, but the cause of our own fault is only logged."""
    refusal = as_request_error(error)
    if refusal.status == 500:
        logger.error("A request failed.", exc_info=error)
    return refusal
