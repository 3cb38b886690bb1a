"""The FastAPI application: its routes and its middleware."""

import asyncio
import functools
from collections.abc import Callable, Collection
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from tomlm.serve.batches.worker import BatchWorker
from tomlm.serve.http.access_log import AccessLog
from tomlm.serve.http.batch_routes import add_batch_routes, add_file_routes
from tomlm.serve.http.delivery import ClientWatch, Delivery, Doorbell
from tomlm.serve.http.gate import Gate
from tomlm.serve.http.metrics import Metrics
from tomlm.serve.http.request_bodies import Preparation
from tomlm.serve.http.responses import error_response, json_response
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.service import CHAT, COMPLETIONS, DECIDE, EMBEDDINGS, MESSAGES, RERANK, RESPONSES, Service


def create_app(
    service: Service,
    *,
    api_key: str | None,
    max_requests: int,
    origins: Collection[str] = (),
    batches: BatchWorker | None = None,
) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(service.frontend)
    preparation = Preparation(service.frontend.has_image_tower)
    _add_generating_routes(app, service, metrics, preparation)
    _add_other_routes(app, service, metrics, preparation)
    add_file_routes(app, batches)
    add_batch_routes(app, batches, preparation)
    routes = [route for route in app.routes if isinstance(route, APIRoute)]
    listed = ", ".join(f"{method} {route.path_format}" for route in routes for method in route.methods or ())

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"There is no route {request.method} {path:.80}. The routes are: {listed}."
        return error_response(RequestError(message, status=error.status_code), path)

    # The last is outermost. A preflight has no key, and a page must be able to read the gate's refusals.
    app.add_middleware(Gate, api_key=api_key, origins=origins, max_requests=max_requests, metrics=metrics)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )
    app.add_middleware(AccessLog, metrics=metrics, routes={route.path for route in routes})
    return app


def _add_generating_routes(app: FastAPI, service: Service, metrics: Metrics, preparation: Preparation) -> None:
    doorbell = Doorbell()

    @app.post(MESSAGES)
    @app.post(RESPONSES)
    @app.post(COMPLETIONS)
    @app.post(CHAT)
    async def generate(request: Request) -> Response:
        exchange = await preparation.run(functools.partial(service.open, request.scope["route"].path), request)
        return Delivery(exchange, doorbell, metrics)

    @app.post(RERANK)
    @app.post(EMBEDDINGS)
    @app.post(DECIDE)
    async def answer_whole(request: Request) -> Response:
        promised = await preparation.run(functools.partial(service.answer, request.scope["route"].path), request)
        answer, watch = asyncio.wrap_future(promised), ClientWatch()
        answer.add_done_callback(lambda _: watch.news.set())
        try:
            with watch.over(request.receive):
                await watch.wait()
            return json_response(answer.result())
        finally:
            answer.cancel()


def _add_other_routes(app: FastAPI, service: Service, metrics: Metrics, preparation: Preparation) -> None:
    async def answer(work: Callable[[Any], Json], request: Request) -> Response:
        return await preparation.run(lambda body: json_response(work(body)), request)

    @app.get(RESPONSES + "/{id}")
    def retrieve_response(id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise RequestError("A stored response cannot be streamed again. Remove stream.", param="stream")
        return json_response(service.responses.retrieve(id))

    @app.delete(RESPONSES + "/{id}")
    def delete_response(id: str) -> Response:
        return json_response(service.responses.delete(id))

    @app.post(MESSAGES + "/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await answer(service.count_tokens, request)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(service.tokenize, request)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(service.detokenize, request)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    def prometheus() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response(service.models())

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.describe(name))
