"""What many decisions come to: how often each label was chosen and, where right answers are known, how well."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic

from tomlm.core.errors import TomlmError
from tomlm.decide.decision import Decision
from tomlm.decide.fields import Field, Schema, field_named, json_schema_of, label, read_fields

logger = logging.getLogger(__name__)

CALIBRATION_BINS = 10
DOMINANT_SHARE = 0.9
MIN_TEXTS_TO_WARN = 10

_Labels = tuple[str, ...]
"""A field's value: its one label, or those that a multi-select field holds, in the schema's order."""


class FieldSummary:
    """One field over many texts. Its measures cover the texts that have a right answer and were not abstained on."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self.counts: dict[str, int] = dict.fromkeys(map(label, field.choices), 0)
        """How often each label was chosen."""
        self.abstained: int = 0
        """How many texts got no value."""
        self._values = Counter[_Labels]()
        self._answers = Counter[_Labels]()
        self._right = 0
        self._overconfidence = np.zeros(CALIBRATION_BINS)

    @property
    def checked(self) -> int:
        """How many values were compared with a right answer."""
        return self._answers.total()

    @property
    def accuracy(self) -> float | None:
        """The share of values that are right. A multi-select value must be the whole right set."""
        return self._per_checked(self._right)

    @property
    def majority_accuracy(self) -> float | None:
        """The accuracy of always giving the commonest right answer."""
        return self._per_checked(max(self._answers.values(), default=0))

    @property
    def calibration_error(self) -> float | None:
        """The mean gap between a value's probability and how often it is right, in ten equal bins. 0 is best."""
        return self._per_checked(np.abs(self._overconfidence).sum())

    def _per_checked(self, amount: float) -> float | None:
        return float(amount / self.checked) if self.checked else None

    def _add(self, value: _Labels, probabilities: Mapping[str, float], answer: _Labels | None) -> None:
        self._values[value] += 1
        for name in value:
            self.counts[name] += 1
        if answer is None:
            return
        if self._field.count is None:
            confidence = probabilities[value[0]]
        else:
            confidence = math.prod(chance if name in value else 1 - chance for name, chance in probabilities.items())
        is_right = value == answer
        self._answers[answer] += 1
        self._right += is_right
        self._overconfidence[min(int(confidence * CALIBRATION_BINS), CALIBRATION_BINS - 1)] += confidence - is_right

    def _dominant(self) -> str | None:
        """A sentence about the value that nearly every text got, unless the right answers bear it out."""
        total, has_rivals = self._values.total(), len(self._field.choices) > 1 or self._field.count is not None
        if total < MIN_TEXTS_TO_WARN or not has_rivals or (self.accuracy or 0) >= DOMINANT_SHARE:
            return None
        ((value, count),) = self._values.most_common(1)
        if count / total < DOMINANT_SHARE:
            return None
        shown = value[0] if self._field.count is None else list(value)
        return f"The field '{self._field.name}' is {shown!r} for {count:,} of {total:,} texts."

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.counts.items())
        text = f"{self._field.name}: {counts}"
        if self.abstained:
            text += f"; abstained on {self.abstained:,}"
        if self.checked:
            text += (
                f"\n  accuracy {self.accuracy:.1%} on {self.checked:,} texts, majority class "
                f"{self.majority_accuracy:.1%}, calibration error {self.calibration_error:.3f}"
            )
        return text


class DecisionSummary:
    """Counts and measures for each field of a schema. Printing it gives the summary that `tomlm decide` ends with."""

    def __init__(self, schema: Schema) -> None:
        """Start an empty summary of decisions that were made with this schema."""
        self._fields = read_fields(json_schema_of(schema))
        self.fields: dict[str, FieldSummary] = {name: FieldSummary(field) for name, field in self._fields.items()}
        """The counts and measures of each field, by its name in JSON."""

    def add(
        self, decision: Decision[Any] | Mapping[str, Any], answers: Mapping[str, Any] | pydantic.BaseModel | None = None
    ) -> None:
        """Count a decision, or its `to_dict()`. `answers` holds the right values of any of the fields."""
        record = decision.to_dict() if isinstance(decision, Decision) else decision
        if not isinstance(record.get("fields"), Mapping) or record["fields"].keys() != self._fields.keys():
            raise TomlmError(f"This is not a decision of the fields {', '.join(self._fields)}. Use its own schema.")
        if isinstance(answers, pydantic.BaseModel):
            answers = answers.model_dump(mode="json", by_alias=True)
        right = {name: _labels(field_named(self._fields, name), value) for name, value in (answers or {}).items()}
        for name, summary in self.fields.items():
            if name in record.get("abstained", ()):
                summary.abstained += 1
            else:
                decided = record["fields"][name]
                summary._add(_labels(self._fields[name], decided["value"]), decided["probabilities"], right.get(name))

    def warn(self, debiased: bool = False) -> None:
        """Log a warning for each field that has one value for nearly every text. `debiased` only changes its advice."""
        repair = "Describe the field, or give examples" if debiased else "Try --debias (debias=True)"
        for summary in self.fields.values():
            if finding := summary._dominant():
                logger.warning("%s Unless they are that alike, the model is not reading them. %s.", finding, repair)

    def __str__(self) -> str:
        return "\n".join(map(str, self.fields.values()))


def _labels(field: Field, value: object) -> _Labels:
    return tuple(label(field.choices[index]) for index in field.indices(value))
