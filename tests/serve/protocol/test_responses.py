import itertools
import json

import jsonschema
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serve.protocol.scripted import chat, prompt, scripted
from tests.serve.protocol.translated import (
    ALWAYS_THINKING,
    PARAMETERS,
    call_text,
    events,
    say,
    storing,
    whole,
)
from tomlm.core.errors import TomlmError
from tomlm.serve.jobs.batch import answer_lines
from tomlm.serve.jobs.reader import Line
from tomlm.serve.protocol import RequestError
from tomlm.serve.protocol.responses.store import ResponseStore

URL = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
FUNCTION = {"name": "weather", "description": "Now.", "parameters": PARAMETERS}
WEATHER, NOW = {"type": "function", **FUNCTION}, {"type": "function", "name": "now"}
BUSY = "<think>\nHm.\n</think>\n\nWait.\n" + call_text() + "\n" + call_text('{"city": "Oslo"}')


def respond(service, **fields):
    return Response.model_validate(whole(service, URL, {"input": "Hi"} | fields), strict=True)


def texts(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


@pytest.mark.parametrize("by_token", [True, False])
def test_events_build_the_items_that_a_whole_response_has(by_token):
    service = storing(BUSY)
    stream = [
        EVENT.validate_python(event, strict=True)
        for event in events(service, URL, {"input": "Hi", "tools": [WEATHER]}, by_token)
    ]
    expected = [
        ("reasoning", "Hm."),
        ("message", "Wait."),
        ("function_call", '{"city": "Nîmes"}'),
        ("function_call", '{"city": "Oslo"}'),
    ]
    final = stream[-1].response
    assert texts(final) == texts(respond(service, tools=[WEATHER])) == expected
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert [event.item for event in stream if event.type == "response.output_item.done"] == final.output
    for item, (_, text) in zip(final.output, expected, strict=True):
        assert "".join(e.delta for e in stream if e.type.endswith(".delta") and e.item_id == item.id) == text

    def item_events(name, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, _ in itertools.groupby(event.type.removeprefix("response.") for event in stream)] == [
        "created",
        "in_progress",
        *item_events("reasoning_text", has_part=True),
        *item_events("output_text", has_part=True),
        *item_events("function_call_arguments", has_part=False) * 2,
        "completed",
    ]
    assert (stream[0].response.status, stream[0].response.output) == ("in_progress", [])
    assert final.usage.output_tokens_details.reasoning_tokens == len("Hm.")


@pytest.mark.parametrize("way", ["items", "references", "bare ids", "previous_response_id"])
def test_a_second_turn_has_the_prompt_of_the_same_chat(way):
    service = storing(BUSY)
    first = respond(service, tools=[WEATHER], instructions="Old.")
    calls = first.output[2:]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls]
    hello = {"role": "user", "content": "Hi"}
    fields = {
        "items": {"input": [hello, *(item.model_dump() for item in first.output), *results]},
        "references": {"input": [hello, *({"type": "item_reference", "id": i.id} for i in first.output), *results]},
        "bare ids": {"input": [hello, *({"id": item.id} for item in first.output), *results]},
        "previous_response_id": {"input": results, "previous_response_id": first.id},
    }
    respond(service, tools=[WEATHER], instructions="New.", **fields[way])
    translated = prompt(service)

    made = [{"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
    messages = [
        {"role": "system", "content": "New."},
        hello,
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": call.call_id, "content": "Sun"} for call in calls),
    ]
    chat(service, messages=messages, tools=[{"type": "function", "function": FUNCTION}])
    assert translated == prompt(service)
    assert "<think>Hm.</think>" in translated


def test_instructions_and_a_developer_message_make_one_system_message():
    items = [{"role": "developer", "content": "B"}, {"role": "user", "content": "C"}]
    respond(service := storing(""), instructions="A", input=items)
    assert prompt(service).startswith("<|im_start|>system\nA\nB<|im_end|>\n<|im_start|>user\nC")


def test_a_conversation_outlives_its_earlier_responses():
    service = storing("One.")
    first = respond(service)
    second = respond(service, input="More", previous_response_id=first.id)
    assert service.responses.delete(first.id)["deleted"]
    respond(service, input="Again", previous_response_id=second.id)
    assert [prompt(service).count(text) for text in ("Hi", "More", "Again", "One.")] == [1, 1, 1, 2]
    with pytest.raises(RequestError) as caught:
        respond(service, previous_response_id=first.id)
    assert (caught.value.param, caught.value.code) == ("previous_response_id", "previous_response_not_found")


@pytest.mark.parametrize("bound", [{"max_responses": 2}, {"max_bytes": 25_000}])
def test_the_store_drops_the_least_recently_used(bound):
    service = storing("")
    service.responses = ResponseStore(**bound)
    first, second = (respond(service, metadata={"padding": "a" * 10_000}) for _ in range(2))
    service.responses.retrieve(first.id)
    third = respond(service, metadata={"padding": "a" * 10_000})
    assert [Response.model_validate(service.responses.retrieve(kept.id)) for kept in (first, third)] == [first, third]
    with pytest.raises(RequestError, match="no stored response"):
        service.responses.retrieve(second.id)


def test_a_response_says_when_it_was_not_stored():
    service = storing("")
    service.responses = ResponseStore(max_bytes=5000)
    assert respond(service).store
    for fields in ({"store": False}, {"metadata": {"padding": "a" * 5000}}):
        response = respond(service, **fields)
        assert not response.store
        with pytest.raises(RequestError, match="no stored response"):
            service.responses.retrieve(response.id)


def test_a_reply_that_is_cut_short_is_incomplete():
    last = events(storing("Hello"), URL, {"input": "Hi", "max_output_tokens": 2}, by_token=True)[-1]
    response = EVENT.validate_python(last, strict=True).response
    assert (last["type"], response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (response.status, response.output[0].status, response.output_text) == ("incomplete", "incomplete", "He")


def test_an_empty_reply_is_still_a_message():
    assert texts(respond(storing(""))) == [("message", "")]


def test_text_format_is_enforced():
    text = {"format": {"type": "json_schema", "name": "place", "schema": PARAMETERS, "strict": True}}
    jsonschema.validate(json.loads(respond(scripted(), text=text, seed=0).output_text), PARAMETERS)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_chosen_function_is_called(choice):
    response = respond(scripted(), tools=[NOW, WEATHER], tool_choice=choice, parallel_tool_calls=False, seed=0)
    (call,) = response.output
    assert call.name == "weather"
    jsonschema.validate(json.loads(call.arguments), PARAMETERS)


def test_reasoning_effort_reaches_the_template_or_its_switch():
    respond(service := storing("", ALWAYS_THINKING + "{{ reasoning_effort }}"), reasoning={"effort": "low"})
    assert prompt(service).endswith("low")
    respond(service := storing(""), reasoning={"effort": "none"})
    assert prompt(service).endswith("<think></think>")
    assert respond(storing("Usual."), reasoning={"effort": "medium"}).output_text == "Usual."
    assert respond(scripted("Same."), reasoning={"effort": "high"}).output_text == "Same."
    for effort in ("none", "low"):
        with pytest.raises(RequestError, match=r"reasoning\.effort"):
            respond(storing("", ALWAYS_THINKING), reasoning={"effort": effort})


def test_fields_that_change_no_output_are_accepted():
    respond(service := storing(""))
    plain = service.frontend.engine.request.prompt_ids
    labels = {"user": "u", "metadata": {"a": "b"}, "prompt_cache_key": "k", "prompt_cache_retention": "24h"}
    hints = {"include": ["reasoning.encrypted_content"], "service_tier": "flex", "reasoning": {"summary": "auto"}}
    respond(
        service,
        **labels,
        **hints,
        prompt_cache_options={"ttl": "30m"},
        truncation="auto",
        background=False,
        tools=[],
        temperature=None,
    )
    assert service.frontend.engine.request.prompt_ids == plain


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools.1: a tool of type 'web_search' is not supported"),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, "'mcp'"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "'custom'"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call'"),
        ({"input": [{"type": ["message"]}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "image tower"),
        ({"input": [{"type": "item_reference", "id": "msg_0_0"}]}, "'msg_0_0'"),
        ({"input": []}, "input is missing"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "'conversation'"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named):
    with pytest.raises(TomlmError) as caught:
        respond(storing(""), **fields)
    assert named in str(caught.value)


def test_a_batch_file_may_hold_responses():
    service = scripted()
    say(service, "Hello")
    bodies = [{"input": "Hi", "metadata": {"half a pair": "\ud800"}}, {"input": "Hi", "max_output_tokens": 10**6}]
    lines = (Line(number, {"url": URL, "body": body}) for number, body in enumerate(bodies, 1))
    answered, refused = answer_lines(lines, service.answer, window=1)
    response = Response.model_validate(answered["response"]["body"])
    assert (response.output_text, response.store) == ("Hello", False)
    assert refused["error"]["code"] == "context_length_exceeded"
