"""The closed loop: each of C users sends its next request the moment that its last one ends."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from tomlm.tools.bench.results import BenchRun, Point
from tomlm.tools.bench.targets import BenchTarget, Timed
from tomlm.tools.bench.workload import BenchRequest, Workload

logger = logging.getLogger(__name__)

WARM_UP_ROUNDS = 2
MEASURED_ROUNDS = 10


def sweep(opening: AbstractAsyncContextManager[BenchTarget], workload: Workload, vocabulary: int) -> BenchRun:
    async def run() -> BenchRun:
        async with opening as target:
            points = [await _measure(target, workload, users, vocabulary) for users in workload.concurrency]
        return BenchRun(
            label=target.label,
            model=target.model,
            devices=target.devices,
            input_tokens=workload.input_tokens,
            output_tokens=workload.output_tokens,
            points=tuple(points),
        )

    return asyncio.run(run())


async def _measure(target: BenchTarget, workload: Workload, concurrency: int, vocabulary: int) -> Point:
    logger.info("Measuring at a concurrency of %d", concurrency)
    await _closed_loop(target, workload.requests(WARM_UP_ROUNDS * concurrency, vocabulary), concurrency)
    requests = workload.requests(MEASURED_ROUNDS * concurrency, vocabulary)
    began = time.perf_counter()
    timed = await _closed_loop(target, requests, concurrency)
    return Point.of(concurrency, timed, time.perf_counter() - began)


async def _closed_loop(target: BenchTarget, requests: Sequence[BenchRequest], concurrency: int) -> list[Timed]:
    remaining = iter(requests)

    async def user() -> list[Timed]:
        return [await target.run(request) for request in remaining]

    try:
        async with asyncio.TaskGroup() as group:
            users = [group.create_task(user()) for _ in range(concurrency)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [timed for task in users for timed in task.result()]
