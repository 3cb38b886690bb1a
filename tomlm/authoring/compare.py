"""Check a spec against a golden, through the path that every request takes. It needs no torch."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tomlm
from tomlm.authoring.golden import Golden, PoolingGolden, read_golden

TOLERANCE = 1e-3
STEP_TOKENS = 16
"""Prefill is one small program, run several times. It compiles fast, and a ring of this size wraps in the prompt."""
SMALL_PROGRAMS: dict[str, Any] = {"dtype": "float32", "max_step_tokens": STEP_TOKENS, "max_sequences": 1}


class GoldenMismatch(AssertionError):
    """The spec compiles, but does not compute what the reference did."""


def check_golden(
    golden: Golden | PoolingGolden | str | Path, spec: str | Path | None = None, **compile_options: Any
) -> float:
    """Raise `GoldenMismatch` unless chunked prefill and cached greedy decoding give the golden's log-probs.

    `spec` is a file, and defaults to the shipped spec for the golden's model type. Returns the largest gap.
    The golden of a model that embeds or scores is checked on its results instead.
    """
    if isinstance(golden, str | Path):
        golden = read_golden(golden)
    if isinstance(golden, PoolingGolden):
        return _check_pooling(golden, spec=spec, **compile_options)
    context = len(golden.prompt_ids) + len(golden.greedy_ids)
    options = {"spec": spec, "max_context": context, **SMALL_PROGRAMS}
    if golden.images is not None:
        options["max_step_tokens"] = golden.images.step_tokens
    options |= compile_options
    with (
        tempfile.TemporaryDirectory() as folder,
        tomlm.load(golden.write_checkpoint(folder), **options) as model,
    ):
        (completion,) = model.generate(
            [golden.images.chat() if golden.images else list(golden.prompt_ids)],
            max_new_tokens=len(golden.greedy_ids),
            temperature=0,
            ignore_eos=True,
            logprobs=True,
        )
    if tuple(completion.prompt_ids) != golden.prompt_ids:
        raise GoldenMismatch(
            f"The pictures' prompt has other ids than the reference's processor gave: {len(completion.prompt_ids)} "
            f"against {len(golden.prompt_ids)}. Look at image.steps and image.text in the tower's spec."
        )
    prompt_gap = _largest_gap("prompt", completion.prompt_logprobs, golden.prompt_logprobs, first_position=1)
    if tuple(completion.token_ids) != golden.greedy_ids:
        raise GoldenMismatch(
            f"The prompt's log-probs match, but greedy decoding gave {list(completion.token_ids)} "
            f"where the reference gave {list(golden.greedy_ids)}."
        )
    greedy_gap = _largest_gap("greedy", completion.token_logprobs, golden.greedy_logprobs, len(golden.prompt_ids))
    return max(prompt_gap, greedy_gap)


def _check_pooling(golden: PoolingGolden, **compile_options: Any) -> float:
    from tomlm.authoring import pooling

    gap = pooling.golden_gap(golden, **compile_options)
    if not gap <= pooling.TOLERANCE:
        raise GoldenMismatch(f"The results are off by up to {gap:.2g}, and {pooling.TOLERANCE:g} is allowed.")
    return gap


def _largest_gap(phase: str, ours: Sequence[float] | None, expected: Sequence[float], first_position: int) -> float:
    gaps = np.abs(np.subtract(ours or (), expected))
    wrong = np.flatnonzero(~(gaps <= TOLERANCE))  # NaN is wrong too.
    if wrong.size:
        raise GoldenMismatch(
            f"{wrong.size} of {gaps.size} {phase} log-probs are off by more than {TOLERANCE:g}, and one by "
            f"{gaps.max():.2g}. The first is that of the token at position {first_position + wrong[0]}."
        )
    return float(gaps.max())
