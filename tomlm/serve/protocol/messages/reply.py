"""Write a chat's reply as a message's content blocks, and as the events that build them."""

import json
import uuid
from typing import Any

import pydantic_core

from tomlm.serve.protocol.errors import RequestError, anthropic_error_body
from tomlm.serve.protocol.exchange import Exchange, Json
from tomlm.serve.protocol.translation import ReplyBlock, TranslatedExchange

_SIGNATURE = "unsigned"  # Some clients don't send back thinking whose signature is empty.


class MessageExchange(TranslatedExchange):
    """A request to `/v1/messages` while it runs. With `ends_with_context`, the context is full before `max_tokens`."""

    def __init__(self, chat: Exchange, *, ends_with_context: bool) -> None:
        super().__init__(chat)
        self._reason_for_length = "model_context_window_exceeded" if ends_with_context else "max_tokens"
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": chat.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(chat.prompt_ids), "output_tokens": 0},
        }

    def _begin(self) -> None:
        self._emit("message_start", message=self._message)

    def _open(self, block: ReplyBlock) -> None:
        self._emit("content_block_start", index=block.index, content_block=_content(block))

    def _extend(self, block: ReplyBlock, text: str) -> None:
        if block.kind == "text":
            self._emit_delta(block, type="text_delta", text=text)
        elif block.kind == "reasoning":
            self._emit_delta(block, type="thinking_delta", thinking=text)
        else:  # A client gives up on arguments that aren't JSON, so they wait until that is known.
            self._emit("ping")

    def _close(self, block: ReplyBlock) -> None:
        if block.kind == "call":
            self._emit_delta(block, type="input_json_delta", partial_json=json.dumps(_input(block), ensure_ascii=False))
        elif block.kind == "reasoning":
            self._emit_delta(block, type="signature_delta", signature=_SIGNATURE)
        self._emit("content_block_stop", index=block.index)

    def _end(self, finish_reason: str, stop_string: str | None) -> None:
        if self._blocks:
            self._close(self._blocks[-1])
        if finish_reason == "length":
            ending = {"stop_reason": self._reason_for_length, "stop_sequence": None}
        elif stop_string is not None:
            ending = {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        else:
            ending = {"stop_reason": "tool_use" if finish_reason == "tool_calls" else "end_turn", "stop_sequence": None}
        usage = self._usage()
        self._message = self._message | ending | {"content": list(map(_content, self._blocks)), "usage": usage}
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")

    def _fail(self, error: RequestError) -> None:
        self._events.append(anthropic_error_body(error))

    def _whole(self) -> Json:
        return self._message

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,  # This API's three counts of input add up to the prompt.
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }

    def _emit_delta(self, block: ReplyBlock, **delta: str) -> None:
        self._emit("content_block_delta", index=block.index, delta=delta)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, **fields})


def _content(block: ReplyBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: ReplyBlock) -> Json:
    """A call's arguments. This API has room only for an object, so any other text is wrapped in one."""
    try:
        arguments = pydantic_core.from_json(call.text or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": call.text}
