"""The assistant's turn in a chat: its request, and the parser that reads reasoning, content and calls from it."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tomlm.chat.argument_grammar import UnenforceableError
from tomlm.chat.chat_format import ChatFormat
from tomlm.chat.literals import object_or_none
from tomlm.chat.parser import ReplyParser, gather
from tomlm.chat.reply_grammar import Demand, reply_grammar
from tomlm.chat.schemas import Schema
from tomlm.chat.stops import AnswerScope
from tomlm.chat.style import ChatStyle, Tools, function_of
from tomlm.completion import Call, ChatReply, Completion
from tomlm.frontend.frontend import Frontend
from tomlm.frontend.request import PreparedRequest
from tomlm.options import RequestOptions
from tomlm.text.detokenizer import Detokenizer
from tomlm.text.template import Message, plain_data

_NO_MARKUP = ChatFormat.model_construct(format=2)
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_PROMPT_END_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class ReplyRules:
    """What a request asks of its reply, beyond its options."""

    must_call: bool = False
    function: str | None = None
    """The one function that may be called."""
    parallel_calls: bool = True
    strict: bool = False
    """Whether a function that says it is `strict` has its schema enforced."""
    schema: Schema | None = None
    """The schema of the answer. Unlike the option `json_schema`, it leaves room for reasoning and calls."""


@dataclasses.dataclass(frozen=True)
class PreparedTurn:
    """A chat's request, and a function that makes a parser for each sample's reply."""

    prepared: PreparedRequest
    new_parser: Callable[[], ReplyParser]
    markup_tokens: Sequence[str] = ()
    """The special tokens that are in the reply's text only for the parser's sake."""

    def read(self, completion: Completion) -> ChatReply:
        text = completion.text or ""
        reasoning, content, calls = gather(self.new_parser().feed(text, last=True))
        for token in self.markup_tokens:
            text = text.replace(token, "")
        fields: dict[str, Any] = vars(completion) | {"text": text}
        return ChatReply(
            **fields,
            content=content,
            reasoning=reasoning or None,
            tool_calls=[Call(new_call_id(), name, object_or_none(arguments), arguments) for name, arguments in calls],
        )


def prepare_turn(
    frontend: Frontend,
    messages: Sequence[Message],
    options: RequestOptions,
    *,
    tools: Tools | None = None,
    rules: ReplyRules = ReplyRules(),
    style: ChatStyle | None = None,
) -> PreparedTurn:
    """Prepare a chat whose reply will be parsed. With no `style`, the model's own is used."""
    style = style or frontend.chat_style
    form = style.form
    # An option such as `regex` fixes the whole reply, which then has no markup.
    if options.constraint or not (tools or form.reasoning or form.content):
        if rules.schema is not None:
            options = RequestOptions.parse(**options.model_dump(exclude_unset=True) | {"json_schema": rules.schema})
        prepared = frontend.prepare_chat(messages, options, tools, style)
        return PreparedTurn(prepared, functools.partial(ReplyParser, _NO_MARKUP, {}))

    prepared = frontend.prepare_chat(messages, options, tools, style)
    tokenizer, request = frontend.tokenizer, prepared.request
    functions = [function for function in map(function_of, plain_data(tools or [])) if "name" in function]
    prompt_end = tokenizer.decode(request.prompt_ids[-_PROMPT_END_TOKENS:], keep_special_tokens=True)
    demand = _demand(functions, rules, style, prompt_end)
    if options.continue_final_message and (begun := messages[-1]["content"]):
        in_reasoning = isinstance(begun, str) and form.stops_in_reasoning(begun)
        demand = dataclasses.replace(demand, may_reason=False, in_reasoning=in_reasoning)
    is_restricted = rules.must_call or not rules.parallel_calls or (rules.strict and bool(demand.strict))
    constrained = rules.schema is not None or (bool(functions) and is_restricted)
    if constrained:
        if options.ignore_eos:
            message = "A reply with a fixed form must be able to end. Remove ignore_eos."
            raise UnenforceableError(message, field="ignore_eos")
        request = dataclasses.replace(
            request, new_grammar=reply_grammar(form, demand, frontend.grammars, request.stop_ids)
        )
    new_parser = functools.partial(ReplyParser, form, demand.tools, demand.in_reasoning, constrained=constrained)
    markup = tokenizer.special_tokens_in(form.marks)

    def new_detokenizer() -> Detokenizer:
        scope = AnswerScope(new_parser(), form.tags) if options.stop else None
        return Detokenizer(tokenizer, options.stop, options.keep_special_tokens, shown=markup.keys(), scope=scope)

    prepared = dataclasses.replace(prepared, request=request, new_detokenizer=new_detokenizer)
    return PreparedTurn(prepared, new_parser, () if options.keep_special_tokens else tuple(markup.values()))


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def _demand(functions: Sequence[Mapping[str, Any]], rules: ReplyRules, style: ChatStyle, prompt_end: str) -> Demand:
    allowed = [function for function in functions if rules.function in (None, function["name"])]
    return Demand(
        tools={str(function["name"]): _parameters(function) for function in allowed},
        strict={str(function["name"]) for function in allowed if function.get("strict")},
        must_call=rules.must_call,
        parallel_calls=rules.parallel_calls and rules.function is None,
        schema=rules.schema,
        may_reason=style.may_reason,
        in_reasoning=style.form.leaves_reasoning_open(prompt_end),
    )


def _parameters(function: Mapping[str, Any]) -> Schema:
    parameters = function.get("parameters")
    return parameters if isinstance(parameters, Mapping) else _NO_ARGUMENTS
