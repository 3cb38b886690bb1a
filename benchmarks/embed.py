"""Embedding texts of mixed length, side by side with sentence-transformers. Both run in float32 on the same cores.

Each side gets all the texts in one call, tokenising included, after a call that warms it up. The two take turns.
sentence-transformers is given the best of several batch sizes.
"""

import argparse
import functools
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import tomlm
from tomlm.options.pooling import DEFAULT_EMBEDDER

MEDIAN_WORDS, MOST_WORDS = 30, 180
COMPARED = 64
"""How many texts warm both sides up, and have their vectors compared."""


def mixed_texts(count: int) -> list[str]:
    """Runs of the licence's words. Their lengths are log-normal, as those of queries and passages together are."""
    words = re.findall(r"[A-Za-z]+[.,]?", (Path(__file__).parents[1] / "LICENSE").read_text("utf-8"))
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(MEDIAN_WORDS), 1.0, count), 2, MOST_WORDS).astype(int)
    starts = random.integers(0, len(words) - MOST_WORDS, count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def seconds(embed: Callable[[list[str]], object], texts: list[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_EMBEDDER)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()

    texts = mixed_texts(arguments.texts)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    theirs = SentenceTransformer(arguments.model, device="cpu", model_kwargs={"dtype": torch.float32})
    with tomlm.load(arguments.model, dtype="float32") as ours:
        sides = {"tomlm": functools.partial(ours.embed, crop_prompt=True)}
        for size in arguments.batch_sizes:
            sides[f"sentence-transformers, batches of {size}"] = functools.partial(theirs.encode, batch_size=size)
        for count in (1, 2, 4):  # Each of tomlm's buckets is compiled at its first use.
            for words in (1, 20, 100):
                ours.embed(["the " * words] * count)
        gap = np.abs(sides["tomlm"](texts[:COMPARED]) - theirs.encode(texts[:COMPARED])).max()
        rounds = [{name: seconds(embed, texts) for name, embed in sides.items()} for _ in range(arguments.rounds)]

    lengths = [len(ids) for ids in theirs.tokenizer(texts)["input_ids"]]
    print(f"{len(texts):,} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all")
    medians = {name: statistics.median(each[name] for each in rounds) for name in sides}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {len(texts) / median:,.0f} texts/s")
    our_time = medians.pop("tomlm")
    print(f"Speed against its best: {min(medians.values()) / our_time:.2f}x. Largest gap in an element: {gap:.1e}.")


if __name__ == "__main__":
    main()
