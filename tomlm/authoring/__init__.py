"""Tools for people who write specs. The names here are public, and none of them needs torch."""

from tomlm.authoring.compare import GoldenMismatch, check_golden
from tomlm.authoring.golden import Golden
from tomlm.authoring.record import record_golden

__all__ = ["Golden", "GoldenMismatch", "check_golden", "record_golden"]
