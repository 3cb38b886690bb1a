"""What a run reports, which is also the format of its JSON file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json
from tomlm.tools.bench.targets import Timed


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Spread(_Record):
    median: float = Field(gt=0)
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        median, p99 = np.percentile(seconds, [50, 99])
        return cls(median=median, p99=p99)


class Point(_Record):
    """One level of concurrency."""

    concurrency: int
    requests: int
    seconds: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    first_token_seconds: Spread
    output_token_seconds: Spread
    """The spread of the requests' mean gaps between tokens."""
    latency_seconds: Spread

    @classmethod
    def of(cls, concurrency: int, requests: Sequence[Timed], seconds: float) -> Self:
        gaps = [(timed.total_seconds - timed.first_token_seconds) / (timed.output_tokens - 1) for timed in requests]
        return cls(
            concurrency=concurrency,
            requests=len(requests),
            seconds=seconds,
            input_tokens_per_second=sum(timed.input_tokens for timed in requests) / seconds,
            output_tokens_per_second=sum(timed.output_tokens for timed in requests) / seconds,
            first_token_seconds=Spread.of([timed.first_token_seconds for timed in requests]),
            output_token_seconds=Spread.of(gaps),
            latency_seconds=Spread.of([timed.total_seconds for timed in requests]),
        )

    @property
    def tokens_per_second_per_user(self) -> float:
        return 1 / self.output_token_seconds.median


class BenchRun(_Record):
    """One sweep over levels of concurrency."""

    format: Literal[1] = 1
    label: str
    model: str
    devices: PositiveInt
    input_tokens: int
    output_tokens: int
    points: tuple[Point, ...] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path))
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise TomlmError(f"{path}: {where}: {fault['msg']}. Give a file that `tomlm bench -o` wrote.") from None
