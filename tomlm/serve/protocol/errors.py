"""Errors in OpenAI's shape."""

from typing import Any

from tomlm.core.errors import TomlmError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class RequestError(TomlmError):
    """A refusal that knows its HTTP status, and which field is at fault."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, TomlmError):
        return RequestError(str(error))
    return RequestError("The request failed inside the engine. The log has the cause.", status=500)


def error_body(error: BaseException) -> dict[str, Any]:
    refusal = as_request_error(error)
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
