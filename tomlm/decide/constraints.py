"""Find the most probable answers that satisfy the constraints between fields, by solving an integer program."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from tomlm.core.errors import TomlmError
from tomlm.decide.fields import SELECTED, Answers, Field, Question, field_named
from tomlm.options.decide import AtLeast, AtMost, Choice, Constraint, Implies

MAX_SOLVE_SECONDS = 10
_INFEASIBLE = 2

_Term = tuple[Question, frozenset[int]]
"""A question and some of its answers. The term is 1 if the question gets one of them, and 0 if not."""


@dataclasses.dataclass(frozen=True)
class _Inequality:
    """The terms of `plus`, less those of `minus`, come to at most `limit`."""

    plus: Sequence[_Term]
    minus: Sequence[_Term]
    limit: int

    def holds(self, answers: Answers) -> bool:
        def count(terms: Sequence[_Term]) -> int:
            return sum(answers[question] in met for question, met in terms)

        return count(self.plus) - count(self.minus) <= self.limit


class Solver:
    """Holds a schema's rules as inequalities. Making one raises if no answers could keep them all."""

    def __init__(self, fields: Mapping[str, Field], constraints: Sequence[Constraint]) -> None:
        self._rules = [rule for constraint in constraints for rule in _inequalities(constraint, fields)]
        for field in fields.values():
            if field.count is not None:
                selected = _terms({field.name: list(field.choices)}, fields)
                least, most = field.count[0], field.count[-1]
                self._rules += [_Inequality(selected, (), most), _Inequality((), selected, -least)]
        questions = [question for field in fields.values() for question in field.questions]
        self.best({question: np.zeros(len(question.answers)) for question in questions}, settled={})

    def best(self, logprobs: Mapping[Question, Float[np.ndarray, " _answers"]], settled: Answers) -> Answers:
        """The most probable answers that keep every rule, and leave the settled ones as they are."""
        favourites = {question: int(scores.argmax()) for question, scores in logprobs.items()} | dict(settled)
        if all(rule.holds(favourites) for rule in self._rules):
            return favourites
        pins = [_Inequality((), [(question, frozenset([answer]))], -1) for question, answer in settled.items()]
        return _optimise(logprobs, self._rules + pins)


def _inequalities(constraint: Constraint, fields: Mapping[str, Field]) -> Iterator[_Inequality]:
    if isinstance(constraint, AtMost):
        yield _Inequality(_terms(constraint.of, fields), (), constraint.count)
    elif isinstance(constraint, AtLeast):
        yield _Inequality((), _terms(constraint.of, fields), -constraint.count)
    else:
        when = _terms(constraint.when, fields)
        for term in _terms(constraint.then, fields):
            if isinstance(constraint, Implies):
                yield _Inequality(when, [term], len(when) - 1)
            else:
                yield _Inequality([*when, term], (), len(when))


def _terms(condition: Mapping[str, Choice | list[Choice]], fields: Mapping[str, Field]) -> list[_Term]:
    terms: list[_Term] = []
    for name, values in condition.items():
        field = field_named(fields, name)
        indices = frozenset(map(field.index, values if isinstance(values, list) else [values]))
        if not indices:
            raise TomlmError(f"A constraint gives the field '{name}' an empty list. Name at least one of its choices.")
        questions = field.questions
        if field.count is None:
            terms.append((questions[0], indices))
        else:
            terms += [(questions[index], frozenset([SELECTED])) for index in indices]
    return terms


def _optimise(logprobs: Mapping[Question, Float[np.ndarray, " _answers"]], rules: Sequence[_Inequality]) -> Answers:
    """Solve an integer program that has one binary variable for each answer of each question."""
    from scipy import optimize, sparse  # Slow to import, and most schemas never need it.

    starts = np.cumsum([0, *map(len, logprobs.values())])
    start_of = dict(zip(logprobs, starts, strict=False))
    one_each = sparse.block_diag([sparse.coo_array(np.ones((1, len(scores)))) for scores in logprobs.values()])
    weights = sparse.dok_array((len(rules), starts[-1]))
    for row, rule in enumerate(rules):
        for sign, side in ((1, rule.plus), (-1, rule.minus)):
            for question, met in side:
                for answer in met:
                    weights[row, start_of[question] + answer] += sign
    result = optimize.milp(
        -np.concatenate(list(logprobs.values())),
        integrality=1,
        bounds=(0, 1),
        constraints=[(one_each, 1, 1), (weights, -np.inf, [rule.limit for rule in rules])],
        options={"mip_rel_gap": 0, "time_limit": MAX_SOLVE_SECONDS},
    )
    if result.status == _INFEASIBLE:
        raise TomlmError("No values of the fields satisfy all the constraints together. Remove or loosen one.")
    if not result.success:
        raise TomlmError(f"The constraints were not solved within {MAX_SOLVE_SECONDS} s. Use fewer or simpler ones.")
    chosen = np.split(result.x, starts[1:-1])
    return {question: int(flags.argmax()) for question, flags in zip(logprobs, chosen, strict=True)}
