"""The options of a decision. The CLI, the Python API and the server all check theirs here."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tomlm.decide.constraints import Constraint
from tomlm.runtime.contract.errors import TomlmError, did_you_mean
from tomlm.runtime.text.template import check_template_args

MAX_CONSTRAINTS = 1024


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if isinstance(value, BaseModel) else value


class DecideOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    instructions: str = ""
    examples: tuple[tuple[str, Annotated[dict[str, Any], BeforeValidator(_as_json)]], ...] = ()
    """Pairs of a context and its right value."""
    constraints: Annotated[tuple[Constraint, ...], Field(max_length=MAX_CONSTRAINTS)] = ()
    depends_on: dict[str, str] = {}
    """Each of these fields is scored again, given the value of the field that it names."""
    subtract_prior: bool = False
    adapter: Path | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def parse(cls, /, **options: Any) -> Self:
        """An option given as None counts as left out."""
        for name in options.keys() - cls.model_fields.keys():
            raise TomlmError(f"A decision has no option '{name}'.{did_you_mean(name, cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise TomlmError(f"Bad value for {place}: {fault['input']!r:.80}. {fault['msg']}.") from None

    @model_validator(mode="after")
    def _template_args_are_free(self) -> Self:
        check_template_args(self.chat_template_kwargs)
        return self
