"""Errors in OpenAI's shape."""

from typing import Any

from pydantic import ValidationError

from tomlm.core.errors import TomlmError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class RequestError(TomlmError):
    """A refusal that knows its HTTP status, and which field is at fault."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def describe(error: ValidationError) -> tuple[str, str]:
    """The field and a message for one fault: the deepest, which for a union is in the branch that came closest."""
    fault = max(error.errors(include_url=False), key=lambda fault: (len(fault["loc"]), "_type" not in fault["type"]))
    field = ".".join(str(part)[:64] for part in fault["loc"] if not str(part).startswith("list["))
    if fault["type"] == "extra_forbidden":
        return field, f"'{field}' is not supported. Remove it, or check its spelling."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return field, f"{field}: {message}." if field else f"{message}."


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
