"""Decide a schema's fields for many contexts: build rows, prefill, score, assemble."""

import dataclasses
import functools
import graphlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import pydantic

from tomlm.core.errors import TomlmError
from tomlm.decide.constraints import Solver
from tomlm.decide.decision import Decision, FieldDecision, Telemetry, field_decision
from tomlm.decide.fields import Answers, Field, Question, Schema, field_named, json_schema_of, read_fields
from tomlm.decide.layout import Layout
from tomlm.decide.priors import CONTENT_FREE_TEXTS, score_once
from tomlm.decide.prompt import Prompt
from tomlm.decide.rows import AnswerRows, Ids, Scores
from tomlm.decide.summary import DecisionSummary
from tomlm.frontend import Frontend
from tomlm.options import DecideOptions
from tomlm.runtime.request import Probe, ProbeResult

logger = logging.getLogger(__name__)

LOW_ALLOWED_MASS = 0.1
MAX_CONTEXTS_PER_PASS = 64
_LOW_MASS = (
    "The choices of '%s' got only %.2g%% of the model's probability, so their ranking may mean little. "
    "Describe the field, or give examples."
)

Score = Callable[[Probe], Future[ProbeResult]]


@dataclasses.dataclass
class _Case:
    """One context on its way through the stages."""

    context_ids: Ids = ()
    error: TomlmError | None = None
    rows: Mapping[Question, AnswerRows] = dataclasses.field(default_factory=dict)
    pending: Future[ProbeResult] | None = None
    results: list[ProbeResult] = dataclasses.field(default_factory=list)
    scores: dict[Question, Scores] = dataclasses.field(default_factory=dict)
    answers: Answers = dataclasses.field(default_factory=dict)
    settled: dict[Question, int] = dataclasses.field(default_factory=dict)
    scored_tokens: int = 0
    assemble_seconds: float = 0.0


class Decider:
    """Decides one schema on one model. Making it raises whatever is wrong with the schema or the options."""

    def __init__(self, frontend: Frontend, schema: Schema, options: DecideOptions, score: Score | None = None) -> None:
        """`score` starts a probe in the engine's stead, for a caller that may want to cancel it from another thread."""
        start = time.perf_counter()
        self._frontend, self._options = frontend, options
        self._score = score or frontend.engine.score
        self._class = schema if isinstance(schema, type) else None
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
        self._warned: set[str] = set()

    def decide(self, context: str) -> Decision[Any]:
        (outcome,) = self.outcomes([context])
        return _or_raise(outcome)

    def decide_many(self, contexts: Iterable[str]) -> Iterator[Decision[Any]]:
        if isinstance(contexts, str):
            raise TomlmError("decide_many takes many texts. Put this one in a list, or call decide.")
        return self._watched(map(_or_raise, self.outcomes(contexts)))

    def _watched(self, decisions: Iterator[Decision[Any]]) -> Iterator[Decision[Any]]:
        """The same decisions. After the last, this warns of any value that nearly all of them have."""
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
        self._start(group, wave=0)
        for wave in range(1, len(self._waves)):
            for case in group:
                self._collect(case)
            self._start(group, wave)
        for case in group:
            self._collect(case)
            yield case.error or self._assemble(case, len(group))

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
        """Group the cases as the cache allows. The first goes alone, and leaves the menu in the prefix cache."""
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

    def _collect(self, case: _Case) -> None:
        if case.error or not case.pending:
            return
        try:
            case.results.append(case.pending.result())
            scores = _scores(case.rows, case.results[-1])
            if priors := [self._prior(context_ids, case.rows) for context_ids in self._prior_contexts]:
                scores = {asked: each.without([prior[asked] for prior in priors]) for asked, each in scores.items()}
            start = time.perf_counter()
            case.scores |= scores
            logprobs = {question: each.logprobs for question, each in case.scores.items()}
            case.answers = self._solver.best(logprobs, case.settled)
            case.assemble_seconds += time.perf_counter() - start
        except TomlmError as error:
            case.error = error

    def _prior(self, context_ids: Ids, rows: Mapping[Question, AnswerRows]) -> dict[Question, Scores]:
        return _scores(rows, score_once(self._frontend.engine, self._probe(context_ids, rows)))

    def _assemble(self, case: _Case, contexts_per_pass: int) -> Decision[Any] | TomlmError:
        fields = {name: field_decision(field, case.scores, case.answers) for name, field in self._fields.items()}
        if not self._options.debias:  # A model that is not shown the choices gives them little of its probability.
            self._warn_of_low_mass(fields)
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
        value = {name: field.value for name, field in fields.items()}
        try:
            typed = self._class.model_validate_json(json.dumps(value)) if self._class else value
        except pydantic.ValidationError as error:
            return TomlmError(f"The schema's class refuses {value}: {error.errors()[0]['msg']}. Add a constraint.")
        return self._abstaining(Decision(typed, fields, telemetry))

    def _warn_of_low_mass(self, fields: Mapping[str, FieldDecision]) -> None:
        for name, field in fields.items():
            if field.allowed_mass < LOW_ALLOWED_MASS and name not in self._warned:
                self._warned.add(name)
                logger.warning(_LOW_MASS, name, 100 * field.allowed_mass)

    def _abstaining(self, decision: Decision[Any]) -> Decision[Any]:
        """The decision, with None for each value whose margin is too small."""
        least = self._options.min_margin
        unsure = tuple(name for name, field in decision.fields.items() if least is not None and field.margin < least)
        if not unsure:
            return decision
        fields = decision.fields | {name: dataclasses.replace(decision.fields[name], value=None) for name in unsure}
        if self._class:
            value = decision.value.model_copy(update={self._attributes[name]: None for name in unsure})
        else:
            value = decision.value | dict.fromkeys(unsure)
        return Decision(value, fields, decision.telemetry, unsure)

    @functools.cached_property
    def _attributes(self) -> dict[str, str]:
        """Each field's name in the Pydantic class, by its name in JSON, which may be an alias."""
        assert self._class is not None
        return dict(zip(self._fields, read_fields(self._class.model_json_schema(by_alias=False)), strict=True))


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
