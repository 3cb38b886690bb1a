import itertools

import numpy as np
import pytest

from tomlm import AtLeast, AtMost, Excludes, Implies
from tomlm.core.errors import TomlmError
from tomlm.decide.constraints import Solver
from tomlm.decide.fields import read_fields

TAGS = {"type": "array", "items": {"enum": ["x", "y", "z"]}}
PROPERTIES = {"team": {"enum": ["a", "b", "c"]}, "urgent": {"type": "boolean"}, "tags": TAGS}
FIELDS = read_fields({"properties": PROPERTIES})
QUESTIONS = [question for field in FIELDS.values() for question in field.questions]

RULES = [
    (Implies(when={"team": ["a", "b"]}, then={"urgent": True}), lambda v: v["team"] == "c" or v["urgent"]),
    (
        Implies(when={"tags": ["x", "y"], "urgent": False}, then={"team": "a", "tags": "z"}),
        lambda v: not ({"x", "y"} <= set(v["tags"]) and not v["urgent"]) or (v["team"] == "a" and "z" in v["tags"]),
    ),
    (
        Excludes(when={"urgent": True}, then={"tags": ["x", "z"]}),
        lambda v: not (v["urgent"] and {"x", "z"} & set(v["tags"])),
    ),
    (AtMost(count=2, of={"tags": ["x", "y", "z"], "team": "c"}), lambda v: len(v["tags"]) + (v["team"] == "c") <= 2),
    (AtLeast(count=1, of={"tags": "y", "team": "b"}), lambda v: "y" in v["tags"] or v["team"] == "b"),
]


def values(answers):
    return {name: field.value(answers) for name, field in FIELDS.items()}


def test_the_answer_is_the_best_of_all_that_keep_the_rules():
    random, overruled = np.random.default_rng(0), 0
    assignments = [
        dict(zip(QUESTIONS, answers, strict=True))
        for answers in itertools.product(*(range(len(question.answers)) for question in QUESTIONS))
    ]
    for _ in range(60):
        rules = [rule for rule in RULES if random.random() < 0.6]
        logprobs = {question: np.log(random.dirichlet(np.ones(len(question.answers)))) for question in QUESTIONS}
        settled = {QUESTIONS[0]: int(random.integers(3))} if random.random() < 0.3 else {}
        ranked = sorted(assignments, key=lambda answers: -sum(logprobs[q][answers[q]] for q in QUESTIONS))
        best = next(a for a in ranked if settled.items() <= a.items() and all(kept(values(a)) for _, kept in rules))
        assert Solver(FIELDS, [rule for rule, _ in rules]).best(logprobs, settled) == best
        overruled += best != ranked[0]
    assert overruled > 20


def test_max_items_keeps_the_likeliest_of_255_choices():
    fields = read_fields({"properties": {"tags": {"type": "array", "items": {"enum": [*range(255)]}, "maxItems": 3}}})
    chances = np.random.default_rng(0).uniform(0.5, 0.99, 255)
    logprobs = {q: np.log([p, 1 - p]) for q, p in zip(fields["tags"].questions, chances, strict=True)}
    assert fields["tags"].value(Solver(fields, []).best(logprobs, {})) == sorted(np.argsort(chances)[-3:])


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([AtLeast(count=2, of={"team": ["a", "b"]})], "No values"),
        ([AtLeast(count=1, of={"tags": "x"}), Excludes(when={"team": [*"abc"]}, then={"tags": "x"})], "No values"),
        ([AtMost(count=0, of={"teem": "a"})], "no field 'teem'. Did you mean 'team'"),
        ([AtMost(count=0, of={"urgent": 1})], "1 is not a choice"),
        ([AtMost(count=0, of={"tags": []})], "empty list"),
    ],
)
def test_bad_constraints_are_refused_with_no_model(constraints, message):
    with pytest.raises(TomlmError, match=message):
        Solver(FIELDS, constraints)
