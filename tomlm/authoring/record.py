"""Record a golden from any function that turns token ids into logits."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Float

from tomlm.authoring.golden import FORMAT, Golden, Recipe, checksum, compress, draw, save_checkpoint
from tomlm.core.errors import TomlmError

PROMPT_TOKENS = 61  # Several prefill chunks and a ragged last one: enough to wrap a ring.
GREEDY_TOKENS = 12
MIN_DISTINCT_TOKENS = 5
MIN_MARGIN = 5e-3  # Two log-probs that each err by the tolerance cannot swap places.
MAX_DRIFT = 2e-4
SEEDS_TRIED = 20
FIRST_ORDINARY_ID = 3  # Below it are padding, BOS and EOS.

Logits = Callable[[list[int]], Any]
"""A full forward pass, which returns an array with a row of logits for each id."""


def record_golden(
    config: Mapping[str, Any],
    tensors: Mapping[str, tuple[Sequence[int], float, float] | Recipe],
    load: Callable[[Path], Logits],
    *,
    reference: str,
    seed: int = 0,
    prompt_tokens: int = PROMPT_TOKENS,
    prompt_ids: Sequence[int] | None = None,
) -> Golden:
    """Draw a checkpoint and record what the reference computes from it.

    `tensors` gives each stored tensor's shape, mean and scale. `load` takes a folder that holds config.json and
    model.safetensors, and returns the reference's ids-to-logits function. Seeds are tried from `seed` upwards until the
    greedy output is varied and none of its choices is close. The prompt is `prompt_ids`, or else random ids.
    """
    recipes = compress(pydantic.TypeAdapter(dict[str, Recipe]).validate_python(tensors))
    for attempt in range(seed, seed + SEEDS_TRIED):
        weights = draw(recipes, attempt)
        with tempfile.TemporaryDirectory() as folder:
            logits = load(save_checkpoint(Path(folder), config, weights))
            outputs = _outputs(logits, list(prompt_ids or _random_ids(logits, attempt, prompt_tokens)))
        if isinstance(outputs, dict):
            recipe = {"config": config, "tensors": recipes, "seed": attempt, "checksum": checksum(weights)}
            return Golden.model_validate({"format": FORMAT, "reference": reference, **recipe, **outputs})
    raise TomlmError(
        f"None of {SEEDS_TRIED} seeds gave a trustworthy golden; with the last, {outputs}. "
        "Choose scales and multipliers that keep activations and logits near unit size."
    )


def log_softmax(logits: Any) -> Float[np.ndarray, "tokens vocab"]:
    shifted = np.array(logits, np.float64)
    shifted -= shifted.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _random_ids(logits: Logits, seed: int, count: int) -> list[int]:
    shape = np.shape(logits([0, 1]))
    if len(shape) != 2 or shape[0] != 2:
        raise TomlmError(f"For 2 ids the reference returned shape {shape}. It must return (2, vocabulary size).")
    return list(np.random.RandomState(seed).randint(FIRST_ORDINARY_ID, shape[1], count).tolist())


def _outputs(logits: Logits, ids: list[int]) -> dict[str, Any] | str:
    """Return the golden's expected outputs for this prompt, or the reason to try another seed."""
    prompt_tokens, passes = len(ids), []
    for _ in range(GREEDY_TOKENS):
        passes.append(log_softmax(logits(ids)))
        ids = [*ids, int(passes[-1][-1].argmax())]
    # Each position's log-probs, as the first pass that reached it gave them.
    stepwise = np.concatenate([passes[0], [rows[-1] for rows in passes[1:]]])
    chosen = stepwise[np.arange(len(stepwise)), ids[1:]]
    if not np.isfinite(chosen).all():
        return "the log-probs were not finite"
    ranked = np.sort(stepwise[-GREEDY_TOKENS:])
    margins = ranked[:, -1] - ranked[:, -2]
    if margins.min() < MIN_MARGIN:
        return "a greedy choice was nearly a tie"
    if len(set(ids[prompt_tokens:])) < MIN_DISTINCT_TOKENS:
        return "the greedy output repeated itself"
    if not np.allclose(passes[-1], stepwise, rtol=0, atol=MAX_DRIFT):
        return "later tokens changed the log-probs of earlier ones"
    logprobs = chosen.round(5).tolist()
    return {
        "prompt_ids": ids[:prompt_tokens],
        "prompt_logprobs": logprobs[:-GREEDY_TOKENS],
        "greedy_ids": ids[prompt_tokens:],
        "greedy_logprobs": logprobs[-GREEDY_TOKENS:],
    }
