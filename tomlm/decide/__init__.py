"""Typed decisions: values and probabilities for a schema's fields, scored and not generated."""

from tomlm.decide.constraints import AtLeast, AtMost, Constraint, Excludes, Implies
from tomlm.decide.decider import Decider
from tomlm.decide.decision import Decision, FieldDecision, Telemetry
from tomlm.decide.options import DecideOptions

__all__ = [
    "AtLeast",
    "AtMost",
    "Constraint",
    "DecideOptions",
    "Decider",
    "Decision",
    "Excludes",
    "FieldDecision",
    "Implies",
    "Telemetry",
]
