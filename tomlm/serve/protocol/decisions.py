"""`/v1/decide`: a schema and a context in, and a typed decision out."""

import dataclasses
from concurrent.futures import Executor, Future
from pathlib import Path

from tomlm.decide import Decider
from tomlm.frontend import ContextLengthError, Frontend
from tomlm.frontend.futures import settle
from tomlm.options import DecideOptions
from tomlm.runtime.request import Probe, ProbeResult
from tomlm.serve.protocol.bodies import DecideBody
from tomlm.serve.protocol.errors import past_the_context
from tomlm.serve.protocol.exchange import Json


def answer_decision(
    frontend: Frontend, name: str, adapter: Path | None, body: DecideBody, threads: Executor, is_background: bool
) -> Future[Json]:
    """Start a decision on one of `threads`. Cancelling the future that this returns cancels its probes."""
    response = Future[Json]()  # The executor's own future could not be cancelled once it runs.

    def score(probe: Probe) -> Future[ProbeResult]:
        limit = frontend.engine.max_context
        longest_answer = max((len(branch.ids) for branch in probe.branches), default=0)
        if len(probe.context_ids) + longest_answer > limit:
            raise past_the_context(ContextLengthError(probe.context_ids, longest_answer, limit), "context", None)
        scoring = frontend.engine.score(dataclasses.replace(probe, is_background=is_background))
        response.add_done_callback(lambda _: scoring.cancel())
        return scoring

    def decide() -> Json:
        options = DecideOptions.parse(adapter=adapter, **body.fields_for(DecideOptions))
        decision = Decider(frontend, body.schema_, options, score).decide(body.context)
        return {"object": "decision", "model": name} | decision.to_dict()

    work = threads.submit(settle, response, decide)
    response.add_done_callback(lambda _: work.cancel())
    return response
