"""Typed decisions: values and probabilities for a schema's fields, scored and not generated."""

from tomlm.decide.decider import Decider
from tomlm.decide.decision import Decision, FieldDecision, Telemetry
from tomlm.decide.fields import Schema
from tomlm.decide.summary import DecisionSummary

__all__ = ["Decider", "Decision", "DecisionSummary", "FieldDecision", "Schema", "Telemetry"]
