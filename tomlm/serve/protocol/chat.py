"""`/v1/chat/completions`: messages and tools in; content, reasoning and tool calls out."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any, ClassVar

from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.parser import ReplyParser, ReplyPiece
from tomlm.chat.patterns import Pattern
from tomlm.chat.reply_grammar import Demand, UnenforceableError, reply_grammar
from tomlm.completion import CompletionDelta
from tomlm.frontend import Frontend
from tomlm.options import RequestOptions
from tomlm.serve.protocol import logprobs
from tomlm.serve.protocol.bodies import ChatBody, Function, ToolChoice
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Exchange, Json
from tomlm.serve.protocol.history import template_messages


def open_chat(
    frontend: Frontend, name: str, adapter: Path | None, body: ChatBody, tools: list[Json], form: ChatFormat | None
) -> Exchange:
    """Prepare a chat. `tools` is the body's as the client wrote it, since a template prints them key by key."""
    if body.tools and not form:
        raise RequestError(
            "No chat format fits this model's template, so its tool calls cannot be read. "
            "Remove tools, or start with --chat-format.",
            param="tools",
        )
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools]
    template = frontend.chat_template.tool_source if functions else frontend.chat_template.source
    schema = body.response_format.output_schema
    if body.regex is not None or body.choices is not None:
        if functions or schema is not None:
            raise RequestError("regex and choices fix the whole reply. Remove tools and response_format.")
        reply_form = None
    else:
        reply_form = form

    options = RequestOptions.parse(
        **body.fields_for(RequestOptions),
        max_new_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        top_logprobs=body.top_logprobs,
        json_schema=None if form else schema,
        keep_special_tokens=reply_form is not None,
        chat_template_kwargs=_template_arguments(body, template),
        adapter=adapter,
    )
    messages = template_messages(body.messages, functions, form, template)
    prepared = frontend.prepare_chat(messages, options, tools=tools if functions else None)
    if not reply_form:
        return Exchange(frontend, name, body, [prepared], [ChatChoice(frontend, body, None) for _ in range(body.n)])

    prompt_end = frontend.tokenizer.decode(prepared.request.prompt_ids[-64:], keep_special_tokens=True)
    demand = _demand(body, functions, reply_form, template, prompt_end)
    if schema is not None or _calls_need_grammar(body, functions):
        if options.ignore_eos:
            raise RequestError("A reply with a fixed form must be able to end. Remove ignore_eos.", param="ignore_eos")
        try:
            lark = reply_grammar(reply_form, demand, frontend.grammars, prepared.request.stop_ids)
        except UnenforceableError as error:
            raise RequestError(str(error), param=error.field) from None
        request = dataclasses.replace(prepared.request, new_grammar=frontend.grammars.compile(lark=lark))
        prepared = dataclasses.replace(prepared, request=request)
    parsers = [ReplyParser(reply_form, demand.tools, demand.in_reasoning) for _ in range(body.n)]
    return Exchange(frontend, name, body, [prepared], [ChatChoice(frontend, body, parser) for parser in parsers])


def _template_arguments(body: ChatBody, template: str) -> dict[str, Any]:
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    if "reasoning_effort" not in template:
        raise RequestError("This model's chat template has no reasoning_effort. Remove it.", param="reasoning_effort")
    if body.chat_template_kwargs.get("reasoning_effort", body.reasoning_effort) != body.reasoning_effort:
        raise RequestError("reasoning_effort and chat_template_kwargs differ. Give one.", param="reasoning_effort")
    return body.chat_template_kwargs | {"reasoning_effort": body.reasoning_effort}


def _calls_need_grammar(body: ChatBody, functions: list[Function]) -> bool:
    restricted = body.tool_choice != "auto" or not body.parallel_tool_calls
    return any(restricted or function.strict for function in functions)


def _demand(body: ChatBody, functions: list[Function], form: ChatFormat, template: str, prompt_end: str) -> Demand:
    chosen = body.tool_choice.function.name if isinstance(body.tool_choice, ToolChoice) else None
    return Demand(
        tools={function.name: function.parameters for function in functions if chosen in (None, function.name)},
        must_call=body.tool_choice not in ("auto", "none"),
        parallel_calls=body.parallel_tool_calls and chosen is None,
        schema=body.response_format.output_schema,
        may_reason=any(Pattern.parse(pattern).opener.text.strip() in template for pattern in form.reasoning),
        in_reasoning=form.leaves_reasoning_open(prompt_end),
    )


class ChatChoice:
    """Writes one sample as a message, or as the deltas of one."""

    ID_PREFIX: ClassVar[str] = "chatcmpl"
    OBJECT: ClassVar[str] = "chat.completion"
    CHUNK_OBJECT: ClassVar[str] = "chat.completion.chunk"

    def __init__(self, frontend: Frontend, body: ChatBody, parser: ReplyParser | None) -> None:
        self._frontend, self._logprobs, self._parser = frontend, body.logprobs, parser
        self._opened = False
        self._calls = 0

    def chunks(self, delta: CompletionDelta) -> list[Json]:
        # The role has a chunk to itself, since the OpenAI client counts a first chunk's log-probs twice.
        entries = [] if self._opened else [_entry({"role": "assistant", "content": ""})]
        self._opened = True
        news = self._news(delta)
        scores = logprobs.for_chat(self._frontend, delta.tokens) if self._logprobs and delta.tokens else None
        if news or scores:
            entries.append(_entry(news, scores))
        if delta.completion:
            entries.append(_entry({}, finish_reason=self._finish_reason(delta)))
        return entries

    def whole(self, delta: CompletionDelta) -> Json:
        news = self._news(delta)
        for call in news.get("tool_calls", ()):
            del call["index"]
        return {
            "message": {"role": "assistant", "content": None if self._calls else "", "refusal": None} | news,
            "logprobs": logprobs.for_chat(self._frontend, delta.tokens) if self._logprobs else None,
            "finish_reason": self._finish_reason(delta),
        }

    def _finish_reason(self, delta: CompletionDelta) -> str | None:
        reason = delta.completion.finish_reason if delta.completion else None
        return "tool_calls" if reason == "stop" and self._calls else reason

    def _news(self, delta: CompletionDelta) -> Json:
        if not self._parser:
            return {"content": delta.text} if delta.text else {}
        news: Json = {}
        for piece in self._parser.feed(delta.text, last=delta.completion is not None):
            self._add(piece, news)
        return news

    def _add(self, piece: ReplyPiece, news: Json) -> None:
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            call = {
                "index": self._calls,
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": function,
            }
            news.setdefault("tool_calls", []).append(call)
            self._calls += 1
        elif piece.kind == "arguments":
            calls = news.setdefault("tool_calls", [{"index": self._calls - 1, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += piece.text
        else:
            field = "content" if piece.kind == "content" else "reasoning_content"
            news[field] = news.get(field, "") + piece.text


def _entry(news: Json, scores: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"delta": news, "logprobs": scores, "finish_reason": finish_reason}
