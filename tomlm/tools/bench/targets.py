"""What is measured: a loaded model or a server. Each runs one greedy request, with EOS ignored, and times it."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

import aiohttp

from tomlm.core.errors import TomlmError
from tomlm.options import RequestOptions
from tomlm.tools.bench.workload import BenchRequest

if TYPE_CHECKING:  # Measuring a server needs no JAX.
    from tomlm.frontend import Frontend

_FIXED_FIELDS = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


@dataclasses.dataclass(frozen=True)
class Timed:
    """What one request sent and got, and how long that took."""

    input_tokens: int
    output_tokens: int
    first_token_seconds: float
    total_seconds: float


@dataclasses.dataclass(frozen=True)
class BenchTarget:
    """Something that runs requests."""

    label: str
    model: str
    devices: int
    run: Callable[[BenchRequest], Awaitable[Timed]]


@contextlib.asynccontextmanager
async def in_process(frontend: "Frontend") -> AsyncIterator[BenchTarget]:
    async def run(request: BenchRequest) -> Timed:
        options = RequestOptions.parse(max_new_tokens=request.output_tokens, temperature=0, ignore_eos=True)
        running = frontend.submit(frontend.prepare(request.prompt_ids, options))
        (completion,) = await asyncio.wrap_future(running.future)
        timings = completion.timings
        return Timed(
            len(request.prompt_ids), len(completion.token_ids), timings.first_token_seconds, timings.total_seconds
        )

    yield BenchTarget("tomlm, Python API", frontend.name, frontend.manifest.devices, run)


@contextlib.asynccontextmanager
async def over_http(url: str, model: str | None, api_key: str | None, devices: int) -> AsyncIterator[BenchTarget]:
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    session = aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=3600),
    )

    async def run(request: BenchRequest) -> Timed:
        body = {"model": model, "prompt": request.prompt_ids, "max_tokens": request.output_tokens, **_FIXED_FIELDS}
        began, first, usage = time.perf_counter(), None, None
        async with _request(session, "POST", f"{base}/completions", body) as response:
            async for chunk in _events(response):
                if first is None and chunk.get("choices"):
                    first = time.perf_counter()
                usage = chunk.get("usage") or usage
            if first is None or usage is None:
                raise TomlmError(f"{base} sent no tokens or no usage. It must support stream_options.include_usage.")
            if usage["completion_tokens"] != request.output_tokens:
                raise TomlmError(
                    f"{base} generated {usage['completion_tokens']} tokens of {request.output_tokens}. "
                    "It must support ignore_eos, and have a context that holds the preset."
                )
            return Timed(usage["prompt_tokens"], request.output_tokens, first - began, time.perf_counter() - began)

    async with session:
        if model is None:
            async with _request(session, "GET", f"{base}/models") as response:
                model = str((await response.json())["data"][0]["id"])
        yield BenchTarget(url, model, devices, run)


@contextlib.asynccontextmanager
async def _request(
    session: aiohttp.ClientSession, method: str, url: str, body: Any = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request(method, url, json=body, allow_redirects=False) as response:
            if response.status != 200:
                raise TomlmError(f"{url} answered {response.status}: {(await response.text(errors='replace'))[:500]}")
            yield response
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TomlmError(f"The request to {url} failed: {error}. Check the URL, and that the server is up.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TomlmError(f"{url} did not answer as OpenAI's API does ({error!r}). Check the URL.") from None


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            chunk = json.loads(data)
            if "error" in chunk:
                raise TomlmError(f"{response.url} failed in the middle of a stream: {chunk['error']}")
            yield chunk
