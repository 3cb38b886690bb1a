"""Decide a schema's fields for many contexts: build rows, prefill, score, assemble."""

import dataclasses
import functools
import graphlib
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.decide.assembly import Assembler
from tomlm.decide.constraints import Solver
from tomlm.decide.decision import Decision, Telemetry
from tomlm.decide.fields import Answers, Field, Question, Schema, field_named, json_schema_of, read_fields
from tomlm.decide.layout import Layout
from tomlm.decide.priors import CONTENT_FREE_TEXTS, Score, score_once
from tomlm.decide.prompt import Prompt
from tomlm.decide.rows import AnswerRows, Ids, Scores
from tomlm.decide.summary import DecisionSummary
from tomlm.frontend import Frontend
from tomlm.options import DecideOptions
from tomlm.runtime.request import Probe, ProbeResult

MAX_CONTEXTS_PER_PASS = 64


@dataclasses.dataclass
class _Case:
    """One context on its way through the stages."""

    context_ids: Ids = ()
    error: TomlmError | None = None
    rows: Mapping[Question, AnswerRows] = dataclasses.field(default_factory=dict)
    pending: Future[ProbeResult] | None = None
    priors: Sequence[ProbeResult] = ()
    """What the texts with no content scored on the same rows as `pending`."""
    results: list[ProbeResult] = dataclasses.field(default_factory=list)
    scores: dict[Question, Scores] = dataclasses.field(default_factory=dict)
    answers: Answers = dataclasses.field(default_factory=dict)
    settled: dict[Question, int] = dataclasses.field(default_factory=dict)
    scored_tokens: int = 0
    assemble_seconds: float = 0.0


class Decider:
    """Decides one schema on one model. Making it raises whatever is wrong with the schema or the options."""

    def __init__(self, frontend: Frontend, schema: Schema, options: DecideOptions, score: Score | None = None) -> None:
        """`score` replaces `Engine.score`, for a caller that wants to cancel probes or run them in the background."""
        start = time.perf_counter()
        self._frontend, self._options = frontend, options
        self._score = score or frontend.engine.score
        self._json_schema = json_schema = json_schema_of(schema)
        self._fields = read_fields(json_schema)
        self._waves = _waves(self._fields, self._options.depends_on)
        self._solver = Solver(self._fields, self._options.constraints)
        no_reasoning = {"enable_thinking": False} if frontend.chat_template.reads("enable_thinking") else {}
        template_args: dict[str, Any] = no_reasoning | options.chat_template_kwargs
        self._layout = Layout(
            Prompt(self._fields, str(json_schema.get("description") or ""), self._options),
            [question for field in self._fields.values() for question in field.questions],
            functools.partial(frontend.chat_template.render, add_generation_prompt=False, **template_args),
            functools.partial(frontend.encode, add_special_tokens=False),
        )
        empty_context = self._layout.context_ids("")
        if len(empty_context) >= frontend.engine.max_context:
            raise TomlmError(
                f"The fields, instructions and examples alone take {len(empty_context):,} tokens, and the "
                f"context holds {frontend.engine.max_context:,}. Shorten them, or raise --max-context."
            )
        self._prior_contexts = [empty_context] if options.subtract_prior else []
        if options.debias:
            self._prior_contexts = [self._layout.context_ids(text) for text in CONTENT_FREE_TEXTS]
        self._rows_seconds = time.perf_counter() - start
        self._adapter = frontend.adapter(self._options.adapter) if self._options.adapter else None
        self._assembler = Assembler(schema, self._fields, options)

    def decide(self, context: str) -> Decision[Any]:
        (outcome,) = self.outcomes([context])
        return _or_raise(outcome)

    def decide_many(self, contexts: Iterable[str]) -> Iterator[Decision[Any]]:
        if isinstance(contexts, str):
            raise TomlmError("decide_many takes many texts. Put this one in a list, or call decide.")
        return self._watched(map(_or_raise, self.outcomes(contexts)))

    def _watched(self, decisions: Iterator[Decision[Any]]) -> Iterator[Decision[Any]]:
        """Pass the decisions on. After the last one, warn of any value that nearly all of them have."""
        summary = DecisionSummary(self._json_schema)

        def counted(decision: Decision[Any]) -> Decision[Any]:
            summary.add(decision)
            return decision

        def warning() -> Iterator[Decision[Any]]:
            summary.warn(self._options.debias)
            yield from ()

        # A generator would end at the first error, and a caller may catch that and read on.
        return itertools.chain(map(counted, decisions), warning())

    def outcomes(self, contexts: Iterable[str | TomlmError]) -> Iterator[Decision[Any] | TomlmError]:
        """Yield each context's decision or error, in input order. An error among the contexts is passed on."""
        for group in self._groups(map(self._case, contexts)):
            try:
                yield from self._decide_group(group)
            finally:  # The caller may stop reading, or be interrupted.
                for case in group:
                    if case.pending:
                        case.pending.cancel()

    def _decide_group(self, group: Sequence[_Case]) -> Iterator[Decision[Any] | TomlmError]:
        # The lock is released before the first yield, since the caller may then update the weights. By that time every
        # probe is in the engine, which finishes them on the present weights.
        with self._frontend.weights_lock.reading() as weights_version:
            for wave in range(len(self._waves)):
                for case in group:
                    self._collect(case)  # It has the wave before this one, if any.
                self._start(group, wave)
                for case in group:
                    self._score_priors(case, weights_version)
        for case in group:
            self._collect(case)
            yield self._outcome(case, len(group))

    def _case(self, context: object) -> _Case:
        if isinstance(context, TomlmError):
            return _Case(error=context)
        try:
            if not isinstance(context, str):
                raise TomlmError(f"A context must be a string, not {context!r:.80}.")
            return _Case(self._layout.context_ids(context))
        except TomlmError as error:
            return _Case(error=error)

    def _groups(self, cases: Iterator[_Case]) -> Iterator[list[_Case]]:
        """Group the cases as the KV cache allows. The first goes alone, so that the others reuse its cached prefix."""
        branches = sum(len(rows.branches) for rows in self._layout.rows.values())
        group: list[_Case] = []
        longest, limit = 1, 1
        for case in cases:
            group.append(case)
            longest = max(longest, len(case.context_ids))
            if len(group) >= min(limit, self._frontend.engine.capacity(longest, forks=branches)):
                yield group
                group, longest, limit = [], 1, MAX_CONTEXTS_PER_PASS
        if group:
            yield group

    def _start(self, group: Sequence[_Case], wave: int) -> None:
        """Submit a probe for each case. The first wave scores every field, and a later one scores its fields again."""
        live = [case for case in group if not case.error]
        for case in live:
            case.rows = self._rows_after_parents(case, self._waves[wave]) if wave else self._layout.rows
        with self._frontend.engine.together():
            for case in live:
                probe = self._probe(case.context_ids, case.rows)
                case.scored_tokens += sum(len(branch.ids) for branch in probe.branches)
                try:
                    case.pending = self._score(probe)
                except TomlmError as error:
                    case.error = error

    def _rows_after_parents(self, case: _Case, fields: Sequence[Field]) -> dict[Question, AnswerRows]:
        rows: dict[Question, AnswerRows] = {}
        for field in fields:
            parent = self._fields[self._options.depends_on[field.name]]
            case.settled |= {question: case.answers[question] for question in parent.questions}
            given = {parent.name: parent.value(case.answers)}
            rows |= {question: self._layout.rows_given(question, given) for question in field.questions}
        return rows

    def _probe(self, context_ids: Ids, rows: Mapping[Question, AnswerRows]) -> Probe:
        return Probe(context_ids, tuple(branch for each in rows.values() for branch in each.branches), self._adapter)

    def _score_priors(self, case: _Case, weights_version: int) -> None:
        if case.error:
            return
        probes = [self._probe(context_ids, case.rows) for context_ids in self._prior_contexts]
        try:
            case.priors = [score_once(self._frontend.engine, weights_version, probe, self._score) for probe in probes]
        except TomlmError as error:
            case.error = error

    def _collect(self, case: _Case) -> None:
        """Wait for the case's probe, and choose the best answers given all the scores so far."""
        if case.error or not case.pending:
            return
        try:
            case.results.append(case.pending.result())
            scores = _scores(case.rows, case.results[-1])
            if priors := [_scores(case.rows, result) for result in case.priors]:
                scores = {asked: each.without([prior[asked] for prior in priors]) for asked, each in scores.items()}
            start = time.perf_counter()
            case.scores |= scores
            logprobs = {question: each.logprobs for question, each in case.scores.items()}
            case.answers = self._solver.best(logprobs, case.settled)
            case.assemble_seconds += time.perf_counter() - start
        except TomlmError as error:
            case.error = error

    def _outcome(self, case: _Case, contexts_per_pass: int) -> Decision[Any] | TomlmError:
        if case.error:
            return case.error
        telemetry = Telemetry(
            rows_seconds=self._rows_seconds,
            prefill_seconds=sum(result.prefill_seconds for result in case.results),
            score_seconds=sum(result.score_seconds for result in case.results),
            assemble_seconds=case.assemble_seconds,
            contexts_per_pass=contexts_per_pass,
            prompt_tokens=len(case.context_ids),
            cached_tokens=case.results[0].cached_tokens,
            scored_tokens=case.scored_tokens,
        )
        try:
            return self._assembler.decision(case.scores, case.answers, telemetry)
        except TomlmError as error:
            return error


def _waves(fields: Mapping[str, Field], depends_on: Mapping[str, str]) -> list[list[Field]]:
    """Sort fields into waves: those that depend on none, then those that depend on them, and so on."""
    order = graphlib.TopologicalSorter[str](dict.fromkeys(fields, ()))
    for child, parent in depends_on.items():
        order.add(field_named(fields, child).name, field_named(fields, parent).name)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        raise TomlmError(f"depends_on goes round in a circle: {' -> '.join(error.args[1])}. Remove a link.") from None
    waves = []
    while ready := order.get_ready():
        waves.append([fields[name] for name in ready])
        order.done(*ready)
    return waves


def _scores(rows: Mapping[Question, AnswerRows], result: ProbeResult) -> dict[Question, Scores]:
    by_branch = iter(result.logprobs)
    return {question: each.scores([next(by_branch) for _ in each.branches]) for question, each in rows.items()}


def _or_raise(outcome: Decision[Any] | TomlmError) -> Decision[Any]:
    if isinstance(outcome, TomlmError):
        raise outcome
    return outcome
