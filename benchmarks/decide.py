"""Deciding eight fields, against generating the same JSON from the same prompt under a grammar.

The support tickets in decide_tickets.jsonl are model-written and model-labelled. Prompts may be tuned on the `tune`
split only; figures come from the `report` split.
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

import tomlm
from tomlm.decide.fields import read_fields
from tomlm.decide.prompt import Prompt
from tomlm.frontend import Frontend
from tomlm.options import DecideOptions, LoadOptions

Labels = dict[str, Any]


class Ticket(BaseModel):
    model_config = ConfigDict(extra="forbid")

    team: Literal["billing", "shipping", "technical", "account"] = Field(description="Who should handle the ticket.")
    product: Literal["laptop", "phone", "camera", "headphones"] = Field(description="What the ticket is about.")
    sentiment: Literal["negative", "neutral", "positive"] = Field(description="The customer's mood.")
    urgent: bool = Field(description="Whether help is needed within a day.")
    refund: bool = Field(description="Whether the customer asks for money back.")
    order_number: bool = Field(description="Whether an order number is given.")
    business: bool = Field(description="Whether the customer writes for an organisation.")
    reply_by: Literal["email", "call"] = Field(description="How the customer wants to be answered.")


def decide(model: tomlm.Model, text: str, **options: Any) -> tuple[Labels, int]:
    decision = model.decide(Ticket, text, **options)
    return decision.value.model_dump(), decision.telemetry.scored_tokens


def generate(model: tomlm.Model, text: str) -> tuple[Labels, int]:
    prompt = Prompt(read_fields(Ticket.model_json_schema()), "", DecideOptions())
    completion = model.chat(prompt.messages(text), json_schema=Ticket, temperature=0, max_new_tokens=256)
    return json.loads(completion.text), len(completion.token_ids)


METHODS = {"decide": decide, "subtract_prior": functools.partial(decide, subtract_prior=True), "generate": generate}


def accuracy(answers: list[Labels], truths: list[Labels]) -> dict[str, float]:
    pairs = list(zip(answers, truths, strict=True))
    return {name: statistics.mean(ours[name] == right[name] for ours, right in pairs) for name in Ticket.model_fields}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--split", choices=("tune", "report"), default="report")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()

    tickets = [json.loads(line) for line in Path(__file__).with_name("decide_tickets.jsonl").read_text().splitlines()]
    tickets = [ticket for ticket in tickets if ticket["split"] == arguments.split]
    truths = [ticket["labels"] for ticket in tickets]

    majority = {name: statistics.mode(truth[name] for truth in truths) for name in Ticket.model_fields}
    report("majority class", accuracy([majority] * len(truths), truths), f"on {len(tickets)} tickets")
    # A model for each method keeps one from finding another's contexts in the prefix cache.
    frontends = {name: Frontend.open(arguments.model, LoadOptions()) for name in arguments.methods}
    models = {name: tomlm.Model(frontend) for name, frontend in frontends.items()}
    for name, model in models.items():
        for words in (50, 100):  # Compiles, and leaves the menu in the cache.
            METHODS[name](model, f"{words} " + "Hello. " * words)
    runs: dict[str, list[tuple[Labels, int, float]]] = {name: [] for name in models}
    for ticket in tickets:  # The methods take turns, so that a change in the machine's speed touches all alike.
        for name, model in models.items():
            start = time.perf_counter()
            runs[name].append((*METHODS[name](model, ticket["text"]), time.perf_counter() - start))
    for name, frontend in frontends.items():
        answers, tokens, seconds = zip(*runs[name], strict=True)
        read = statistics.mean(len(frontend.tokenizer.encode(ticket["text"])) for ticket in tickets)
        cost = f"median {statistics.median(seconds):.2f} s for {read:.0f} + {statistics.mean(tokens):.0f} tokens"
        report(name, accuracy(list(answers), truths), cost)


def report(method: str, by_field: dict[str, float], cost: str) -> None:
    fields = ", ".join(f"{name} {share:.0%}" for name, share in by_field.items())
    print(f"{method}: {statistics.mean(by_field.values()):.1%} right ({fields}) {cost}", flush=True)


if __name__ == "__main__":
    main()
