"""A text on each input line, and its decision on an output line, in the same order."""

import itertools
from collections.abc import Iterator

from tomlm.core.errors import TomlmError
from tomlm.decide import Decider
from tomlm.serve.jobs.reader import Line
from tomlm.serve.jobs.runner import Record, error_of


def decide_lines(lines: Iterator[Line], decider: Decider, key: str = "text") -> Iterator[Record]:
    ahead, behind = itertools.tee(lines)
    # A line with no text holds its place in the stream as the error that says so.
    for line, outcome in zip(behind, decider.outcomes(line.text(key) for line in ahead), strict=True):
        record = {"id": line.get("id"), "line": line.number}
        if line.cells is not None:
            record["columns"] = line.cells
        if isinstance(outcome, TomlmError):
            yield record | {"value": None, "error": error_of(outcome)}
        else:
            yield record | outcome.to_dict() | {"error": None}
