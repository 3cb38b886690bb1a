"""Typed decisions: values and probabilities for a schema's fields, scored and not generated."""

from tomlm.decide.decider import Decider, Schema
from tomlm.decide.decision import Decision, FieldDecision, Telemetry

__all__ = ["Decider", "Decision", "FieldDecision", "Schema", "Telemetry"]
