"""The options of a decision. The CLI, the Python API and the server all check theirs here."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tomlm.decide.constraints import Constraint
from tomlm.options import CheckedOptions
from tomlm.text.template import check_template_args

MAX_CONSTRAINTS = 1024


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if isinstance(value, BaseModel) else value


class DecideOptions(CheckedOptions):
    KIND = "decision"

    instructions: str = ""
    examples: tuple[tuple[str, Annotated[dict[str, Any], BeforeValidator(_as_json)]], ...] = ()
    """Pairs of a context and its right value."""
    constraints: Annotated[tuple[Constraint, ...], Field(max_length=MAX_CONSTRAINTS)] = ()
    depends_on: dict[str, str] = Field(default_factory=dict)
    """Each of these fields is scored again, given the value of the field that it names."""
    subtract_prior: bool = False
    adapter: Path | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _template_args_are_free(self) -> Self:
        check_template_args(self.chat_template_kwargs)
        return self
