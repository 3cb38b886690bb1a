"""Put messages in the form that a chat template takes, so that it neither drops nor refuses any of them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.literals import dumps, object_or_none
from tomlm.chat.patterns import Pattern
from tomlm.chat.probe import CallForm, TemplateProbe
from tomlm.chat.schemas import listed
from tomlm.chat.writing import PastCall, write_calls
from tomlm.core.errors import TomlmError

Turn = dict[str, Any]
_RECAST = "recast as user"
"""The role of a message whose own role the template lacks, until it joins the user messages next to it."""
_IMAGE = {"type": "image"}
"""An image among a message's parts. Its pixels have been taken out by now."""


def has_calls(messages: Sequence[Turn]) -> bool:
    return any(message.get("tool_calls") or message["role"] == "tool" for message in messages)


def join_repeats(messages: Sequence[Turn], probe: TemplateProbe) -> list[Turn]:
    """Join two user messages in a row, or two of the assistant's, if the template wants roles to alternate."""
    fitted: list[Turn] = []
    for message in messages:
        role = message["role"]
        is_repeat = bool(fitted) and fitted[-1]["role"] == role and not fitted[-1].get("tool_calls")
        if is_repeat and role in ("user", "assistant") and not probe.shows_twice(role):
            earlier = fitted.pop()
            fitted.append(earlier | message | {"content": joined(earlier.get("content"), message.get("content"))})
        else:
            fitted.append(message)
    return fitted


def fit_calls(messages: Sequence[Turn], form: ChatFormat, way: CallForm | None, probe: TemplateProbe) -> list[Turn]:
    """Put tool calls and their results in the template's form, `way`. If it has none, write them into the content."""
    turns = _with_past_calls(messages)
    has_several = any(len(turn.get("tool_calls", ())) > 1 for turn in turns)
    if has_several and not (form.parallel_calls and (way is None or probe.shows_two_calls(way))):
        turns = list(_one_call_a_turn(turns))
    ids: dict[Any, str] = {}
    fitted: list[Turn] = []
    for turn in turns:
        follows_result = bool(fitted) and fitted[-1]["role"] == "tool"
        if calls := turn.get("tool_calls"):
            ids |= {call.id: way.call_id(call) for call in calls} if way else {}
            fitted.append(_call_turn(turn, calls, form, way, probe))
        elif follows_result and turn["role"] not in ("assistant", "tool") and not probe.shows_user_after_result(way):
            fitted[-1] = fitted[-1] | {"content": joined(_result_content(fitted[-1]), turn.get("content"))}
        elif turn["role"] != "tool":
            fitted.append(turn)
        elif not probe.shows_results(way):
            fitted.append({"role": _RECAST, "content": _result_content(turn, Pattern.parse(form.history.result).write)})
        elif isinstance(id := turn.get("tool_call_id"), str) and id in ids:
            fitted.append(turn | {"tool_call_id": ids[id]})
        else:
            fitted.append(turn)
    return fitted


def fit_roles(messages: Sequence[Turn], probe: TemplateProbe) -> list[Turn]:
    """Show a developer message as a system message, and a system message as the user's, where the template must."""
    shows_first: Callable[[str], bool] = probe.shows_alone
    if any(message["role"] not in ("system", "developer") for message in messages):
        shows_first = functools.partial(probe.shows_first, user_is_last=messages[-1]["role"] in ("user", _RECAST))
    fitted: list[Turn] = []
    for message in messages:
        role = message["role"]
        shows = probe.shows_later if fitted else shows_first
        if role == "developer" and not ("developer" in probe.source and shows(role)):
            role = "system"
        if role == "system" and not shows(role):
            if len(fitted) == 1 and fitted[0]["role"] in ("system", "developer"):
                fitted[0] = fitted[0] | {"content": joined(fitted[0].get("content"), message.get("content"))}
                continue
            role = _RECAST
        is_unknown = role not in ("system", "developer", "user", "assistant", "tool", _RECAST)
        if is_unknown and role not in probe.source and probe.drops(role):
            raise TomlmError(
                f"The chat template leaves out the role {role!r:.80}. Use system, user, assistant or tool."
            )
        fitted.append(message | {"role": role})
    return _join_recast(fitted)


def joined(first: Any, second: Any, separator: str = "\n\n") -> Any:
    """Two contents as one. Each is a string, a list of parts, or nothing."""
    if not first or not second:
        return first or second or ""
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    return [*_parts(first), *_parts(separator), *_parts(second)]


def _join_recast(messages: Sequence[Turn]) -> list[Turn]:
    """Make one user message of each recast one and its neighbours, since many templates want roles to alternate."""
    fitted: list[Turn] = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("user", _RECAST)):
        run = list(group)
        if any(message["role"] == _RECAST for message in run):
            content = ""
            for message in run:
                content = joined(content, message.get("content"))
            run = [{"role": "user", "content": content}]
        fitted += run
    return fitted


def _with_past_calls(messages: Sequence[Turn]) -> list[Turn]:
    indices = itertools.count()
    turns = []
    for message in messages:
        turn = dict(message)
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [_past_call(call, next(indices)) for call in listed(calls)]
        turns.append(turn)
    return turns


def _past_call(call: Any, index: int) -> PastCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise TomlmError("A tool call is {'id': ..., 'function': {'name': ..., 'arguments': ...}}. Give it a name.")
    given = function.get("arguments") or {}
    text = given if isinstance(given, str) else dumps(given)
    arguments = object_or_none(text)
    if arguments is None:  # The model wrote these itself, and can correct them only if it sees them.
        arguments = {"malformed_arguments": text}
    return PastCall(str(call.get("id") or f"call{index:05}"), index, function["name"], arguments, text)


def _one_call_a_turn(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Give each call an assistant message of its own, followed by its result."""
    waiting = list(turns)
    while waiting:
        turn = waiting.pop(0)
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            yield turn
            continue
        results = list(itertools.takewhile(lambda later: later["role"] == "tool", waiting))
        del waiting[: len(results)]
        for call in calls:
            yield (turn if call is calls[0] else {"role": "assistant"}) | {"tool_calls": [call]}
            own = [result for result in results if result.get("tool_call_id") in (call.id, None)]
            if own:
                results.remove(own[0])
                yield own[0]
        yield from results


def _call_turn(
    turn: Turn, calls: Sequence[PastCall], form: ChatFormat, way: CallForm | None, probe: TemplateProbe
) -> Turn:
    content, reasoning = turn.get("content"), turn.get("reasoning_content")
    if way is None or (content and not probe.shows_calls_beside_content(way)):
        others = {key: value for key, value in turn.items() if key != "tool_calls"}
        return others | {"content": joined(content, write_calls(form, calls), "\n")}
    if form.history.content_as_reasoning and content and reasoning:
        turn, content = turn | {"reasoning_content": f"{reasoning}\n\n{_text(content)}"}, ""
    return turn | way.fields(calls, content)


def _result_content(result: Turn, write: Callable[[str], str] = str) -> Any:
    """A tool's result as text, in the form that `write` gives it, and then any images that the tool returned."""
    content = result.get("content", "")
    images = [_IMAGE] * content.count(_IMAGE) if isinstance(content, list) else []
    if images:
        content = [part for part in content if part != _IMAGE]
    text = _text(content) if isinstance(content, str) or _is_parts(content) else dumps(content)
    return joined(write(text), images, "\n")


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content)


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _text(content: Any) -> str:
    return "\n".join(str(part["text"]) for part in content) if _is_parts(content) else str(content)
