"""Deciding, against the majority class and against generating the same JSON under a grammar.

Each set in decide_sets/ is a schema and a CSV file of texts with their right answers, all model-written and
model-labelled. Methods are chosen on the development sets, by decide_methods.py. Figures come from the held-out ones.
"""

import argparse
import csv
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlm
from tomlm.decide.fields import read_fields
from tomlm.decide.prompt import Prompt
from tomlm.frontend import Frontend
from tomlm.options import DecideOptions, LoadOptions

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LOAD_OPTIONS = {"max_sequences": 16, "max_step_tokens": 128, "max_context": 1024, "kv_memory": "400MiB"}
SETS = Path(__file__).with_name("decide_sets")
TIMED_ALONE = 10
"""This many texts of a set go one at a time, and the rest go together."""

Schema = dict[str, Any]
Values = dict[str, Any]


def read_set(path: Path) -> tuple[Schema, list[str], list[Values]]:
    """A set's schema, its texts and their right answers."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    texts = [row.pop("text") for row in rows]
    answers = [{name: {"true": True, "false": False}.get(cell, cell) for name, cell in row.items()} for row in rows]
    return json.loads(path.with_suffix(".json").read_text()), texts, answers


def debias(model: tomlm.Model, schema: Schema, texts: list[str]) -> list[tomlm.Decision]:
    return list(model.decide_many(schema, texts, debias=True))


def generate(model: tomlm.Model, schema: Schema, texts: list[str]) -> list[Values]:
    prompt = Prompt(read_fields(schema), "", DecideOptions())
    chats = [prompt.messages(text) for text in texts]
    return [json.loads(each.text) for each in model.generate(chats, json_schema=schema, temperature=0)]


def timed(
    method: Callable[..., list[Any]], model: tomlm.Model, schema: Schema, texts: list[str]
) -> tuple[list[Any], float, float]:
    """The results, the median seconds for a text alone, and the seconds for each text of many."""
    method(model, schema, ["Hello."])  # This leaves the schema's part of the prompt in the cache.
    results, seconds = [], []
    for group in [*([text] for text in texts[:TIMED_ALONE]), texts[TIMED_ALONE:]]:
        start = time.perf_counter()
        results += method(model, schema, group)
        seconds.append((time.perf_counter() - start) / len(group))
    return results, statistics.median(seconds[:-1]), seconds[-1]


def accuracy(values: list[Values], answers: list[Values]) -> float:
    return statistics.mean(
        ours[name] == right[name] for ours, right in zip(values, answers, strict=True) for name in right
    )


def calibration_error(schema: Schema, decisions: list[tomlm.Decision], answers: list[Values]) -> float:
    summary = tomlm.DecisionSummary(schema)
    for decision, right in zip(decisions, answers, strict=True):
        summary.add(decision, right)
    return statistics.mean(field.calibration_error for field in summary.fields.values())


def measure(model: tomlm.Model, schema: Schema, texts: list[str], answers: list[Values]) -> dict[str, float]:
    debiased, decide_alone, decide_together = timed(debias, model, schema, texts)
    generated, generate_alone, generate_together = timed(generate, model, schema, texts)
    decided = {
        "decide": list(model.decide_many(schema, texts)),
        "subtract_prior": list(model.decide_many(schema, texts, subtract_prior=True)),
        "debias": debiased,
    }
    majority = {name: statistics.mode(right[name] for right in answers) for name in answers[0]}
    values = {"majority class": [majority] * len(texts), "generate": generated}
    values |= {method: [decision.value for decision in decisions] for method, decisions in decided.items()}
    sure = [
        field.value == right[name]
        for decision, right in zip(debiased, answers, strict=True)
        for name, field in decision.fields.items()
        if field.margin >= 0.3
    ]
    return {
        **{f"{method}, accuracy": accuracy(each, answers) for method, each in values.items()},
        **{
            f"{method}, calibration error": calibration_error(schema, each, answers) for method, each in decided.items()
        },
        "debias with min_margin=0.3, share answered": len(sure) / (len(texts) * len(majority)),
        "debias with min_margin=0.3, accuracy": statistics.mean(sure),
        "debias, seconds a text alone": decide_alone,
        "generate, seconds a text alone": generate_alone,
        "debias, seconds a text together": decide_together,
        "generate, seconds a text together": generate_together,
    }


def print_table(columns: dict[str, dict[str, float]]) -> None:
    print(" " * 48 + "".join(f"{name:>15}" for name in (*columns, "mean")))
    for row in next(iter(columns.values())):
        figures = [column[row] for column in columns.values()]
        print(f"{row:48}" + "".join(f"{figure:15.3f}" for figure in (*figures, statistics.mean(figures))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("sets", nargs="*", type=Path, default=sorted(SETS.glob("held_out/*.csv")), help="CSV files.")
    arguments = parser.parse_args()
    with Frontend.open(arguments.model, LoadOptions.parse(**LOAD_OPTIONS)) as frontend:
        frontend.engine.warm_up()
        print_table({path.stem: measure(tomlm.Model(frontend), *read_set(path)) for path in arguments.sets})


if __name__ == "__main__":
    main()
