"""The options of a decision, and the rules between fields that they may hold."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tomlm.core.options import Options, option
from tomlm.options.request import Count, Share, TemplateArguments

MAX_CONSTRAINTS = 1024

Choice = str | bool | int | float | None
Condition = Annotated[dict[str, Choice | list[Choice]], Field(min_length=1)]
"""Values by field. A list means any of those values, or for a multi-select field each of them."""


class _Rule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Implies(_Rule):
    """If all of `when` holds, all of `then` does."""

    type: Literal["implies"] = "implies"
    when: Condition
    then: Condition


class Excludes(_Rule):
    """If all of `when` holds, none of `then` does."""

    type: Literal["excludes"] = "excludes"
    when: Condition
    then: Condition


class AtMost(_Rule):
    """No more than `count` of the conditions in `of` hold."""

    type: Literal["at_most"] = "at_most"
    count: Count
    of: Condition


class AtLeast(_Rule):
    """No fewer than `count` of the conditions in `of` hold."""

    type: Literal["at_least"] = "at_least"
    count: Count
    of: Condition


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if isinstance(value, BaseModel) else value


Constraint = Annotated[Implies | Excludes | AtMost | AtLeast, Field(discriminator="type")]
ExampleValue = Annotated[dict[str, Any], BeforeValidator(_as_json, json_schema_input_type=dict[str, Any] | BaseModel)]


class DecideOptions(Options):
    """A job's note holds a hash of these, so changing their order or their JSON would stop old jobs from resuming."""

    KIND = "decision"

    instructions: str = option("Text to put in the prompt, before the list of fields.", "", over_http=True)
    examples: tuple[tuple[str, ExampleValue], ...] = option(
        "Examples to show the model, as pairs of a text and its right value.",
        (),
        manual="They are prefilled only once.",
        python_only=True,
        over_http=True,
    )
    constraints: Annotated[tuple[Constraint, ...], Field(max_length=MAX_CONSTRAINTS)] = option(
        "Rules that the fields' values must keep.",
        (),
        manual="See [Constraints](guides/decisions.md#constraints).",
        python_only=True,
        over_http=True,
    )
    depends_on: dict[str, str] = option(
        "Let a field see the value that was chosen for another field.",
        {},
        manual='Write `{"child": "parent"}`. The child is scored again, which costs another pass. Otherwise, fields '
        "do not see each other's values.",
        metavar="CHILD=PARENT",
        over_http=True,
    )
    subtract_prior: bool = option(
        "Divide by the probabilities that an empty text gets, to cancel the model's liking for some labels.",
        False,
        manual="The empty text is scored only once. `debias` includes this correction.",
        over_http=True,
    )
    adapter: Path | None = option("The folder of a PEFT LoRA adapter to apply.", manual="See [LoRA](guides/lora.md).")
    chat_template_kwargs: TemplateArguments = option(
        "Arguments for the chat template.", {}, flag="--template-arg", metavar="KEY=VALUE", over_http=True
    )
    debias: bool = option(
        "Remove the model's bias towards the first choice and towards some labels. Recommended.",
        False,
        manual="See [Removing bias](guides/decisions.md#removing-bias).",
        over_http=True,
    )
    min_margin: Share | None = option(
        "Give no value for a field whose margin is below this, from 0 to 1.",
        manual="See [Abstaining](guides/decisions.md#abstaining).",
        over_http=True,
    )
