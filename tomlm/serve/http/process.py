"""A server's life: claim the port, warm up, listen, and drain on a signal."""

import contextlib
import gc
import ipaddress
import logging
import signal
import socket
from collections.abc import Collection

import uvicorn
from starlette.types import ASGIApp

from tomlm.core.errors import TomlmError
from tomlm.serve.batches.worker import BatchWorker
from tomlm.serve.http.app import create_app
from tomlm.serve.http.deadlines import HEADER_SECONDS, ListeningSocket, with_deadlines
from tomlm.serve.http.origins import ANY_ORIGIN
from tomlm.serve.protocol.service import Service

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 300


def claim(host: str, port: int) -> ListeningSocket:
    """Bind a socket without listening. A taken port shows before the model loads, and none connects early."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise TomlmError(f"Cannot find the host '{host}': {error}. Check --host.") from None
    server = ListeningSocket(family, kind, protocol)
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(address)
    except OSError as error:
        server.close()
        raise TomlmError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return server


def run(
    service: Service,
    server: ListeningSocket,
    *,
    api_key: str | None,
    max_requests: int,
    origins: Collection[str],
    batches: BatchWorker | None = None,
) -> None:
    host, port = server.getsockname()[:2]
    if api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach %s can use this server. Guard it with --api-key.", host)
    if api_key is None and ANY_ORIGIN in origins:
        logger.warning("Any page that you visit can use this server. Name its origin, or guard it with --api-key.")
    if service.chat_format:
        logger.info("Chat format: %s", service.chat_format)
    service.frontend.any_engine.warm_up()

    app = create_app(service, api_key=api_key, max_requests=max_requests, origins=origins, batches=batches)
    config = configure(app, server)
    config.load()
    _freeze_heap()
    web = uvicorn.Server(config)
    # After draining, uvicorn raises the signal again for the handler that it found. With this one, we exit with 0.
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, web.handle_exit)
    try:
        server.listen(config.backlog)
    except OSError as error:
        raise TomlmError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
    logger.info("Serving %s at http://%s:%d/v1", service.name, f"[{host}]" if ":" in host else host, port)
    with batches or contextlib.nullcontext():
        web.run(sockets=[server])


def configure(app: ASGIApp, server: ListeningSocket) -> uvicorn.Config:
    return uvicorn.Config(
        with_deadlines(app, server),
        # Deadlines need a loop that calls the socket's own `accept`, and each client's address as the socket saw it.
        loop="asyncio",
        proxy_headers=False,
        http="h11",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=HEADER_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )


def _freeze_heap() -> None:
    """Hide the objects of start-up from the garbage collector, since a full collection stops every request."""
    gc.collect()
    gc.freeze()
    gc.collect()  # Python paces full collections by how much survived the last.
