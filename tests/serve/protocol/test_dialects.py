"""Fields that users of vLLM and llama.cpp send."""

import dataclasses
import json

import pytest

from tests.serve.protocol.scripted import chat, prompt, scripted
from tests.serve.protocol.translated import THINKING
from tests.support_text import EOS
from tomlm import TomlmError
from tomlm.serve.protocol.bodies import ChatBody, CompletionBody

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "integer"}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
both_routes = pytest.mark.parametrize(
    ("body", "least"), [(ChatBody, {"messages": HI}), (CompletionBody, {"prompt": "Hi"})], ids=["chat", "completion"]
)


def complete(service, **fields):
    return service.answer("/v1/completions", {"prompt": "Hi"} | fields).result()["choices"][0]


@both_routes
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"n_predict": 3, "max_tokens": 3, "max_new_tokens": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choices": ["a"]}),
        ({"guided_json": SCHEMA}, FORMAT),
        ({"guided_json": '{"type": "integer"}'}, FORMAT),
        ({"json_schema": SCHEMA}, FORMAT),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FORMAT),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_fallback": False}}, FORMAT),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choices": ["a"]}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"logit_bias": [[7, -1.0]]}, {"logit_bias": {"7": -1.0}}),
        ({"stop": ["", "a"]}, {"stop": ["a"]}),
    ],
)
def test_another_servers_spelling_means_what_ours_does(body, least, theirs, ours):
    assert body.parse(least | theirs) == body.parse(least | ours) != body.parse(least)


@pytest.mark.parametrize("ask", [chat, complete])
def test_fields_that_change_no_output_are_accepted(ask):
    service = scripted("a")
    ask(service)
    plain = service.frontend.engine.request
    fields = {"store": True, "keep_alive": "5m", "cache_prompt": True, "prompt_cache_retention": "24h", "suffix": ""}
    fields |= {"stop": "", "top_k": -1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5.0, "service_tier": "flex"}
    ask(service, **fields, best_of=1, echo=False, logit_bias=[], stop_token_ids=[])
    assert service.frontend.engine.request == plain


def test_a_reply_that_another_client_decorated_can_be_sent_back():
    service = scripted("a")
    reply = {"role": "assistant", "content": "b", "refusal": "", "reasoning": "c", "reasoning_content": "c"}
    chat(service, messages=[*HI, reply | {"provider_specific_fields": {"refusal": None}}, *HI])
    assert "assistant\nb<|im_end|>" in prompt(service)


def test_a_tool_that_another_client_decorated_is_served_without_its_cache_mark():
    service = scripted("a", "{{ tools | tojson }}{{ messages[0].content }}", "qwen")
    tool = {"type": "function", "function": {"name": "now", "type": "function"}}
    chat(service, tools=[tool | {"cache_control": {"type": "ephemeral"}}], prompt_cache_options={"ttl": "30m"})
    assert prompt(service) == json.dumps([tool]) + "Hi"


def test_a_reasoning_effort_works_a_templates_switch():
    service = scripted("a", THINKING)
    for effort, is_off in {"none": True, "medium": False}.items():
        chat(service, reasoning_effort=effort)
        assert prompt(service).endswith("<think></think>") == is_off
    with pytest.raises(TomlmError, match="differ"):
        chat(service, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})


def test_a_top_k_of_minus_one_lifts_the_checkpoints_own():
    service = scripted("a")
    text = service.frontend._text
    defaults = text.defaults.model_copy(update={"do_sample": True, "top_k": 20})
    service.frontend._text = dataclasses.replace(text, defaults=defaults)
    complete(service, top_k=-1)
    sampling = service.frontend.engine.request.sampling
    assert (sampling.top_k, sampling.temperature) == (0, 1)


@pytest.mark.parametrize("ask", [chat, complete])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"suffix": "a"}, "'suffix' is not supported"),
        ({"typical_p": 0.5}, "'typical_p' is not supported"),
        ({"mirostat": 2}, "'mirostat' is not supported"),
        ({"include_stop_str_in_output": True}, "'include_stop_str_in_output' is not supported"),
        ({"cache_salt": "mine"}, "'cache_salt' is not supported"),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "not 'grammar'"),
        ({"structured_outputs": "a"}, "is an object"),
        ({"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "Give only one"),
        ({"guided_regex": "a" * 70_000}, "limit"),
        ({"guided_json": {"title": "a" * 70_000}}, "limit"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"json_schema": SCHEMA} | FORMAT, "each hold a schema"),
        ({"n_predict": 3, "max_tokens": 4}, "max_tokens and n_predict name one option"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5"),
        ({"min_tokens": 5000}, "5,000 new"),
        ({"top_k": -2}, "top_k"),
        ({"logit_bias": [["word", 1]]}, "logit_bias"),
        ({"stop_token_ids": [99_999]}, "stop_token_ids holds the token id 99999"),
    ],
)
def test_a_field_that_would_change_the_output_and_cannot_be_honoured_is_refused(ask, fields, message):
    with pytest.raises(TomlmError, match=message):
        ask(scripted("a"), **fields)


@pytest.mark.parametrize("ask", [chat, complete])
def test_an_n_predict_of_minus_one_runs_to_the_end_of_the_context(ask):
    service = scripted("a")
    ask(service, n_predict=-1)
    engine = service.frontend.engine
    assert len(engine.request.prompt_ids) + engine.request.max_new_tokens == engine.max_context


def test_stop_token_ids_join_the_models_own_and_outlast_ignore_eos():
    service = scripted("a")
    for ignore_eos, expected in {False: {98, EOS}, True: {98}}.items():
        complete(service, stop_token_ids=[98], ignore_eos=ignore_eos)
        assert service.frontend.engine.request.stop_ids == expected


def test_min_tokens_raises_a_default_limit_and_holds_off_stop_strings():
    service = scripted("a.b.c.d")
    assert complete(service, min_tokens=4, stop=".")["text"] == "a.b.c"
    complete(service, min_tokens=300)
    request = service.frontend.engine.request
    assert (request.min_new_tokens, request.max_new_tokens) == (300, 300)


def test_a_completion_returns_its_token_ids_if_asked():
    assert "token_ids" not in complete(scripted("ab"))
    choice = complete(scripted("ab"), return_token_ids=True)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([*b"Hi"], [*b"ab", EOS])


def test_a_completion_keeps_special_tokens_if_asked():
    service = scripted("a<s>b")
    assert complete(service)["text"] == "ab"
    choice = complete(service, skip_special_tokens=False, logprobs=0)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a<s>b", [2, 3, 6, 7])


@pytest.mark.parametrize(
    ("content", "ending"), [("message.content", "assistant:It is "), ("message.content | trim", "assistant:It is")]
)
def test_the_final_message_is_continued_where_its_text_ends(content, ending):
    template = "{% for message in messages %}{{ message.role }}:{{ " + content + " }};{% endfor %}"
    service = scripted("a", template + "{{ 'assistant:' if add_generation_prompt }}")
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    for others in ({}, {"add_generation_prompt": False}):
        reply = chat(service, messages=messages, continue_final_message=True, **others)
        assert (prompt(service), reply["choices"][0]["message"]["content"]) == (f"user:Hi;{ending}", "a")
    chat(service, add_generation_prompt=False)
    assert prompt(service) == "user:Hi;"


def test_a_message_that_cannot_be_continued_is_refused():
    with pytest.raises(TomlmError, match="Give one"):
        chat(scripted("a"), continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(TomlmError, match="does not show the last message"):
        chat(scripted("a", "{{ messages[0].content }}"), messages=HI * 2, continue_final_message=True)
    with pytest.raises(TomlmError, match="raw prompt has no messages"):
        complete(scripted("a"), continue_final_message=True)


def test_an_image_is_refused_by_name():
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    with pytest.raises(TomlmError, match="scripted has no image tower"):
        chat(scripted("a"), messages=[{"role": "user", "content": parts}])
