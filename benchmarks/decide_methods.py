"""Ways to remove a decision's bias, compared on the development sets of decide_sets/.

Each pass of the model is saved in a folder, so that another way can be tried without running the model again.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

import tomlm
from benchmarks.decide import LOAD_OPTIONS, MODEL, SETS, Schema, print_table, read_set
from tomlm.decide.fields import read_fields
from tomlm.decide.priors import CONTENT_FREE_TEXTS

ORDERS = 4
LONG_TEXTS_USED = {"tickets": 20}
SKEW = 4
"""In a skewed file, one label has this many times the texts of all the others together."""

Logprobs = Float[np.ndarray, "texts choices"]
Indices = Int[np.ndarray, " texts"]


def rotated(schema: Schema, order: int) -> Schema:
    """The schema, with each field's choices listed from another one on."""
    properties = {}
    for name, field in read_fields(schema).items():
        size = len(field.choices)
        shift = order * size // ORDERS if size >= ORDERS else order % size
        properties[name] = {"description": field.description, "enum": [*field.choices[shift:], *field.choices[:shift]]}
    return {"properties": properties}


def saved_pass(
    file: Path, model: Callable[[], tomlm.Model], schema: Schema, texts: list[str], order: int = 0, **options: Any
) -> dict[str, Logprobs]:
    """Each field's log-probs, for the content-free texts and then for the set's own."""
    if not file.exists():
        decisions = list(model().decide_many(rotated(schema, order), [*CONTENT_FREE_TEXTS, *texts], **options))
        chances = {
            name: [[decision.fields[name].probabilities[choice] for choice in field.choices] for decision in decisions]
            for name, field in read_fields(schema).items()
        }
        np.savez(file, **{name: np.log(rows) for name, rows in chances.items()})
    return dict(np.load(file))


def fitted(logprobs: Logprobs, right: Indices) -> Logprobs:
    """Correct each third of the texts by a temperature and a bias that are fitted on the answers of the next third."""

    def fit(known: Logprobs, answers: Indices, others: Logprobs) -> Logprobs:
        def corrected(rows: Logprobs, weights: np.ndarray) -> Logprobs:
            return special.log_softmax((rows - known.mean(0)) * np.exp(weights[0]) + weights[1:], axis=1)

        def loss(weights: np.ndarray) -> float:
            penalty = 0.05 * weights[0] ** 2 + 0.5 * np.sum(weights[1:] ** 2)
            return penalty - corrected(known, weights)[np.arange(len(known)), answers].sum()

        return corrected(others, optimize.minimize(loss, np.zeros(1 + known.shape[1])).x)

    result = np.empty_like(logprobs)
    for third in range(3):
        known = slice((third + 1) % 3, None, 3)
        result[third::3] = fit(logprobs[known], right[known], logprobs[third::3])
    return result


def compare(orders: list[Logprobs], debiased: Logprobs, right: Indices) -> dict[str, float]:
    """The accuracy of each way on one field."""
    free = len(CONTENT_FREE_TEXTS)
    listed, unlisted = orders[0][free:], debiased[free:]
    scores = {
        "plain": listed,
        "mean over menu orders": np.mean(orders, axis=0)[free:],
        "divided by the empty text": listed - orders[0][0],
        "divided by the file's mean": listed - listed.mean(0),
        "fitted": fitted(listed, right),
        "debias": unlisted,
        "no list, divided by the file's mean": unlisted - unlisted.mean(0),
        "no list, fitted": fitted(unlisted, right),
    }
    accuracies = {"majority class": np.bincount(right).max() / len(right)}
    accuracies |= {way: np.mean(each.argmax(1) == right) for way, each in scores.items()}
    skews = [
        np.where(right == label, SKEW / np.sum(right == label), 1 / np.sum(right != label)) for label in set(right)
    ]
    for way, bias in {
        "skewed: debias": lambda weights: 0,
        "skewed: no list, divided by the file's mean": lambda weights: np.average(unlisted, 0, weights),
    }.items():
        accuracies[way] = np.mean([np.average((unlisted - bias(skew)).argmax(1) == right, 0, skew) for skew in skews])
    return accuracies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where this model's passes are saved.")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    model = functools.cache(lambda: tomlm.load(arguments.model, **LOAD_OPTIONS))

    columns = {}
    for path in sorted(SETS.glob("development/*.csv")):
        schema, texts, answers = read_set(path)
        texts, answers = (each[: LONG_TEXTS_USED.get(path.stem)] for each in (texts, answers))
        stem = arguments.folder / path.stem
        orders = [saved_pass(stem.with_suffix(f".{order}.npz"), model, schema, texts, order) for order in range(ORDERS)]
        debiased = saved_pass(stem.with_suffix(".debias.npz"), model, schema, texts, debias=True)
        by_field = []
        for name, field in read_fields(schema).items():
            right = np.array([field.index(answer[name]) for answer in answers])
            by_field.append(compare([order[name] for order in orders], debiased[name], right))
        columns[path.stem] = {way: statistics.fmean(each[way] for each in by_field) for way in by_field[0]}
    print_table(columns)


if __name__ == "__main__":
    main()
