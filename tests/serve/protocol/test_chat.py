import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serve.protocol.scripted import chat, prompt, scripted
from tests.support_text import BOS, CHATML, EOS
from tomlm.chat.chat_format import shipped_formats
from tomlm.core.errors import TomlmError
from tomlm.serve.protocol import RequestError, error_body

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"enum": ["C", "F"]}, "days": {"$ref": "#/$defs/Days"}},
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"Days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
NOW = {"type": "function", "function": {"name": "now"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Nîmes"}'}}
HISTORY = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
]
# As DeepSeek's do, it shows calls only beside a null content, joins arguments as a string, and never lists the tools.
STRING_TEMPLATE = (
    "{% for message in messages %}{% if message.content is none %}{% for c in message.tool_calls %}"
    "{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}{% endfor %}"
    "{% else %}[{{ message.content }}]{% endif %}{% endfor %}"
)
THINKING_TEMPLATE = CHATML + "{# <think> <|channel|>analysis<|message|> <channel|> [THINK] <|END_THINKING|> #}"
KINDS = ("qwen", "qwen_xml", "llama3", "gpt_oss", "gemma4", "mistral_v11", "lfm2", "command_r", "deepseek_v4")
"""One format for each way of writing a call."""


def streamed(service, by_token, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True} | fields
    exchange, engine = service.open("/v1/chat/completions", body), service.frontend.engine
    engine.by_token = by_token
    exchange.start(lambda: None)
    chunks = exchange.chunks()
    while not exchange.finished:
        engine.step()
        chunks += exchange.chunks()
    return [ChatCompletionChunk.model_validate(chunk) for chunk in chunks]


@pytest.mark.parametrize("by_token", [True, False])
def test_two_calls_to_one_function_stream_as_they_read_whole(by_token):
    calls = [f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in "AÉ"]
    service = scripted("<think>\nHm.\n</think>\n\nWait.\n" + "\n".join(calls))
    whole = ChatCompletion.model_validate(chat(service, tools=[WEATHER])).choices[0]
    chunks, state = streamed(service, by_token, tools=[WEATHER]), ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)

    openings = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or () if call.id]
    assert [(call.index, call.type) for call in openings] == [(0, "function"), (1, "function")]
    for choice in (whole, state.get_final_completion().choices[0]):
        message = choice.message
        assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hm.", "Wait.")
        assert len({call.id for call in message.tool_calls}) == 2
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
            ("weather", '{"city": "A"}'),
            ("weather", '{"city": "É"}'),
        ]


def test_a_call_that_is_cut_short_ends_with_length():
    service = scripted('<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>')
    assert chat(service, tools=[NOW], max_tokens=34)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_equal_plain_text(role):
    service, shown = scripted(""), role.replace("developer", "system")
    for content, text in [("a", "a"), (["a"], "a"), (["a", "b"], "a\nb"), ([""], "")]:
        parts = [{"type": "text", "text": part} for part in content] if isinstance(content, list) else content
        reply = chat(service, messages=[{"role": role, "content": parts}])
        assert prompt(service) == f"<|im_start|>{shown}\n{text}<|im_end|>\n<|im_start|>assistant\n"
        assert reply["choices"][0]["message"]["content"] == ""


def test_a_template_that_takes_a_mapping():
    chat(service := scripted(""), messages=HISTORY)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Nîmes"}}\n</tool_call>'
    assert f"<|im_start|>assistant\n{call}<|im_end|>\n<|im_start|>tool\nSunny" in prompt(service)


def test_a_template_that_takes_a_string():
    chat(service := scripted("", STRING_TEMPLATE), messages=HISTORY)
    assert prompt(service) == '[Hi]<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city":"Nîmes"}[Sunny]'


@pytest.mark.reference
@pytest.mark.parametrize("template", [CHATML, STRING_TEMPLATE])
def test_history_renders_as_in_transformers(template):
    from transformers.utils.chat_template_utils import render_jinja_template

    chat(service := scripted("", template), messages=HISTORY)
    as_mapping = CALL | {"function": {"name": "weather", "arguments": {"city": "Nîmes"}}}
    turn = HISTORY[1] | {"content": "", "tool_calls": [as_mapping]} if template == CHATML else HISTORY[1]
    messages = [HISTORY[0], turn, HISTORY[2]]
    assert (
        prompt(service) == render_jinja_template([messages], chat_template=template, add_generation_prompt=True)[0][0]
    )


def test_tools_reach_a_template_that_would_drop_them():
    chat(service := scripted("", STRING_TEMPLATE), tools=[WEATHER])
    assert json.dumps(PARAMETERS) in prompt(service)
    assert "<｜tool▁call▁begin｜>FUNCTION<｜tool▁sep｜>" in prompt(service)


def test_tool_choice_none_hides_the_tools():
    chat(service := scripted(""), tools=[WEATHER], tool_choice="none")
    assert "weather" not in prompt(service)


def test_reasoning_that_the_template_opens_is_not_content():
    message = chat(scripted("Hm.\n</think>\n\nYes.", CHATML + "<think>\n"))["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    "chat_format", [pytest.param(name, marks=() if name in KINDS else pytest.mark.full) for name in shipped_formats()]
)
@pytest.mark.parametrize(
    "demand",
    [
        {"tools": [WEATHER, NOW], "tool_choice": "required"},
        {"tools": [WEATHER, NOW], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}], "parallel_tool_calls": False},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": PARAMETERS}}},
    ],
    ids=["required", "named", "strict", "schema"],
)
def test_whatever_the_grammar_allows_parses_and_validates(chat_format, demand):
    service = scripted(None, THINKING_TEMPLATE, chat_format)
    choices = [chat(service, seed=seed, max_tokens=600, **demand)["choices"][0] for seed in range(6)]
    finished = [choice["message"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(finished) >= 3
    for message in finished:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        for call in calls:
            jsonschema.validate(
                json.loads(call["arguments"]), PARAMETERS if call["name"] == "weather" else {"const": {}}
            )
        if "response_format" in demand:
            jsonschema.validate(json.loads(message["content"]), PARAMETERS)
        elif demand.get("tool_choice") == "required":
            assert calls
        else:
            assert [call["name"] for call in calls] in ([["weather"]] if "tool_choice" in demand else [["weather"], []])


def only_argument(service, schema, **fields):
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": {"Size": {"enum": ["12", "14"]}}}
    reply = chat(service, tools=[NOW | {"function": {"name": "f", "parameters": parameters}}], **fields)
    return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["a"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["all", 1]}, "1", 1),
        ({"$ref": "#/$defs/Size"}, "12", "12"),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/Size"}]}, {"type": "null"}]}, "14", "14"),
        ({"type": "string", "anyOf": [{"minLength": 1}]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "object"}, "{'k': [True, None]}", {"k": [True, None]}),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
    ],
)
def test_an_unquoted_argument_is_a_string_only_if_its_schema_says_so(schema, text, value):
    script = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert only_argument(scripted(script, chat_format="qwen_xml"), schema) == value


def test_an_optional_enum_is_enforced_on_an_unquoted_argument():
    schema = {"anyOf": [{"type": "string", "enum": ["C", "F"]}, {"type": "null"}]}
    service = scripted(None, "{{ tools }}", "qwen_xml")
    assert {only_argument(service, schema, tool_choice="required", seed=seed) for seed in range(16)} == {"C", "F", None}


@pytest.mark.parametrize("chat_format", ["qwen", "qwen_xml", "gemma4"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "distinct": True}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(chat_format, parameters):
    service, function = scripted(None, chat_format=chat_format), {"name": "f", "parameters": parameters}
    reply = chat(service, tools=[NOW | {"function": function}], tool_choice="required", seed=0)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    if chat_format == "qwen":
        with pytest.raises(TomlmError, match="cannot be enforced"):
            chat(service, tools=[NOW | {"function": function | {"strict": True}}])


@pytest.mark.parametrize("chat_format", ["qwen", "qwen_xml"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_format_that_only_labels_a_string_is_served(chat_format, strict):
    parameters = {"properties": {"a": {"type": "string", "format": "path"}}, "required": ["a"]}
    tool = NOW | {"function": {"name": "f", "parameters": parameters, "strict": strict}}
    service = scripted(None, chat_format=chat_format)
    reply = chat(service, tools=[tool], tool_choice="required", parallel_tool_calls=False, seed=0)
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]).keys() >= {"a"}


def test_a_rule_across_unquoted_arguments_is_refused():
    function = {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "strict": True}
    with pytest.raises(RequestError, match="'anyOf' cannot be enforced"):
        chat(scripted("", chat_format="qwen_xml"), tools=[NOW | {"function": function}])


@pytest.mark.parametrize(
    ("chat_format", "script"),
    [
        ("functionary", 'So <b> <function=weather>{"unit": "C", "days": 1}</function>'),
        ("qwen_xml", "So <function=weather>\n<parameter=unit>\nC\n</parameter>\n<parameter=days>\n1\n</parameter>\n"
         "</function>\n</tool_call>"),
        ("gemma4", 'So<|tool_call>call:weather{city:<|"|>a}<|"|>,days:1,unit:<|"|>C<|"|>}<tool_call|>'),
        ("lfm2", 'So<|tool_call_start|>[weather(unit="C", days=1), weather(unit="F", days=2)]<|tool_call_end|>'),
        ("deepseek_v4", 'So <b>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
         '<｜DSML｜parameter name="unit" string="true">C</｜DSML｜parameter>\n'
         '<｜DSML｜parameter name="days" string="false">1</｜DSML｜parameter>\n'
         '</｜DSML｜invoke>\n</｜DSML｜tool_calls>'),
    ],
)  # fmt: skip
def test_a_strict_tool_may_be_called_after_text(chat_format, script):
    service = scripted(script, chat_format=chat_format)
    reply = chat(service, tools=[WEATHER | {"function": WEATHER["function"] | {"strict": True}}])
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    grammar = service.frontend.engine.request.new_grammar()
    for token in (*service.frontend.engine.script, EOS):
        grammar.advance(token)  # This raises at a token that the grammar does not allow.


def test_history_is_fitted_to_the_template_that_will_show_it():
    plain = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    chat(service := scripted("", (("default", plain), ("tool_use", CHATML))), messages=HISTORY)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city":"Nîmes"}}\n</tool_call>'
    assert prompt(service) == f"[Hi][{call}][<tool_response>\nSunny\n</tool_response>]"


def test_special_tokens_and_token_ids_are_returned_when_asked_for():
    service = scripted("a<s>")
    assert chat(service)["choices"][0]["message"]["content"] == "a"
    choice = chat(service, skip_special_tokens=False, return_token_ids=True)["choices"][0]
    assert (choice["message"]["content"], choice["token_ids"]) == ("a<s>", [97, BOS, EOS])
    chunks = streamed(service, True, return_token_ids=True)
    assert [id for chunk in chunks for id in getattr(chunk.choices[0], "token_ids", ())] == [97, BOS, EOS]


def test_two_reasoning_efforts_are_refused():
    service = scripted("", "{{ reasoning_effort }}")
    chat(service, reasoning_effort="low")
    assert prompt(service) == "low"
    with pytest.raises(RequestError, match="differ"):
        chat(service, reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "high"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only text"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": []}, "at least 1"),
        ({"adapter": "/somewhere"}, "'adapter' is not supported"),
        ({"audio": {"voice": "alloy"}}, "'audio' is not supported"),
        ({"reasoning_effort": "high"}, "no reasoning_effort"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"stream": True}, "Only a server"),
        ({"tools": [NOW, NOW]}, "same name"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": [NOW], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "not in tools"),
        ({"tools": [NOW], "tool_choice": "required", "ignore_eos": True}, "Remove ignore_eos"),
        ({"tools": [NOW], "regex": "a"}, "Remove tools"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"chat_template_kwargs": {"messages": []}}, "template argument"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(TomlmError, match=message) as caught:
        chat(scripted(""), **fields)
    assert error_body(caught.value)["error"]["type"] == "invalid_request_error"


def test_a_fault_of_the_engine_is_not_shown_to_the_client():
    service = scripted("a")
    service.frontend.engine.error = RuntimeError("secret")
    with pytest.raises(RuntimeError) as caught:
        chat(service, n=2)
    assert error_body(caught.value)["error"]["type"] == "server_error"
    assert "secret" not in json.dumps(error_body(caught.value))


def test_cancelling_the_future_frees_the_request():
    service = scripted("abc")
    service.frontend.engine.by_token = True
    assert service.answer("/v1/completions", {"prompt": ["a", "b"]}).cancel()
    assert service.frontend.engine.cancelled == 2


def mutants(value, junk):
    """Copies of a JSON value, each with one part replaced."""
    yield junk
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for mutant in mutants(value[key], junk):
            copy = value.copy()
            copy[key] = mutant
            yield copy


@pytest.mark.parametrize("junk", [None, -1, 2**70, "", '"\n/\\', [], [[1]], {"a": 1}, True], ids=repr)
def test_junk_in_any_place_is_refused_or_harmless(junk):
    body = {"messages": HISTORY, "tools": [WEATHER], "tool_choice": "required", "stop": ["a"], "logit_bias": {"1": 1}}
    service, refused = scripted("", chat_format="qwen_xml"), 0
    for mutant in mutants(body, junk):
        try:
            service.open("/v1/chat/completions", mutant)
        except TomlmError:
            refused += 1
    assert refused
