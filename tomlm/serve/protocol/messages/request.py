"""Turn a request to `/v1/messages` into a chat."""

import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence

from tomlm.frontend import ContextLengthError, Frontend
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.messages.body import (
    ContentBlock,
    CountTokensBody,
    ImageBlock,
    MessagesBody,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from tomlm.serve.protocol.messages.reply import MessageExchange
from tomlm.serve.protocol.thinking import ThinkingSwitch
from tomlm.serve.protocol.tokens import chat_prompt_ids
from tomlm.serve.protocol.translation import OpenChat, blaming

logger = logging.getLogger(__name__)

_DEFAULT_EFFORT = "high"
_OWN_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
}


def open_message(
    frontend: Frontend, body: MessagesBody, open_chat: OpenChat, thinking: ThinkingSwitch
) -> MessageExchange:
    if body.thread is not None:
        # On this code, the anthropic client's tool runner sends the request again without a thread.
        message = "This server keeps no threads. Remove thread, and send the whole conversation as messages."
        raise RequestError(message, param="thread", code="thread_unsupported_request")
    budget = body.thinking.budget_tokens if body.thinking else None
    if thinking.reasons and budget is not None and not frontend.chat_template.reads("thinking_budget"):
        _warn_of_budget()
    chat = _chat(frontend, body, thinking) | {"stop": body.stop_sequences}
    with blaming(_OWN_NAMES):
        try:
            return MessageExchange(open_chat(chat | {"max_tokens": body.max_tokens}), ends_with_context=False)
        except ContextLengthError as error:
            room = error.limit - error.prompt_tokens
            if room <= 0:
                # Agents look for this wording, and shorten their history when they find it.
                message = f"prompt is too long: {error.prompt_tokens + 1} tokens > {error.limit} maximum"
                repair = "with one for the reply. Shorten messages, system or tools."
                raise RequestError(f"{message}, {repair}", code="context_length_exceeded") from None
        # This API requires max_tokens, so clients send a large one, and it lets the context end a reply first.
        return MessageExchange(open_chat(chat | {"max_tokens": room}), ends_with_context=True)


def count_tokens(frontend: Frontend, body: CountTokensBody, open_chat: OpenChat, thinking: ThinkingSwitch) -> Json:
    with blaming(_OWN_NAMES):
        return {"input_tokens": len(chat_prompt_ids(_chat(frontend, body, thinking), open_chat))}


@functools.cache
def _warn_of_budget() -> None:
    logger.warning("A request set thinking.budget_tokens. This model cannot aim at it, so only max_tokens bounds it.")


def _chat(frontend: Frontend, body: CountTokensBody, thinking: ThinkingSwitch) -> Json:
    if body.thinking and body.thinking.type == "disabled":
        thinking.require_off("thinking")
    is_asked_for = body.thinking is not None and body.thinking.type != "disabled"
    will_reason = is_asked_for if thinking.variable else thinking.reasons
    arguments = thinking.arguments(on=is_asked_for)
    if body.thinking and body.thinking.budget_tokens and frontend.chat_template.reads("thinking_budget"):
        arguments["thinking_budget"] = body.thinking.budget_tokens
    chat = body.shared_fields() | {
        "messages": list(_messages(body)),
        "tools": [tool.for_chat() for tool in body.tools],
        "tool_choice": body.tool_choice.for_chat(),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "chat_template_kwargs": arguments | body.chat_template_kwargs,
    }
    effort = body.output_config.effort
    if thinking.has_levels:
        chat["reasoning_effort"] = effort
    elif will_reason and effort not in (None, _DEFAULT_EFFORT):
        message = f"This model has no levels of effort. Remove output_config.effort, or set it to '{_DEFAULT_EFFORT}'."
        raise RequestError(message, param="output_config.effort")
    if body.output_config.format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": body.output_config.format.schema_}}
    if body.messages[-1].role == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def _messages(body: CountTokensBody) -> Iterator[Json]:
    if any(block.text for block in body.system):
        yield {"role": "system", "content": [block.for_chat() for block in body.system]}
    for role, run in itertools.groupby(body.messages, lambda message: message.role):  # They make one turn.
        blocks = [block for message in run for block in message.content]
        if role == "assistant":
            yield _assistant_message(blocks)
            continue
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        yield from map(_tool_message, results)
        parts = [block.for_chat() for block in blocks if isinstance(block, TextBlock | ImageBlock)]
        if parts or not results:
            yield {"role": role, "content": parts}


def _assistant_message(blocks: Sequence[ContentBlock]) -> Json:
    return {
        "role": "assistant",
        "reasoning_content": "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)) or None,
        "content": [block.for_chat() for block in blocks if isinstance(block, TextBlock)],
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}}
            for block in blocks
            if isinstance(block, ToolUseBlock)
        ],
    }


def _tool_message(result: ToolResultBlock) -> Json:
    parts = [block.for_chat() for block in result.content]
    if result.is_error:  # No template has a place for the flag.
        parts.insert(0, {"type": "text", "text": "Error:"})
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}
