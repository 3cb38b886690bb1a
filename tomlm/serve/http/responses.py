"""Results and errors as HTTP responses."""

import logging

import pydantic_core
from fastapi import Response
from fastapi.responses import JSONResponse

from tomlm.serve.protocol.errors import RequestError, as_request_error, error_body
from tomlm.serve.protocol.exchange import Json

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Json) -> Response:
    return Response(pydantic_core.to_json(body, inf_nan_mode="null"), media_type="application/json")


def error_response(error: Exception) -> Response:
    refusal = _logged_refusal(error)
    return JSONResponse(error_body(refusal), refusal.status, _HEADERS.get(refusal.status))


def event(chunk: Json) -> bytes:
    # ASCII only, since some clients split lines at U+2028 and U+0085 too.
    return b"data: " + pydantic_core.to_json(chunk, ensure_ascii=True, inf_nan_mode="null") + b"\n\n"


def error_event(error: Exception) -> bytes:
    return event(error_body(_logged_refusal(error)))


def _logged_refusal(error: Exception) -> RequestError:
    """What to tell a client. It learns why its request was bad, but the cause of our own fault is only logged."""
    refusal = as_request_error(error)
    if refusal.status == 500:
        logger.error("A request failed.", exc_info=error)
    return refusal
