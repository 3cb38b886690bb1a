"""OpenAI's messages, put in the form that a chat template takes."""

import json
from collections.abc import Sequence
from typing import Any

from tomlm.chat.chat_format import ChatFormat, History
from tomlm.chat.patterns import Pattern
from tomlm.serve.protocol.bodies import Function, Message, ToolCall
from tomlm.serve.protocol.errors import RequestError


def template_messages(
    messages: Sequence[Message], functions: Sequence[Function], form: ChatFormat | None, template: str
) -> list[dict[str, Any]]:
    written = [_message(message, form, template) for message in messages]
    if form and functions and "tools" not in template:
        # Such a template would drop the tools without a word, so the system message lists them.
        system = written.pop(0)["content"] + "\n\n" if written[0]["role"] == "system" else ""
        written.insert(0, {"role": "system", "content": system + _menu(functions, form)})
    return written


def _message(message: Message, form: ChatFormat | None, template: str) -> dict[str, Any]:
    history = form.history if form else History()
    role = "system" if message.role == "developer" and "developer" not in template else message.role
    written: dict[str, Any] = {"role": role, "content": message.content or ""}
    written |= message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    if not message.tool_calls:
        return written
    if form and len(message.tool_calls) > 1 and not form.parallel_calls:
        raise RequestError("This model takes one tool call in a message. Give each its own message.", param="messages")
    if "tool_calls" not in template:
        raise RequestError("This model's chat template cannot show earlier tool calls. Remove them.", param="messages")
    written["tool_calls"] = [_call(call, history) for call in message.tool_calls]
    if history.content_as_reasoning and message.content and message.reasoning_content:
        written |= {"content": "", "reasoning_content": f"{message.reasoning_content}\n\n{message.content}"}
    if history.null_content and not message.content:
        written["content"] = None
    return written


def _call(call: ToolCall, history: History) -> dict[str, Any]:
    arguments: Any = call.function.arguments or "{}"
    if history.arguments == "mapping":
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise RequestError(f"The arguments of tool call {call.id!r:.80} must be a JSON object.", param="messages")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _menu(functions: Sequence[Function], form: ChatFormat) -> str:
    listed = "\n".join(
        json.dumps(function.model_dump(exclude={"strict"}), ensure_ascii=False) for function in functions
    )
    arguments = Pattern.parse(form.argument).write("VALUE", "ARGUMENT") if form.argument else '{"ARGUMENT": VALUE}'
    example = Pattern.parse(form.call[0]).write(arguments, "FUNCTION").join(form.around_calls)
    return f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}"
