"""Faults in a spec, a config or a checkpoint, gathered so that all are reported at once."""

import dataclasses
from collections.abc import Iterable

from tomlm.core.errors import TomlmError

MAX_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Origin:
    """The place in a spec where a key is written."""

    file: str
    line: int
    key: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.key}" if self.key else f"{self.file}:{self.line}"


@dataclasses.dataclass(frozen=True)
class Problem:
    where: Origin | str
    message: str

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


class SpecError(TomlmError):
    """One error for any number of problems, with a line for each."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        lines = [str(problem) for problem in self.problems[:MAX_SHOWN]]
        if len(self.problems) > MAX_SHOWN:
            lines.append(f"... and {len(self.problems) - MAX_SHOWN} more.")
        super().__init__("\n".join(lines))
