"""What the runtime adds to a model's speed: batching, prefix reuse, the host's share of a step, and drafting.

Each case prints one JSON object. Rivals take turns within one process, and each figure is the median of the repeats.
"""

import argparse
import functools
import json
import random
import statistics
from collections.abc import Callable
from typing import Any

import tomlm

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = '''def summarise_orders(orders, tax_rate):
    """Return the number of paid orders and their total, with tax."""
    count = 0
    total = 0.0
    for order in orders:
        if order["status"] != "paid":
            continue
        count += 1
        for item in order["items"]:
            total += item["price"] * item["quantity"]
    return {"count": count, "total": round(total * (1 + tax_rate), 2)}
'''
GREEDY = {"temperature": 0}
# A high temperature makes text that no drafter can predict.
NOISE = {"temperature": 2.0, "seed": 0, "ignore_eos": True}
TASKS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "edit": [(f"Rename the function to report_orders, and repeat the whole code:\n\n```python\n{CODE}```", GREEDY)],
    "chat": [
        ("Explain how a bicycle's gears work.", GREEDY),
        ("Give me some advice for my first week in a new job.", GREEDY),
        ("Write a short email that asks my landlord to repair the heating.", GREEDY),
    ],
    "noise": [("Write a surreal story.", NOISE)],
}

Figures = dict[str, float]


def random_ids(count: int) -> list[int]:
    return [random.randrange(1000, 40_000) for _ in range(count)]


def medians(measure: Callable[[], Figures], repeats: int) -> Figures:
    measure()  # This one compiles.
    runs = [measure() for _ in range(repeats)]
    return {name: round(statistics.median(run[name] for run in runs), 4) for name in runs[0]} if runs else {}


def decode(model: tomlm.Model, batch: int, **options: Any) -> Figures:
    """Tokens a second over all sequences, and the share of the loop's time that it did not spend waiting."""
    prompts = [random_ids(8) for _ in range(batch)]
    before = model.engine.stats()
    completions = model.generate(prompts, max_new_tokens=64, ignore_eos=True, **options)
    after = model.engine.stats()
    host, device = after.host_seconds - before.host_seconds, after.device_seconds - before.device_seconds
    speed = sum(completion.timings.decode_tokens_per_second or 0 for completion in completions)
    return {"tokens_per_second": speed, "host_share": host / (host + device)}


def batching(arguments: argparse.Namespace) -> dict[str, Figures]:
    with tomlm.load(SMALL, quantize=arguments.quantize) as model:
        return {
            "1": medians(lambda: decode(model, 1, **GREEDY), arguments.repeats),
            "1, top-p": medians(lambda: decode(model, 1, temperature=0.8, top_p=0.9), arguments.repeats),
            "16": medians(lambda: decode(model, 16, **GREEDY), arguments.repeats),
        }


def pool(arguments: argparse.Namespace) -> Figures:
    with tomlm.load(SMALL, kv_memory="16MiB") as small, tomlm.load(SMALL, kv_memory="4GiB") as large:
        models = {"16MiB": small, "4GiB": large}
        return medians(
            lambda: {name: decode(model, 1, **GREEDY)["tokens_per_second"] for name, model in models.items()},
            arguments.repeats,
        )


def prefix(arguments: argparse.Namespace) -> Figures:
    """Seconds to the first token after a 1,000-token prefix and a 20-token question."""

    def measure() -> Figures:
        shared = random_ids(1000)
        cold, warm = (
            model.generate([shared + random_ids(20)], max_new_tokens=1)[0].timings.first_token_seconds for _ in range(2)
        )
        return {"cold": cold, "warm": warm, "ratio": cold / warm}

    with tomlm.load(SMALL, quantize=arguments.quantize) as model:
        return medians(measure, arguments.repeats)


def drafting(arguments: argparse.Namespace) -> dict[str, Figures]:
    """Tokens a second from the first token on, so a draft model's own prefill counts against it."""

    def speed(model: tomlm.Model, task: str) -> float:
        tokens, seconds = 0, 0.0
        for text, options in TASKS[task]:
            completion = model.chat([{"role": "user", "content": text}], max_new_tokens=arguments.tokens, **options)
            tokens += len(completion.token_ids) - 1
            seconds += completion.timings.total_seconds - completion.timings.first_token_seconds
        return tokens / seconds

    def measure(task: str) -> Figures:
        before = drafted.engine.stats()
        without, with_drafts = speed(plain, task), speed(drafted, task)
        after = drafted.engine.stats()
        counts = {
            name: getattr(after, name) - getattr(before, name)
            for name in ("drafted_tokens", "accepted_tokens", "steps")
        }
        return {"plain": without, "drafted": with_drafts, "ratio": with_drafts / without, **counts}

    draft: dict[str, Any] = (
        {"draft": "ngram"} if arguments.case == "ngram" else {"draft": SMALL, "draft_quantize": "int4"}
    )
    tasks = arguments.task or ["edit" if arguments.case == "ngram" else "chat", "noise"]
    with (
        tomlm.load(LARGE, quantize=arguments.quantize) as plain,
        tomlm.load(LARGE, quantize=arguments.quantize, **draft) as drafted,
    ):
        return {task: medians(functools.partial(measure, task), arguments.repeats) for task in tasks}


def main() -> None:
    cases = {"batching": batching, "pool": pool, "prefix": prefix, "ngram": drafting, "draft-model": drafting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="The longest answer, when drafting.")
    parser.add_argument("--task", choices=TASKS, action="append", help="What to draft for.")
    arguments = parser.parse_args()
    print(json.dumps({arguments.case: cases[arguments.case](arguments)}))


if __name__ == "__main__":
    main()
