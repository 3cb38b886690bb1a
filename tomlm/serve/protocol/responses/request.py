"""Turn a request to `/v1/responses` into a chat."""

import itertools
from collections.abc import Sequence

from tomlm.frontend import ContextLengthError, Frontend
from tomlm.serve.protocol.errors import past_the_context
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.responses.body import (
    AllowedTools,
    CallItem,
    CallOutputItem,
    Item,
    ItemReference,
    MessageItem,
    NamedFunction,
    ReasoningItem,
    ResponsesBody,
)
from tomlm.serve.protocol.responses.reply import ResponseExchange
from tomlm.serve.protocol.responses.store import ResponseStore
from tomlm.serve.protocol.thinking import ThinkingSwitch
from tomlm.serve.protocol.translation import OpenChat, blaming

_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


def open_response(
    frontend: Frontend, body: ResponsesBody, open_chat: OpenChat, thinking: ThinkingSwitch, store: ResponseStore
) -> ResponseExchange:
    items = store.conversation(body.previous_response_id) if body.previous_response_id else []
    items += [store.item(item.id) if isinstance(item, ItemReference) else item for item in body.input]
    chat = {
        **body.shared_fields(),
        **_tool_fields(body),
        "reasoning_effort": body.reasoning.effort if thinking.heeds_effort else None,
        "messages": _messages(body.instructions, items),
        "max_tokens": body.max_output_tokens,
        "response_format": body.text.format.for_chat(),
    }
    try:
        with blaming(_OWN_NAMES):
            return ResponseExchange(open_chat(chat), frontend.tokenizer, body, items, store)
    except ContextLengthError as error:
        limit_field = None if body.max_output_tokens is None else "max_output_tokens"
        note = " This server never drops items, whatever truncation says." if body.truncation == "auto" else ""
        raise past_the_context(error, "input", limit_field, note) from None


def _tool_fields(body: ResponsesBody) -> Json:
    tools = body.tools
    choice: str | Json
    match body.tool_choice:
        case NamedFunction(name=name):
            choice = {"type": "function", "function": {"name": name}}
        case AllowedTools(mode=choice, tools=allowed):
            names = {function.name for function in allowed}
            tools = [tool for tool in tools if tool.name in names]
        case str() as choice:
            pass
    return {
        "tools": [tool.for_chat() for tool in tools],
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
    }


def _messages(instructions: str | None, items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "system", "content": [{"type": "text", "text": instructions}]})
    for is_assistants, run in itertools.groupby(items, _is_assistants):
        if is_assistants:
            messages.append(_assistant_message(list(run)))
        else:
            messages += [_other_message(item) for item in run if isinstance(item, MessageItem | CallOutputItem)]
    # Many templates take only one system message, and clients send instructions beside a developer message.
    opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if len(opening) > 1:
        parts = [part for message in opening for part in message["content"]]
        messages[: len(opening)] = [{"role": "system", "content": parts}]
    return messages


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


def _assistant_message(items: Sequence[Item]) -> Json:
    """One turn, from the items that it was cut into."""
    thoughts = [part.text for item in items if isinstance(item, ReasoningItem) for part in item.content or item.summary]
    return {
        "role": "assistant",
        "reasoning_content": "\n".join(thoughts) or None,
        "content": [part.for_chat() for item in items if isinstance(item, MessageItem) for part in item.content],
        "tool_calls": [
            {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            for item in items
            if isinstance(item, CallItem)
        ],
    }


def _other_message(item: MessageItem | CallOutputItem) -> Json:
    if isinstance(item, MessageItem):
        return {"role": item.role, "content": [part.for_chat() for part in item.content]}
    content = [part.for_chat() for part in item.output]
    return {"role": "tool", "tool_call_id": item.call_id, "name": item.name, "content": content}
