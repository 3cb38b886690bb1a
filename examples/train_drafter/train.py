"""Train a small model and two drafters for it, and see how many tokens a round they give on new prompts.

Usage: train.py [FOLDER], which keeps the three checkpoints. The model reads bytes. It learns sentences of a small
grammar and rows of random digits. The drafters see only the sentences, so the digits are text that they can't predict.
"""

import functools
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import networks
import numpy as np
import optax
from safetensors.numpy import save_file

import tomlm

GRAMMAR = [
    "the a every no",
    "quiet clever hungry ancient patient nervous",
    "otter farmer sparrow machine giant painter",
    "carries follows borrows repairs admires hides",
    "the one that some",
    "golden broken tiny wooden curious empty",
    "lantern. basket. mirror. engine. violin. garden.",
]
LENGTH, PROMPT_LENGTH, BATCH = 128, 48, 2
TARGET_STEPS, DRAFTER_STEPS, DRAFTER_TEXTS = 200, {"dspark": 450, "eagle3": 150}, 96
COPIES = 16
"""Drafting saves the reading of weights, and a model that trains in seconds has too few for that to show. So it is
saved with this many copies of each MLP unit, which takes it from 9 MB to 104 MB and changes none of its outputs."""


def sentences(draw: random.Random) -> list[int]:
    words = [draw.choice(choices.split()) for choices in GRAMMAR * 5]
    return list(" ".join(words).encode()[:LENGTH])


def digits(draw: random.Random) -> list[int]:
    return draw.choices(b"0123456789", k=LENGTH)


def fit(loss: Callable, shapes: networks.Shapes, data: tuple, steps: int, rate: float) -> networks.Weights:
    """Minimise `loss(weights, *arrays)`, where `data` has those arrays for each text."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps)
    optimizer = optax.adam(schedule, b2=0.95)

    def batch_loss(weights: networks.Weights, batch: list) -> jax.Array:
        return jax.vmap(functools.partial(loss, weights))(*batch).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: networks.Weights, state: optax.OptState, batch: list) -> tuple:
        updates, state = optimizer.update(jax.grad(batch_loss)(weights, batch), state)
        return optax.apply_updates(weights, updates), state

    weights = networks.initial_weights(shapes)
    state = jax.jit(optimizer.init)(weights)
    for rows in np.arange(steps * BATCH).reshape(steps, BATCH) % len(data[0]):
        weights, state = step(weights, state, [array[rows] for array in data])
    return weights


def save(folder: Path, config: dict, weights: networks.Weights) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(jax.device_get(weights), folder / "model.safetensors")


def training_texts() -> list[list[int]]:
    draw = random.Random(0)
    return [digits(draw) if index % 8 == 7 else sentences(draw) for index in range(TARGET_STEPS * BATCH)]


def train(folder: Path) -> None:
    texts = np.array(training_texts(), np.int32)
    target = fit(networks.target_loss, networks.TARGET_SHAPES, (texts,), TARGET_STEPS, 3e-3)
    save(folder / "target", *networks.widened(target, COPIES))

    # A drafter learns the target's own chances, from the target's hidden states.
    ids = texts[texts[:, 0] > ord("9")][:DRAFTER_TEXTS]
    logits, taps = jax.jit(jax.vmap(networks.run_target, (None, 0)))(target, ids)
    data = ids, np.asarray(taps), np.asarray(jax.nn.softmax(logits))
    for name, (config, shapes, loss) in networks.DRAFTERS.items():
        save(folder / name, config, fit(functools.partial(loss, target), shapes, data, DRAFTER_STEPS[name], 3e-3))


def unseen_prompts(make_text: Callable[[random.Random], list[int]], count: int = 12) -> list[list[int]]:
    draw, seen = random.Random(1), [text[:PROMPT_LENGTH] for text in training_texts()]
    prompts = (make_text(draw)[:PROMPT_LENGTH] for _ in range(2 * count))
    return [prompt for prompt in prompts if prompt not in seen][:count]


def complete(model: tomlm.Model, prompt: list[int], seed: int) -> tomlm.Completion:
    return model.generate([prompt], max_new_tokens=LENGTH - PROMPT_LENGTH, temperature=1, seed=seed)[0]


def tokens_a_round(completions: list[tomlm.Completion]) -> float:
    """The first token comes from the prompt's pass. Each round gives one more token than it accepts."""
    tokens = sum(len(each.token_ids) - 1 for each in completions)
    return tokens / (tokens - sum(each.timings.accepted_tokens for each in completions))


def compare(plain: tomlm.Model, drafting: tomlm.Model, prompts: list[list[int]]) -> tuple[float, float]:
    """Return the tokens a round, and the median speed-up. The models take turns."""
    for model in (plain, drafting):  # This compiles.
        complete(model, prompts[0], seed=0)
    pairs = [[complete(model, prompt, seed) for model in (plain, drafting)] for seed, prompt in enumerate(prompts)]
    if any(without.token_ids != drafted.token_ids for without, drafted in pairs):
        raise RuntimeError("Drafting changed the tokens.")
    seconds = [[each.timings.total_seconds - each.timings.first_token_seconds for each in pair] for pair in pairs]
    speed_up = statistics.median(without / drafted for without, drafted in seconds)
    return tokens_a_round([drafted for _, drafted in pairs]), speed_up


def report(folder: Path) -> None:
    with tomlm.load(folder / "target") as plain:
        sample = complete(plain, unseen_prompts(sentences)[0], seed=0)
        print(f"{bytes(sample.prompt_ids).decode()}|{bytes(sample.token_ids).decode()}")
        for name in networks.DRAFTERS:
            with tomlm.load(folder / "target", draft=folder / name) as drafting:
                for make_text in (sentences, digits):
                    rate, speed_up = compare(plain, drafting, unseen_prompts(make_text))
                    print(f"{name} on {make_text.__name__}: {rate:.2f} tokens a round, {speed_up:.2f} times as fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        checkpoints = Path(sys.argv[1] if len(sys.argv) > 1 else temporary)
        train(checkpoints)
        report(checkpoints)
