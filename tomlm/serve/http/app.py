"""The routes."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from tomlm.serve.http.delivery import ClientWatch, Delivery, Doorbell
from tomlm.serve.http.gate import Gate, read_body
from tomlm.serve.http.metrics import Metrics
from tomlm.serve.http.responses import error_response, json_response
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.service import CHAT, COMPLETIONS, DECIDE, Service


def create_app(service: Service, *, api_key: str | None, max_requests: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    metrics, doorbell = Metrics(service.frontend), Doorbell()
    app.add_middleware(Gate, api_key=api_key, max_requests=max_requests, metrics=metrics)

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

    @app.post(COMPLETIONS)
    @app.post(CHAT)
    async def generate(request: Request) -> Response:
        exchange = await run_in_threadpool(service.open, request.scope["route"].path, await read_body(request))
        return Delivery(exchange, doorbell, metrics)

    @app.post(DECIDE)
    async def decide(request: Request) -> Response:
        answer = await run_in_threadpool(service.answer, DECIDE, await read_body(request))
        decision, watch = asyncio.wrap_future(answer), ClientWatch()
        decision.add_done_callback(lambda _: watch.news.set())
        try:
            with watch.over(request.receive):
                await watch.wait()
            return json_response(decision.result())
        finally:
            decision.cancel()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.scope['path']:.80}. The API is under /v1."
        return error_response(RequestError(message, status=error.status_code))

    return app
