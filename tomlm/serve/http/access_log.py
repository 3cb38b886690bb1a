"""A line of log for each request. It holds nothing from a body or a query string, and no key."""

import logging
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tomlm.serve.http.metrics import Metrics
from tomlm.serve.protocol.exchange import Json

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # As nginx logs it. No response is sent.
_OUTCOME = "tomlm.outcome"
_MAX_SHOWN = 100


class AccessLog:
    """ASGI middleware that logs and counts each request when it ends. Metrics name only the paths in `routes`."""

    def __init__(self, app: ASGIApp, *, metrics: Metrics, routes: Collection[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, began = _CLIENT_LEFT, time.perf_counter()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            self._metrics.responses.labels(scope["path"] if scope["path"] in self._routes else "other", status).inc()
            logger.info("%s", _line(scope, status, time.perf_counter() - began))


def note_usage(scope: Scope, usage: Json | None) -> None:
    """Add a generation's counts of tokens to its line. None stands for one that did not reach its end."""
    if usage is None:
        scope[_OUTCOME] = "unfinished"
        return
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    scope[_OUTCOME] = f"prompt={usage['prompt_tokens']} cached={cached} generated={usage['completion_tokens']}"


def _line(scope: Scope, status: int, seconds: float) -> str:
    host, _ = scope.get("client") or ("-", None)
    words = [time.strftime("%Y-%m-%dT%H:%M:%S"), host, _shown(scope["method"]), _shown(scope["path"]), str(status)]
    words.append(f"{seconds:.3f}s")
    if _OUTCOME in scope:
        words.append(scope[_OUTCOME])
    if origin := Headers(scope=scope).get("origin"):
        words.append(f"origin={_shown(origin)}")
    return " ".join(words)


def _shown(text: str) -> str:
    """A client's text, such that it can't forge a line or steer a terminal."""
    return text[:_MAX_SHOWN].encode("unicode_escape").decode()
