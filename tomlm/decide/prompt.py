"""The words of a decision: a menu of the fields, any examples, the context, and the start of an answer in JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tomlm.chat.literals import dumps
from tomlm.decide.fields import Field, Question, field_named, label
from tomlm.options.decide import Choice, DecideOptions

Messages = list[dict[str, Any]]


class Prompt:
    """Writes the chat that asks for a decision, and the replies that could answer it."""

    def __init__(self, fields: Mapping[str, Field], description: str, options: DecideOptions) -> None:
        self._fields = fields
        menu = "\n".join(map(_neutral_menu_line if options.debias else _menu_line, fields.values()))
        task = "Read the text, and answer with a JSON object that has these fields:"
        self._preamble = "\n\n".join(filter(None, (description, options.instructions, f"{task}\n{menu}")))
        self._examples = [(text, f"{{{self._members(value)}}}") for text, value in options.examples]

    def messages(self, context: str) -> Messages:
        """The chat for one context. Not every template has a system role, so the menu opens a user's message."""
        messages: Messages = []
        for text, answer in self._examples:
            messages += [_asking(text), {"role": "assistant", "content": answer}]
        messages.append(_asking(context))
        messages[0]["content"] = f"{self._preamble}\n\n{messages[0]['content']}"
        return messages

    def answers(self, question: Question, given: Mapping[str, Any]) -> list[str]:
        """The reply that gives each answer, as far as the mark that ends it: "new" is no prefix of "new york"."""
        keys = [question.field] if question.member is None else [question.field, question.member]
        earlier = f"{self._members(given)}, " if given else ""
        opening = "{" + earlier + "{".join(f"{dumps(key)}: " for key in keys)
        siblings = self._fields if question.member is None else self._fields[question.field].choices
        ending = "," if len(siblings) > 1 else "}"
        return [opening + dumps(answer) + ending for answer in question.answers]

    def _members(self, values: Mapping[str, Any]) -> str:
        """These values as a JSON object without its braces."""
        spelt = {name: _spelt(field_named(self._fields, name), value) for name, value in values.items()}
        return dumps(spelt).removeprefix("{").removesuffix("}")


def _asking(text: str) -> dict[str, Any]:
    return {"role": "user", "content": f"Text: {text}"}


def _spelt(field: Field, value: object) -> Choice | dict[str, bool]:
    """A field's value as the model is asked to write it."""
    if field.count is None:
        return field.choices[field.index(value)]
    selected = field.indices(value)
    return {label(choice): index in selected for index, choice in enumerate(field.choices)}


def _menu_line(field: Field) -> str:
    spelt = [dumps(choice if field.count is None else label(choice)) for choice in field.choices]
    choices = ", ".join(f"{text} ({note})" if note else text for text, note in zip(spelt, field.notes, strict=True))
    kind = "One of" if field.count is None else "An object with true or false for each of"
    return " ".join(filter(None, (f"- {dumps(field.name)}:", field.description, f"{kind} {choices}.")))


def _neutral_menu_line(field: Field) -> str:
    """A line that does not depend on the order of the choices. It lists them only where the model needs the list."""
    if field.count is None and not any(field.notes):
        return f"- {dumps(field.name)}: {field.description}" if field.description else f"- {dumps(field.name)}"
    choices, notes = zip(
        *sorted(zip(field.choices, field.notes, strict=True), key=lambda pair: label(pair[0])), strict=True
    )
    return _menu_line(dataclasses.replace(field, choices=choices, notes=notes))
