"""How every engine is timed. This module imports none of them."""

import itertools
import time
from collections.abc import Callable

from benchmarks.card.stages import Result

PROMPT_TOKENS = 32
_serial_numbers = itertools.count()


def fresh_prompts(batch: int, length: int) -> list[list[int]]:
    """No two prompts ever begin alike, so no engine's prefix cache helps."""
    rest = [index % 250 for index in range(length - 2)]
    return [[*divmod(next(_serial_numbers), 200), *rest] for _ in range(batch)]


def best_seconds(work: Callable[[], object]) -> float:
    """The quickest of three runs. The first may have to compile."""

    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(3))


def decode_result(batch: int, new_tokens: int, seconds: float) -> Result:
    """The short prompts' prefill counts as decoding, so the speed errs on the low side."""
    rate, step = batch * new_tokens / seconds, seconds / new_tokens
    text = f"batch {batch}, {rate:,.1f} tok/s, {step * 1e3:.2f} ms a step"
    return {"text": text, "batch": batch, "tokens_per_second": rate, "step_seconds": step}
