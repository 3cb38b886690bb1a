"""What a decision returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from tomlm.decide.fields import SELECTED, Answers, Field, Question, label
from tomlm.decide.rows import Scores
from tomlm.options.decide import Choice

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class FieldDecision:
    """One field's value, and how sure the model was."""

    value: Choice | list[Choice]
    """The choice, or a list of choices, as JSON values. None if the field abstained."""
    probabilities: dict[Choice, float]
    """Each choice's probability, before constraints. In a multi-select field, its own chance of being selected."""
    margin: float
    """The value's probability less its best rival's. It is negative if a constraint overruled the model."""
    allowed_mass: float
    """The smallest share of the model's probability that fell on allowed tokens, on the way to the value."""


@dataclasses.dataclass(frozen=True)
class Telemetry:
    """What a decision cost."""

    rows_seconds: float
    """The time that tokenising the choices took, which is spent once for the schema."""
    prefill_seconds: float
    """The wall time of the prefill, which the texts of one pass spend together."""
    score_seconds: float
    """The wall time of scoring the choices, which they also spend together."""
    assemble_seconds: float
    """The time that choosing the values took, constraints included."""
    contexts_per_pass: int
    """How many texts were scored together with this one, itself included."""
    prompt_tokens: int
    """The length of the prompt: the instructions, fields, examples and text."""
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    scored_tokens: int
    """How many tokens of the choices were run."""


@dataclasses.dataclass(frozen=True)
class Decision(Generic[Value]):
    """The values that a model chose for a schema's fields, after reading one text."""

    value: Value
    """An instance of the Pydantic class, or a dict if the schema was JSON."""
    fields: dict[str, FieldDecision]
    """The details of each field, by its name in JSON."""
    telemetry: Telemetry
    """What the decision cost."""
    abstained: tuple[str, ...] = ()
    """The fields whose margin was below `min_margin`. Their values are None."""

    def to_dict(self) -> dict[str, Any]:
        """Give the object that `tomlm decide` and `/v1/decide` write."""
        fields = {}
        for name, field in self.fields.items():
            by_label = {label(choice): chance for choice, chance in field.probabilities.items()}
            fields[name] = dataclasses.asdict(field) | {"probabilities": by_label}
        value = {name: field.value for name, field in self.fields.items()}
        abstained = {"abstained": list(self.abstained)} if self.abstained else {}
        return {"value": value, **abstained, "fields": fields, "telemetry": dataclasses.asdict(self.telemetry)}


def field_decision(field: Field, scores: Mapping[Question, Scores], answers: Answers) -> FieldDecision:
    chances: list[float] = []
    margins, masses = [], []
    for question in field.questions:
        probabilities, answer = np.exp(scores[question].logprobs), answers[question]
        chances += probabilities.tolist() if field.count is None else [float(probabilities[SELECTED])]
        margins.append(probabilities[answer] - np.delete(probabilities, answer).max(initial=0))
        masses.append(scores[question].allowed_mass[answer])
    by_choice = dict(zip(field.choices, chances, strict=True))
    return FieldDecision(field.value(answers), by_choice, float(min(margins)), float(min(masses)))
