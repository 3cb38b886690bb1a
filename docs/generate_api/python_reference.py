"""Write docs/reference/python.md from the signatures and docstrings of everything that is public."""

import inspect
from collections.abc import Iterator
from typing import Any

import tomlm
from docs.generate_api.markdown import table
from docs.generate_api.option_tables import keyword_table
from docs.generate_api.source import Member, aliases_in, definition, function_member, public_members
from tomlm import authoring
from tomlm.compiler.lower.function import ModelFunction
from tomlm.completion import Call, ChatReply
from tomlm.decide import Telemetry
from tomlm.decide.summary import FieldSummary
from tomlm.frontend.streams import AsyncStream, Stream
from tomlm.options import DEFAULT_MODEL, DecideOptions, LoadOptions, RequestOptions
from tomlm.options.pooling import EmbedOptions, ScoreOptions

INTRODUCTION = f"""\
# Python reference

<!-- This page is generated. Change the docstrings, and run `python -m docs.generate_api`. -->

This page lists everything that is [public](../python.md) in Python, and then the [options](#options) that the functions
take. [The Python guide](../guides/python.md) shows how to use them. `DEFAULT_MODEL` is `{DEFAULT_MODEL}`.

```python
import tomlm

model = tomlm.load()
print(model.chat("Name a river.", max_new_tokens=8).content)
```

A class whose heading does not start with `tomlm.` is one that you get as a result. Its members are public, but its name
is not, so do not import it. Nor are the names of the type aliases, which are listed only to explain the signatures."""

SECTIONS = {
    "Loading and running": [tomlm.load, tomlm.Model, tomlm.TomlmError],
    "Results": [tomlm.Completion, tomlm.Timings, ChatReply, Call, Stream, AsyncStream],
    "Decisions": [tomlm.Decision, tomlm.FieldDecision, Telemetry, tomlm.DecisionSummary, FieldSummary],
    "Constraints on decisions": [tomlm.Implies, tomlm.Excludes, tomlm.AtMost, tomlm.AtLeast],
    "Training": [tomlm.as_function, ModelFunction],
    "Testing a spec": [authoring.check_golden, authoring.record_golden, authoring.Golden, authoring.GoldenMismatch],
}
OPTION_SECTIONS = {
    "Compile options": ("`LoadKeywords` stands for these options of `tomlm.load`.", [LoadOptions]),
    "Request options": (
        "`RequestKeywords` stands for these options of `generate`, `chat` and `stream`. Sampling options that you "
        "leave out take [the checkpoint's defaults](cli.md#request-options).",
        [RequestOptions],
    ),
    "Decision options": ("`DecideKeywords` stands for these options of `decide` and `decide_many`.", [DecideOptions]),
    "Embedding and scoring options": (
        "`EmbedKeywords` stands for the options of `embed`, which are all of these except `raw_scores`. "
        "`ScoreKeywords` stands for those of `rerank` and `classify`: all except `dimensions` and `normalize`.",
        [EmbedOptions, ScoreOptions],
    ),
}


def python_reference() -> str:
    blocks = [INTRODUCTION]
    for title, things in SECTIONS.items():
        blocks += [f"## {title}", *(block for thing in things for block in entry(thing))]
        aliases = {alias for thing in things for member in members_of(thing) for alias in aliases_in(member)}
        if aliases:
            blocks += ["### Type aliases", field_table(sorted(aliases))]
    blocks += ["## Options", "Options are keyword arguments. Passing `None` is the same as leaving one out."]
    for title, (sentence, classes) in OPTION_SECTIONS.items():
        blocks += [f"### {title}", sentence, keyword_table(*classes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def entry(thing: Any) -> Iterator[str]:
    yield f"### `{public_name(thing)}`"
    members = members_of(thing)
    if inspect.isclass(thing):
        yield inspect.cleandoc(thing.__doc__ or "")
        yield field_table([member for member in members if member.is_field])
    for function in (member for member in members if not member.is_field):
        if thing is tomlm.Model:  # It has enough methods to need headings.
            yield f"#### `Model.{function.name}`"
        yield f"```pyi\n{function.code}\n```"
        yield function.doc


def public_name(thing: Any) -> str:
    exporters = [module.__name__ for module in (tomlm, authoring) if thing.__name__ in module.__all__]
    return ".".join([*exporters, thing.__name__])


def members_of(thing: Any) -> list[Member]:
    if thing is authoring.Golden:  # Its fields are those of the file format, which goldens.md describes.
        inherited = public_members(thing.__base__) + public_members(thing)
        return list({member.name: member for member in inherited if not member.is_field}.values())
    return public_members(thing) if inspect.isclass(thing) else [function_member(definition(thing), thing.__module__)]


def field_table(fields: list[Member]) -> str:
    headings = ("Name", "Type", "Meaning") if any(field.doc for field in fields) else ("Name", "Type")
    rows = [(f"`{field.name}`", f"`{one_line(field.code)}`", one_line(field.doc))[: len(headings)] for field in fields]
    return table(headings, rows) if rows else ""


def one_line(text: str) -> str:
    return " ".join(text.split())
