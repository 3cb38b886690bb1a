"""What the runtime adds to a model's speed: sampling, fairness, prefix reuse, KV offload and drafting.

Each case prints one JSON object. Rivals take turns within one process.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlm
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions, RequestOptions

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GOLDENS = Path(__file__).resolve().parents[1] / "tests/goldens"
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
    "noise": [("Write a surreal story.", NOISE), ("Invent some words.", NOISE)],
}

COUNTS = ("drafted_tokens", "accepted_tokens", "steps", "programs")

Figures = dict[str, float]


def load(model: str, **options: Any) -> Frontend:
    """Load the model behind `tomlm.Model`, whose engine has the counters."""
    return Frontend.open(model, LoadOptions.parse(**options))


def random_ids(count: int) -> list[int]:
    return [random.randrange(1000, 40_000) for _ in range(count)]


def medians(measure: Callable[[], Figures], repeats: int) -> Figures:
    measure()  # This one compiles.
    runs = [measure() for _ in range(repeats)]
    return {name: round(statistics.median(run[name] for run in runs), 4) for name in runs[0]} if runs else {}


def decode_rate(model: tomlm.Model, **options: Any) -> float:
    (done,) = model.generate([random_ids(8)], max_new_tokens=64, ignore_eos=True, **options)
    return 63 / (done.timings.total_seconds - done.timings.first_token_seconds)


def settings(arguments: argparse.Namespace) -> Figures:
    """The rate of decode with top-p, and with a large KV pool, each over that of greedy decode with a small pool."""

    def measure() -> Figures:
        plain = decode_rate(small, **GREEDY)
        return {
            "top-p": decode_rate(small, temperature=0.8, top_p=0.9) / plain,
            "4 GiB pool": decode_rate(large, **GREEDY) / plain,
        }

    with (
        tomlm.load(SMALL, quantize=arguments.quantize, kv_memory="16MiB") as small,
        tomlm.load(SMALL, quantize=arguments.quantize, kv_memory="4GiB") as large,
    ):
        return medians(measure, arguments.repeats)


def fairness(arguments: argparse.Namespace) -> dict[str, Figures]:
    """Seconds for a 2-token completion that arrives at a random time during a heavy request, and for that request."""

    def beside(prompt_tokens: int, **options: Any) -> Figures:
        heavy = model.submit(
            model.prepare(random_ids(prompt_tokens), RequestOptions.parse(ignore_eos=True, **options))
        ).future
        seconds = []
        while not heavy.done():
            time.sleep(random.uniform(0.2, 0.6))
            (short,) = tomlm.Model(model).generate([random_ids(5)], max_new_tokens=2, ignore_eos=True)
            seconds.append(short.timings.total_seconds)
        other = max(completion.timings.total_seconds for completion in heavy.result())
        return {
            "median": statistics.median(seconds),
            "worst": max(seconds),
            "other": other,
            "worst_share": max(seconds) / other,
        }

    with load(SMALL, quantize=arguments.quantize) as model:
        model.engine.warm_up()
        return {
            "5,000-token prompt": medians(lambda: beside(5000, max_new_tokens=1), arguments.repeats),
            "n=32": medians(lambda: beside(8, n=32, max_new_tokens=100), arguments.repeats),
        }


def chats(arguments: argparse.Namespace) -> dict[str, Figures]:
    """The share of each prompt that is reused when twenty 2,000-token chats take turns, on the goldens' tiny shapes."""

    def reuse(name: str) -> Figures:
        config = json.loads((GOLDENS / f"{name}.json").read_text())["config"] | {"max_position_embeddings": 4096}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            model = tomlm.load(folder, random_weights=True, kv_memory="256MiB")
        tokens, shares = range(config["vocab_size"]), []
        histories = [random.choices(tokens, k=2000) for _ in range(20)]
        with model:
            for history in histories * 3:
                (reply,) = model.generate([history], max_new_tokens=150, ignore_eos=True)
                shares.append(reply.timings.cached_tokens / len(history))
                history += reply.token_ids + random.choices(tokens, k=20)
        return {"least": round(min(shares[20:]), 4), "mean": round(statistics.mean(shares[20:]), 4)}

    return {name: reuse(name) for name in ("llama", "gemma3_text", "qwen3_next")}


def restart(arguments: argparse.Namespace) -> Figures:
    """Seconds to the first token after a 4,000-token prefix and a new question, in each of two loads of the model.

    Both times include the preparing of programs, so run this twice if the compilation cache is empty.
    """

    def first_token_seconds() -> float:
        with tomlm.load(SMALL, quantize=arguments.quantize, kv_offload="1GiB", kv_offload_dir=folder) as model:
            return model.generate([document + random_ids(20)], max_new_tokens=1)[0].timings.first_token_seconds

    document = random_ids(4000)
    with tempfile.TemporaryDirectory() as folder:
        cold, stored = first_token_seconds(), first_token_seconds()
    return {"cold": round(cold, 2), "stored": round(stored, 2), "ratio": round(cold / stored, 1)}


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
    """Tokens a second after the first. Each prompt runs once, so a draft model's own prefill counts against it."""

    def answer(model: Frontend, text: str, tokens: int, options: dict[str, Any]) -> tuple[int, float]:
        completion = tomlm.Model(model).chat([{"role": "user", "content": text}], max_new_tokens=tokens, **options)
        return len(completion.token_ids) - 1, completion.timings.total_seconds - completion.timings.first_token_seconds

    def measure(task: str) -> Figures:
        before = drafted.engine.stats()
        runs = [[answer(model, text, 128, options) for model in (plain, drafted)] for text, options in TASKS[task]]
        after = drafted.engine.stats()
        without, with_drafts = (
            sum(tokens for tokens, _ in answers) / sum(seconds for _, seconds in answers)
            for answers in zip(*runs, strict=True)
        )
        counts = {name: getattr(after, name) - getattr(before, name) for name in COUNTS}
        return {"plain": without, "drafted": with_drafts, "ratio": with_drafts / without, **counts}

    is_ngram = arguments.case == "ngram"
    drafter = {"draft": "ngram"} if is_ngram else {"draft": SMALL, "draft_quantize": "int4"}
    with (
        load(LARGE, quantize=arguments.quantize) as plain,
        load(LARGE, quantize=arguments.quantize, **drafter) as drafted,
    ):
        # These compile each shape that the tasks need: "programs" in the figures should be 0.
        for model in (plain, drafted):
            answer(model, "Write the numbers from 1 to 20, with commas between them.", 12, GREEDY)
        answer(drafted, "Say anything.", 16, NOISE)
        if is_ngram:
            tomlm.Model(drafted).generate([random_ids(200)], max_new_tokens=1)
        answer(drafted, "Repeat this line: one, two, three, four, five, six, seven, eight.", 24, GREEDY)
        return {task: measure(task) for task in arguments.task or ["edit" if is_ngram else "chat", "noise"]}


def main() -> None:
    cases = {case.__name__: case for case in (settings, fairness, prefix, chats, restart)}
    cases |= {"ngram": drafting, "draft-model": drafting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument(
        "--repeats", type=int, default=3, help="Figures are medians, except for chats, restart and drafting."
    )
    parser.add_argument("--task", choices=TASKS, action="append", help="What to draft for.")
    arguments = parser.parse_args()
    print(json.dumps({arguments.case: cases[arguments.case](arguments)}))


if __name__ == "__main__":
    main()
