"""What is sent: random prompts of nearly a nominal length."""

import dataclasses
import math
import random
import re

from tomlm.core.errors import TomlmError

VOCABULARY = 32_000
"""Prompts use ids below this, which nearly every tokenizer has."""


@dataclasses.dataclass(frozen=True)
class BenchRequest:
    prompt_ids: list[int]
    output_tokens: int


@dataclasses.dataclass(frozen=True)
class Workload:
    input_tokens: int
    output_tokens: int
    concurrency: tuple[int, ...] = (1, 4, 16, 64)

    def requests(self, count: int, vocabulary: int) -> list[BenchRequest]:
        """Draw requests. Their lengths are the same in every run. Their ids never are, so no prefix cache helps."""
        lengths, ids = random.Random(count), random.Random()

        def near(nominal: int) -> int:
            return lengths.randint(math.ceil(0.8 * nominal), nominal)

        return [
            BenchRequest(ids.choices(range(vocabulary), k=near(self.input_tokens)), near(self.output_tokens))
            for _ in range(count)
        ]


PRESETS = {
    "cpu": Workload(64, 32, (1, 2, 4, 8)),
    "1k/1k": Workload(1024, 1024),
    "1k/8k": Workload(1024, 8192),
    "8k/1k": Workload(8192, 1024),
}


def parse_workload(preset: str, concurrency: str | None) -> Workload:
    if preset in PRESETS:
        workload = PRESETS[preset]
    elif (lengths := re.fullmatch(r"([1-9]\d{0,6})/([1-9]\d{0,6})", preset)) and int(lengths[2]) > 1:
        workload = Workload(int(lengths[1]), int(lengths[2]))
    else:
        raise TomlmError(f"There is no preset '{preset}'. Use {', '.join(PRESETS)}, or lengths such as 512/128.")
    if concurrency is None:
        return workload
    if not re.fullmatch(r"[1-9]\d{0,3}(,[1-9]\d{0,3})*", concurrency):
        raise TomlmError(f"--concurrency takes numbers from 1 to 9999, such as 1,4,16, not '{concurrency}'.")
    return dataclasses.replace(workload, concurrency=tuple(map(int, concurrency.split(","))))
