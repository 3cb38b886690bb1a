"""Write a chat's reply as a response's output items, and as the events that build them."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Exchange, Json
from tomlm.serve.protocol.responses.body import Item, ResponsesBody
from tomlm.serve.protocol.responses.store import ResponseStore, item_id, new_response_id
from tomlm.serve.protocol.translation import ReplyBlock, TranslatedExchange
from tomlm.text.tokenizer import Tokenizer

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
}


class ResponseExchange(TranslatedExchange):
    """A request to `/v1/responses` while it runs."""

    def __init__(
        self, chat: Exchange, tokenizer: Tokenizer, body: ResponsesBody, items: Sequence[Item], store: ResponseStore
    ) -> None:
        super().__init__(chat)
        self._tokenizer, self._input, self._store = tokenizer, items, store
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": chat.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **body.model_dump(include=_ECHOED, by_alias=True),
        }

    def _begin(self) -> None:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    def _open(self, block: ReplyBlock) -> None:
        self._emit("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self._emit("response.content_part.added", **self._place(block), part=_part(block))

    def _extend(self, block: ReplyBlock, text: str) -> None:
        self._emit_text(block, "delta", delta=text)

    def _close(self, block: ReplyBlock, status: str = "completed") -> None:
        if block.kind == "call":
            if status == "completed" and not block.pieces:
                self._add("call", "{}")  # Clients parse the arguments, even of a function that takes none.
            self._emit_text(block, "done", name=block.name, arguments=block.text)
        else:
            self._emit_text(block, "done", text=block.text)
            self._emit("response.content_part.done", **self._place(block), part=_part(block))
        self._output.append(self._item(block, status))
        self._emit("response.output_item.done", output_index=block.index, item=self._output[-1])

    def _end(self, finish_reason: str, stop_string: str | None) -> None:
        is_cut = finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not is_cut and all(block.kind == "reasoning" for block in self._blocks):
            self._next_block("text")  # An agent that gets neither a message nor a call asks again.
        if self._blocks:
            self._close(self._blocks[-1], status)
        response = self._response | {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": self._usage(),
        }
        self._response = response | {"store": response["store"] and self._store.keep(response, self._input)}
        self._emit(f"response.{status}", response=self._response)

    def _fail(self, error: RequestError) -> None:
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._emit("error", **fault, param=error.param)
        failed = {"status": "failed", "error": fault, "output": self._output, "store": False}
        self._emit("response.failed", response=self._response | failed)

    def _whole(self) -> Json:
        return self._response

    def _usage(self) -> Json:
        usage = self.usage()
        # The parser sees text and not tokens, so the reasoning is counted by encoding it again.
        reasoning = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        reasoning_tokens = len(self._tokenizer.encode(reasoning, add_special_tokens=False))
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }

    def _item(self, block: ReplyBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _item_id(self, block: ReplyBlock) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._response["id"], block.index)

    def _place(self, block: ReplyBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _emit_text(self, block: ReplyBlock, stage: str, **fields: Any) -> None:
        if block.kind == "text":
            fields["logprobs"] = []
        self._emit(f"response.{_TEXT_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": kind, "sequence_number": next(self._numbers), **fields})


def _part(block: ReplyBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
