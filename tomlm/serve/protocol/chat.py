"""`/v1/chat/completions`: messages and tools in; content, reasoning and tool calls out."""

from pathlib import Path
from typing import Any, ClassVar

from tomlm.chat.argument_grammar import UnenforceableError
from tomlm.chat.parser import ReplyParser, ReplyPiece
from tomlm.chat.style import ChatStyle
from tomlm.completion import CompletionDelta
from tomlm.frontend import Frontend
from tomlm.frontend.turn import ReplyRules, new_call_id, prepare_turn
from tomlm.options import RequestOptions
from tomlm.serve.protocol import logprobs
from tomlm.serve.protocol.bodies import ChatBody, Message, ToolChoice
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Exchange, Json
from tomlm.serve.protocol.thinking import ThinkingSwitch


def open_chat(
    frontend: Frontend, name: str, adapter: Path | None, body: ChatBody, tools: list[Json], style: ChatStyle | None
) -> Exchange:
    """Prepare a chat. `tools` is the body's as the client wrote it, since a template prints them key by key."""
    offered = list(map(_without_cache_mark, tools)) if body.tools and body.tool_choice != "none" else None
    rules = ReplyRules(
        must_call=body.tool_choice not in ("auto", "none"),
        function=body.tool_choice.function.name if isinstance(body.tool_choice, ToolChoice) else None,
        parallel_calls=body.parallel_tool_calls,
        strict=True,
        schema=body.response_format.output_schema,
    )
    if (body.regex is not None or body.choices is not None) and (offered or rules.schema is not None):
        raise RequestError("regex and choices fix the whole reply. Remove tools and response_format.")
    template = frontend.chat_template.tool_source if offered else frontend.chat_template.source
    options = RequestOptions.parse(
        **body.fields_for(RequestOptions),
        max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        top_logprobs=body.top_logprobs,
        keep_special_tokens=not body.skip_special_tokens,
        chat_template_kwargs=_template_arguments(body, template, style or frontend.chat_style),
        adapter=adapter,
    )
    messages = [_plain_message(message) for message in body.messages]
    try:
        turn = prepare_turn(frontend, messages, options, tools=offered, rules=rules, style=style)
    except UnenforceableError as error:
        raise RequestError(str(error), param=error.field) from None
    choices = [ChatChoice(frontend, body, turn.new_parser()) for _ in range(body.n)]
    return Exchange(frontend, name, body, [turn.prepared], choices)


def _without_cache_mark(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "cache_control"}


def _plain_message(message: Message) -> Json:
    written: Json = {"role": message.role, "content": message.content or ""}
    written |= message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    if message.tool_calls:
        fields: Any = {"id": True, "function": {"name", "arguments"}}
        written["tool_calls"] = [call.model_dump(include=fields) for call in message.tool_calls]
    return written


def _template_arguments(body: ChatBody, template: str, style: ChatStyle) -> dict[str, Any]:
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    if "reasoning_effort" in template:
        asked: Json = {"reasoning_effort": body.reasoning_effort}
    else:
        asked = _effort_as_switch(body.reasoning_effort, ThinkingSwitch.of(style))
    if any(body.chat_template_kwargs.get(name, value) != value for name, value in asked.items()):
        raise RequestError("reasoning_effort and chat_template_kwargs differ. Give one.", param="reasoning_effort")
    return body.chat_template_kwargs | asked


def _effort_as_switch(effort: str, thinking: ThinkingSwitch) -> Json:
    """A template with no levels of effort can honour two: none at all, and OpenAI's default."""
    if effort not in ("none", "medium"):
        message = "This model's chat template has no reasoning_effort, so it takes only 'none' and 'medium'. Remove it."
        raise RequestError(message, param="reasoning_effort")
    if effort == "none":
        thinking.require_off("reasoning_effort")
    return thinking.arguments(on=effort == "medium")


class ChatChoice:
    """Writes one sample as a message, or as the deltas of one."""

    ID_PREFIX: ClassVar[str] = "chatcmpl"
    OBJECT: ClassVar[str] = "chat.completion"
    CHUNK_OBJECT: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: ChatBody, parser: ReplyParser) -> None:
        self._frontend, self._logprobs, self._parser = frontend, body.logprobs, parser
        self._token_ids = body.return_token_ids
        self._opened = False
        self._calls = 0

    def chunks(self, delta: CompletionDelta) -> list[Json]:
        # The role has a chunk to itself, since the OpenAI client counts a first chunk's log-probs twice.
        entries = [] if self._opened else [_entry({"role": "assistant", "content": ""})]
        self._opened = True
        fields = self._message_fields(delta)
        scores = logprobs.for_chat(self._frontend, delta.tokens) if self._logprobs and delta.tokens else None
        if fields or scores or (self._token_ids and delta.tokens):
            entries.append(_entry(fields, scores) | self._ids(delta))
        if delta.completion:
            entries.append(_entry({}) | self._ending(delta))
        return entries

    def whole(self, delta: CompletionDelta) -> Json:
        fields = self._message_fields(delta)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {
            "message": {"role": "assistant", "content": None if self._calls else "", "refusal": None} | fields,
            "logprobs": logprobs.for_chat(self._frontend, delta.tokens) if self._logprobs else None,
            **self._ending(delta),
            **self._ids(delta),
        }

    def _ending(self, delta: CompletionDelta) -> Json:
        reason = delta.completion.finish_reason if delta.completion else None
        ending = {"finish_reason": "tool_calls" if reason == "stop" and self._calls else reason}
        return ending | {"stop_reason": delta.stop_string} if delta.stop_string else ending

    def _ids(self, delta: CompletionDelta) -> Json:
        return {"token_ids": [token.id for token in delta.tokens]} if self._token_ids else {}

    def _message_fields(self, delta: CompletionDelta) -> Json:
        """What this delta adds to the message's content, reasoning and tool calls."""
        fields: Json = {}
        for piece in self._parser.feed(delta.text, last=delta.completion is not None):
            self._add(piece, fields)
        return fields

    def _add(self, piece: ReplyPiece, fields: Json) -> None:
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            call = {"index": self._calls, "id": new_call_id(), "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(call)
            self._calls += 1
        elif piece.kind == "arguments":
            calls = fields.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += piece.text
        else:
            field = "content" if piece.kind == "content" else "reasoning_content"
            fields[field] = fields.get(field, "") + piece.text


def _entry(fields: Json, scores: Json | None = None) -> Json:
    return {"delta": fields, "logprobs": scores, "finish_reason": None}
