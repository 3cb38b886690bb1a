import itertools
import json

import jsonschema
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.serve.protocol.scripted import chat, prompt, scripted
from tests.serve.protocol.translated import ALWAYS_THINKING, PARAMETERS, THINKING, call_text, events, whole
from tomlm.core.errors import TomlmError

URL = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 500}
WEATHER = {"name": "weather", "description": "Now.", "input_schema": PARAMETERS}
THINK = {"thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
BUSY = "<think>\nHm.\n</think>\n\nWait.\n" + call_text() + "\n" + call_text('{"city": "Oslo"}')


def message(service, **fields):
    return Message.model_validate(whole(service, URL, HELLO | fields), strict=True)


def stream(service, by_token=True, **fields):
    sent = events(service, URL, HELLO | fields, by_token)
    return [EVENT.validate_python(event, strict=True) for event in sent if event != {"type": "ping"}]


@pytest.mark.parametrize("by_token", [True, False])
def test_events_build_the_blocks_that_a_whole_message_has(by_token):
    service = scripted(BUSY, THINKING)
    reply, sent = message(service, tools=[WEATHER], **THINK), stream(service, by_token, tools=[WEATHER], **THINK)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Nîmes"), ("weather", "Oslo")]

    def joined(index, field):
        return "".join(
            getattr(e.delta, field, "") for e in sent if e.type == "content_block_delta" and e.index == index
        )

    assert (joined(0, "thinking"), joined(0, "signature"), joined(1, "text")) == ("Hm.", thinking.signature, "Wait.")
    assert [json.loads(joined(index, "partial_json")) for index in (2, 3)] == [call.input for call in calls]
    assert [key for key, _ in itertools.groupby((event.type, getattr(event, "index", None)) for event in sent)] == [
        ("message_start", None),
        *((f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert (sent[0].message.content, sent[0].message.usage.input_tokens) == ([], reply.usage.input_tokens)
    assert (sent[-2].delta.stop_reason, sent[-2].usage.output_tokens) == ("tool_use", reply.usage.output_tokens)


def test_a_second_turn_has_the_prompt_of_the_same_chat_and_is_counted_so():
    service = scripted(BUSY, THINKING)
    first = message(service, tools=[WEATHER], **THINK)
    sunny, failed = first.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": sunny.id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": failed.id, "content": "Down", "is_error": True},
        {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [{"role": "assistant", "content": first.model_dump()["content"]}, {"role": "user", "content": results}]
    request = {"system": "Be brief.", "messages": HELLO["messages"] + turns, "tools": [WEATHER], **THINK}
    second, translated = message(service, **request), prompt(service)

    made = [
        {"id": call.id, "function": {"name": "weather", "arguments": json.dumps(call.input)}}
        for call in (sunny, failed)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO["messages"],
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": made},
        {"role": "tool", "tool_call_id": sunny.id, "content": "Sun"},
        {"role": "tool", "tool_call_id": failed.id, "content": "Error:\nDown"},
        {"role": "user", "content": "So?"},
    ]
    function = {"name": "weather", "description": "Now.", "parameters": PARAMETERS}
    usage = chat(service, messages=messages, tools=[{"type": "function", "function": function}])["usage"]
    assert translated == prompt(service)
    assert service.count_tokens(request)["input_tokens"] == second.usage.input_tokens == usage["prompt_tokens"]


def test_a_last_message_of_the_assistants_is_continued():
    prefill = [*HELLO["messages"], {"role": "assistant", "content": "It is"}]
    assert message(service := scripted(" warm."), messages=prefill).content[0].text == " warm."
    assert prompt(service).endswith("<|im_start|>assistant\nIt is")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("One. Two.", "end_turn", None)),
        ({"max_tokens": 3}, ("One", "max_tokens", None)),
        ({"stop_sequences": ["Three", " Tw"]}, ("One.", "stop_sequence", " Tw")),
    ],
)
def test_a_reply_says_why_it_ended(fields, ending):
    reply, delta = message(scripted("One. Two."), **fields), stream(scripted("One. Two."), **fields)[-2].delta
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ending
    assert (delta.stop_reason, delta.stop_sequence) == ending[1:]


def test_the_context_may_end_a_reply_before_max_tokens():
    service = scripted("Hello")
    assert message(service, max_tokens=32_000).stop_reason == "end_turn"
    service.frontend.engine.max_context = len(service.frontend.engine.request.prompt_ids) + 2
    reply = message(service, max_tokens=32_000)
    assert (reply.content[0].text, reply.stop_reason) == ("He", "model_context_window_exceeded")


def test_arguments_that_are_not_json_still_reach_the_agent():
    service = scripted(call_text('{"city": "Oslo",}'))
    (sent,) = [event.delta for event in stream(service, tools=[WEATHER]) if event.type == "content_block_delta"]
    (call,) = message(service, tools=[WEATHER]).content
    assert json.loads(sent.partial_json) == call.input == {"INVALID_JSON": '{"city": "Oslo",}'}


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_tool_can_be_forced(choice):
    (call,) = message(scripted(), tools=[WEATHER], tool_choice=choice, seed=0).content
    jsonschema.validate(call.input, PARAMETERS)


def test_a_tool_may_have_as_long_a_name_as_at_anthropic():
    name = "mcp__".ljust(128, "a")
    (call,) = message(scripted(call_text(name=name)), tools=[WEATHER | {"name": name}]).content
    assert call.name == name


def test_an_output_format_is_enforced():
    reply = message(scripted(), output_config={"format": {"type": "json_schema", "schema": PARAMETERS}}, seed=0)
    jsonschema.validate(json.loads(reply.content[-1].text), PARAMETERS)


@pytest.mark.parametrize("variable", ["enable_thinking", "thinking"])
@pytest.mark.parametrize("kind", [None, "disabled", "enabled"])
def test_thinking_is_on_only_when_asked_for(variable, kind):
    service = scripted("", THINKING.replace("enable_thinking is false", f"not {variable}"))
    message(service, thinking=kind and {"type": kind})
    assert prompt(service).endswith("<think></think>") == (kind != "enabled")


def test_an_effort_is_refused_only_where_it_would_change_the_reply():
    service = scripted("a", THINKING)
    assert message(service, output_config={"effort": "high"}, **THINK).content[0].text == "a"
    assert message(service, output_config={"effort": "low"}).content[0].text == "a"
    with pytest.raises(TomlmError, match="no levels of effort"):
        message(service, output_config={"effort": "low"}, **THINK)
    message(service := scripted("a", THINKING + "{{ reasoning_effort }}"), output_config={"effort": "low"})
    assert prompt(service).endswith("low")


def test_a_thinking_budget_reaches_a_template_that_reads_one():
    message(
        service := scripted("", THINKING + "{{ thinking_budget }}"), thinking={"type": "enabled", "budget_tokens": 99}
    )
    assert prompt(service).endswith("99")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [WEATHER | {"input_schema": {"type": "string"}}]}, "input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice 'any'"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document'"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": ""}]}]}, "'thinking'"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image tower"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]}
                ]
            },
            "image tower",
        ),
        ({"messages": [*HELLO["messages"], {"role": "assistant", "content": [USE]}]}, "Send their results"),
        ({"thinking": {"type": "disabled"}}, "Remove thinking"),
        ({"output_config": {"effort": "low"}}, "output_config.effort"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "'clear_tool_uses_20250919'"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"max_tokens": None}, "max_tokens"),
        ({"container": "a"}, "'container'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named):
    with pytest.raises(TomlmError) as caught:
        message(scripted("", ALWAYS_THINKING), **fields)
    assert named in str(caught.value)
