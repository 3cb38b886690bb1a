"""How a checkpoint marks reasoning and tool calls. Each form is a TOML file in `model_specs/chat`."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from tomlm.chat.patterns import Pattern
from tomlm.core.errors import TomlmError, describe_fault, did_you_mean
from tomlm.core.files import read_text

SHIPPED = Path(__file__).parents[1] / "model_specs" / "chat"
_RUNS = ("{name}", "{any}")


def _slots(body: str, *, named: bool) -> AfterValidator:
    """A check that a pattern has this one body, and a `{name}` before it if and only if it is `named`."""

    def check(pattern: str) -> str:
        opener, _, closer = pattern.partition(body)
        if pattern.count(body) != 1 or pattern.count("{text}") + pattern.count("{arguments}") != 1:
            raise ValueError(f"a pattern here has one body, {body}")
        if opener.count("{name}") != int(named) or "{name}" in closer:
            raise ValueError(f"a pattern here has {'one' if named else 'no'} {{name}}, before its body")
        for part in (opener.strip(), closer.strip()):
            if not part or part.startswith(_RUNS) or part.endswith(_RUNS):
                raise ValueError("the parts before and after the body each begin and end with literal text")
        return pattern

    return AfterValidator(check)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class History(_Table):
    """The form in which the chat template takes an earlier assistant turn."""

    arguments: Literal["mapping", "string"] = "mapping"
    null_content: bool = False
    """Whether a turn of calls alone has null for its content, and not an empty string."""
    content_as_reasoning: bool = False
    """Whether a turn with calls has room for only one text, so that its content joins its reasoning."""


class ChatFormat(_Table):
    """The marks of one family of chat templates.

    The parser reads every pattern of a list. The first is the one that a grammar makes the model write.
    """

    format: Literal[1]
    markers: tuple[str, ...] = Field(min_length=1)
    """The format is chosen for a chat template that holds all of these."""
    reasoning: tuple[Annotated[str, _slots("{text}", named=False)], ...] = ()
    content: tuple[Annotated[str, _slots("{text}", named=False)], ...] = ()
    """Text outside every pattern is content too."""
    call: tuple[Annotated[str, _slots("{arguments}", named=True)], ...] = Field(min_length=1)
    argument: Annotated[str, _slots("{text}", named=True)] | None = None
    """How each argument is written, where they are not one JSON object."""
    around_calls: tuple[str, str] = ("", "")
    between: str = ""
    parallel_calls: bool = True
    skip: tuple[str, ...] = ()
    history: History = History()

    def leaves_reasoning_open(self, prompt: str) -> bool:
        """Whether the prompt ends inside the reasoning. Some templates write its opening themselves."""
        if not self.reasoning:
            return False
        return prompt.rstrip().endswith(Pattern.parse(self.reasoning[0]).opener.text.rstrip())


def shipped_formats() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def read_format(name: str) -> ChatFormat:
    """Read a shipped format by name, or a TOML file by path."""
    shipped = shipped_formats()
    if name not in shipped and not name.endswith(".toml"):
        raise TomlmError(
            f"There is no chat format '{name}'.{did_you_mean(name, shipped)} "
            f"Give a .toml file or one of: {', '.join(shipped)}."
        )
    path = shipped.get(name, Path(name))
    try:
        return ChatFormat.model_validate(tomllib.loads(read_text(path, max_bytes=2**16)))
    except tomllib.TOMLDecodeError as error:
        raise TomlmError(f"{path}: {error}. Correct the TOML.") from None
    except ValidationError as error:
        _, message = describe_fault(error)
        raise TomlmError(f"{path}: {message}") from None


def detect_format(template: str) -> str | None:
    """The name of the shipped format that fits a chat template. Of several, the one that asks for most markers."""
    markers = {name: read_format(name).markers for name in shipped_formats()}
    fitting = [name for name in markers if all(marker in template for marker in markers[name])]
    return max(fitting, key=lambda name: len(markers[name]), default=None)
