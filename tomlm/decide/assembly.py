"""Turn the answers that were chosen for a context into a `Decision`, with its typed value."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from typing import Any

import pydantic

from tomlm.core.errors import TomlmError
from tomlm.decide.decision import Decision, FieldDecision, Telemetry, field_decision
from tomlm.decide.fields import Answers, Field, Question, Schema, read_fields
from tomlm.decide.rows import Scores
from tomlm.options import DecideOptions

logger = logging.getLogger(__name__)

LOW_ALLOWED_MASS = 0.1
_LOW_MASS = (
    "The choices of '%s' got only %.2g%% of the model's probability, so their ranking may mean little. "
    "Describe the field, or give examples."
)


class Assembler:
    """Makes the decisions of one schema. It warns once of each field whose choices the model finds unlikely."""

    def __init__(self, schema: Schema, fields: Mapping[str, Field], options: DecideOptions) -> None:
        self._class = schema if isinstance(schema, type) else None
        self._fields, self._options = fields, options
        self._warned: set[str] = set()

    def decision(self, scores: Mapping[Question, Scores], answers: Answers, telemetry: Telemetry) -> Decision[Any]:
        """Make one decision. This raises if the schema's Pydantic class refuses the values."""
        fields = {name: field_decision(field, scores, answers) for name, field in self._fields.items()}
        if not self._options.debias:  # A model that is not shown the choices gives them little of its probability.
            self._warn_of_low_mass(fields)
        value = {name: field.value for name, field in fields.items()}
        try:
            typed = self._class.model_validate_json(json.dumps(value)) if self._class else value
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise TomlmError(f"The schema's class refuses {value}: {reason}. Add a constraint.") from None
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
