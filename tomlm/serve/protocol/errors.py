"""Errors in OpenAI's shape, and in Anthropic's."""

from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.frontend import ContextLengthError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class RequestError(TomlmError):
    """A refusal that knows its HTTP status, and which field is at fault."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def past_the_context(
    error: ContextLengthError, prompt_field: str, limit_field: str | None, note: str = ""
) -> RequestError:
    """Word an overlong request in its own fields. `limit_field` is the one that bounds its reply, if it has one."""
    room = error.limit - error.prompt_tokens
    repair = f", or lower {limit_field} to {room}" if limit_field and room > 0 else ""
    # Agents look for the code, or for the first words, and then shorten their history.
    message = f"This model's maximum context length is {error.limit} tokens. {error.cause} Shorten {prompt_field}"
    return RequestError(f"{message}{repair}.{note}", param=prompt_field, code="context_length_exceeded")


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ContextLengthError):
        return RequestError(f"{error.cause} Send less text.", code="context_length_exceeded")
    if isinstance(error, TomlmError):
        return RequestError(str(error))
    return RequestError("The request failed inside the engine. The log has the cause.", status=500)


def error_body(error: BaseException) -> dict[str, Any]:
    refusal = as_request_error(error)
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def anthropic_error_body(error: BaseException) -> dict[str, Any]:
    refusal = as_request_error(error)
    kind = _ANTHROPIC_TYPES.get(refusal.status, "invalid_request_error")
    details = {"details": {"error_code": refusal.code}} if refusal.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(refusal), **details}}
