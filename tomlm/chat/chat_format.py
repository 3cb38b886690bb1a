"""How a checkpoint marks reasoning and tool calls. Each form is a TOML file in `model_specs/chat`."""

import functools
import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from tomlm.chat.patterns import BODY, SLOT, Pattern
from tomlm.core.errors import TomlmError, describe_fault, did_you_mean
from tomlm.core.files import read_text

SHIPPED = Path(__file__).parents[1] / "model_specs" / "chat"
PLAIN = "plain"
"""The format whose calls serve any model that has none of its own."""
_TAG = re.compile(r"<[^<>{}]+>|\[/?[A-Z_ ]+\]")


def _slots(body: str, *, named: bool) -> AfterValidator:
    """A check that a pattern has this one body, and a `{name}` before it if and only if it is `named`."""

    def check(pattern: str) -> str:
        opener, _, closer = pattern.partition(body)
        if BODY.findall(pattern) != [body]:
            raise ValueError(f"a pattern here has one body, {body}")
        if ("{name}" in opener) != named or "{name}" in closer:
            raise ValueError(f"a pattern here has {'one' if named else 'no'} {{name}}, before its body")
        if body != "{arguments}":  # What a call needs depends on the rest of its format.
            _require_literal_ends(opener, closer)
        return pattern

    return AfterValidator(check)


def _require_literal_ends(*parts: str) -> None:
    for part in map(str.strip, parts):
        if not part or SLOT.match(part) or part.endswith(tuple(SLOT.findall(part))):
            raise ValueError("the parts before and after the body each begin and end with literal text")


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class History(_Table):
    """The form in which the chat template takes an earlier assistant turn."""

    arguments: Literal["mapping", "string"] = "mapping"
    null_content: bool = False
    """Whether a turn of calls alone has null for its content, and not an empty string."""
    content_as_reasoning: bool = False
    """Whether a turn with calls has room for only one text, so that its content joins its reasoning."""
    call_id: str | None = None
    """The form that the template needs a call's id to have."""
    result: Annotated[str, _slots("{text}", named=False)] = "<tool_response>\n{text}\n</tool_response>"
    """How a user message carries a tool's result, where the template has no place for one."""


class Notation(_Table):
    """How arguments are written as a list of keys and values, such as `city="Paris", days=2`."""

    assign: Literal[":", "="]
    comma: Literal[",", ", "] = ", "
    quote: Annotated[str, Field(min_length=1)] | None = None
    """The mark on both sides of a string, which then has no escapes. Keys are then bare at every depth."""
    sort_keys: bool = False


class ChatFormat(_Table):
    """The marks of one family of chat templates.

    The parser reads every pattern of a list. The first is the one that a grammar makes the model write.
    """

    format: Literal[1, 2]
    markers: tuple[str, ...] = ()
    """Texts that the family's templates all hold. They decide where no rendered call can."""
    reasoning: tuple[Annotated[str, _slots("{text}", named=False)], ...] = ()
    content: tuple[Annotated[str, _slots("{text}", named=False)], ...] = ()
    """The patterns of the answer. Text outside every pattern is content too."""
    call: tuple[Annotated[str, _slots("{arguments}", named=True)], ...] = ()
    argument: Annotated[str, _slots("{text}", named=True)] | None = None
    """How each argument is written, where each has tags of its own."""
    notation: Notation | None = None
    around_calls: tuple[str, str] = ("", "")
    call_list: tuple[Annotated[str, _slots("{calls}", named=False)], ...] = ()
    """The patterns of a list of calls. If there are any, a call is recognised only inside such a list."""
    between: str = ""
    separator: str | None = None
    """The text between two calls, if that is not `between`."""
    parallel_calls: bool = True
    skip: tuple[str, ...] = ()
    history: History = History()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        newer = self.model_fields_set & {"notation", "call_list", "separator"}
        newer |= self.history.model_fields_set & {"call_id", "result"}
        if self.format == 1 and newer:
            raise ValueError(f"{min(newer)} needs format = 2")
        if not self.call and not self.reasoning:
            raise ValueError("a format needs call, reasoning or both")
        if not self.call and (self.argument or self.notation or self.call_list or any(self.around_calls)):
            raise ValueError("argument, notation, call_list and around_calls need call")
        if self.argument and self.notation:
            raise ValueError("give only one of argument and notation")
        if self.call_list and any(self.around_calls):
            raise ValueError("give only one of call_list and around_calls")
        for call in map(Pattern.parse, self.call):
            opener = call.opener.text.strip()
            if self.format == 2:
                opener = opener.removesuffix("{name}")
            _require_literal_ends(opener.removeprefix("{name}") if self.call_list else opener)
            if call.closer or self.argument or self.notation:  # A JSON object shows its own end.
                _require_literal_ends(call.closer.text)
        return self

    @property
    def call_patterns(self) -> list[Pattern]:
        """Every pattern that is read as a call: those listed, then the ways in which models stray from them."""
        listed = [Pattern.parse(call) for call in self.call]
        if self.argument:
            return listed + [call.unwrapped for call in listed if call.unwrapped]
        # Bare JSON that opens with the key of the arguments is as likely to be an answer.
        marked = [call for call in listed if self.call_list or not call.opener.text.startswith("{")]
        return listed + [call.name_last for call in marked if call.name_last]

    @property
    def call_frame(self) -> tuple[str, str]:
        """The texts that are written before and after a run of calls."""
        if not self.call_list:
            return self.around_calls
        frame = Pattern.parse(self.call_list[0])
        return frame.opener.text, frame.closer.text

    @property
    def call_separator(self) -> str:
        return self.between if self.separator is None else self.separator

    @property
    def marks(self) -> str:
        """All the text that a reply in this format may use as markup."""
        quote = self.notation.quote if self.notation else None
        single = (self.argument, quote, self.between, self.separator)
        listed = (*self.reasoning, *self.content, *self.call, *self.call_list, *self.around_calls, *self.skip)
        return "\n".join(filter(None, (*single, *listed)))

    @property
    def tags(self) -> set[str]:
        """The marks that are whole tags, such as `</think>` and `[ARGS]`."""
        return set(_TAG.findall(self.marks))

    def leaves_reasoning_open(self, prompt: str) -> bool:
        """Whether the prompt ends inside the reasoning. Some templates write its opening themselves."""
        if not self.reasoning:
            return False
        return prompt.rstrip().endswith(Pattern.parse(self.reasoning[0]).opener.text.strip())

    def stops_in_reasoning(self, reply: str) -> bool:
        """Whether the beginning of a reply opens its reasoning and does not close it."""
        if not self.reasoning:
            return False
        pattern = Pattern.parse(self.reasoning[0])
        return bool(pattern.opener.whole.match(reply.lstrip())) and not pattern.closer.whole.search(reply)


def shipped_formats() -> dict[str, Path]:
    # The plain format lies beside the code, since an artifact must be able to chat where `model_specs` is left out.
    paths = [*SHIPPED.glob("*.toml"), Path(__file__).with_name(f"{PLAIN}.toml")]
    return {path.stem: path for path in sorted(paths, key=lambda path: path.name)}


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


@functools.cache
def read_shipped_formats() -> dict[str, ChatFormat]:
    return {name: read_format(name) for name in shipped_formats()}
