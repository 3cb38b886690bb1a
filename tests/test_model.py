"""The request path, on the real engine and a model that counts: after "1" come "2", "3", "4", id 2, and "1" again."""

import asyncio
import itertools
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.toy import CONTEXT, STATES, VOCAB, Toy
from tests.support_text import frontend_over, write_tokenizer
from tomlm import Model, TomlmError
from tomlm.options import RequestOptions
from tomlm.runtime.engine import Engine
from tomlm.text.assets import TextAssets

CYCLE = [*b"1234", 2]
TEMPLATE = "{% for message in messages %}{{ message.role | length }}:{{ message.content }};{% endfor %}{{ end or 1 }}"


@pytest.fixture(scope="module")
def toy():
    table = np.zeros((STATES, VOCAB))
    table[CYCLE, np.roll(CYCLE, -1)] = 5
    return Toy(table=table)


@pytest.fixture(scope="module")
def engine(toy):
    return Engine(toy.compiled, kv_memory=2**20)


@pytest.fixture(scope="module")
def frontend(engine, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("text"), TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    return frontend_over(engine, TextAssets.read(folder))


@pytest.fixture
def model(frontend):
    return Model(frontend)


def test_any_eos_id_stops_unless_ignored(model):
    [stopped] = model.generate("1")
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([*b"234", 2], "234", "stop")
    [ignored] = model.generate("1", ignore_eos=True, max_new_tokens=6)
    assert (ignored.text, ignored.finish_reason) == ("234\x0212", "length")


@pytest.mark.parametrize(("stop", "text", "tokens"), [("34", "2", 3), ("45", "234", 4), (["4", "2"], "", 1)])
def test_stop_strings_give_the_same_text_streamed_or_not(model, stop, text, tokens):
    [completion] = model.generate("1", stop=stop)
    assert (completion.text, len(completion.token_ids), completion.finish_reason) == (text, tokens, "stop")
    assert "".join(model.stream("1", stop=stop)) == text


def test_prompts_of_every_form_keep_their_order(model):
    chat = [{"role": "user", "content": "0"}]
    completions = model.generate(["3", np.array([50]), chat], n=2)
    assert [each.text for each in completions] == ["4", "4", "34", "34", "234", "234"]
    assert [model.generate(one)[0].text for one in ([50], np.array([[50]]), chat)] == ["34", "34", "234"]
    assert model.generate([np.int64(50)])[0].text == "34"
    assert model.generate([]) == []


def test_system_message_and_template_arguments_reach_the_template(model):
    reply = model.chat([{"role": "user", "content": "0"}], system="9", chat_template_kwargs={"end": 3})
    assert (bytes(reply.prompt_ids), reply.text) == (b"6:9;4:0;3", "4")


def test_logprobs_are_the_models_own_and_appear_only_on_request(model, toy):
    [scored] = model.generate("131", max_new_tokens=2, logprobs=True, top_logprobs=1, repetition_penalty=1.5)
    likely, unlikely = toy.logprobs([49])[[50, 51]]
    assert scored.prompt_logprobs == pytest.approx([unlikely, unlikely], abs=1e-5)
    assert scored.token_logprobs == pytest.approx([likely, likely], abs=1e-5)
    assert scored.top_logprobs == [{50: pytest.approx(likely, abs=1e-5)}, {51: pytest.approx(likely, abs=1e-5)}]
    assert list(model.generate("1")[0].to_dict()) == ["prompt_ids", "token_ids", "text", "finish_reason", "timings"]


def test_an_overlong_prompt_is_refused_with_the_numbers_or_cropped(model, caplog):
    prompt = "0" * CONTEXT + "1"
    with pytest.raises(TomlmError, match=f"{CONTEXT + 1} tokens and 3 new ones exceed the context of {CONTEXT}"):
        model.generate(prompt, max_new_tokens=3)
    [cropped] = model.generate(prompt, max_new_tokens=3, crop_prompt=True)
    assert (bytes(cropped.prompt_ids).decode(), cropped.text) == (prompt[4:], "234")
    assert "Dropped the first 4 " in caplog.text
    assert model.generate(prompt, crop_prompt=True)[0].text == "234"
    with pytest.raises(TomlmError, match="exceed the context"):
        model.generate(prompt, max_new_tokens=CONTEXT, crop_prompt=True)


def test_the_default_length_shrinks_to_fit(model):
    [completion] = model.generate("1" * (CONTEXT - 2))
    assert (completion.text, completion.finish_reason) == ("23", "length")


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: model.generate(prompt)[0].text, "123" * 8))
    assert texts == ["234", "34", "4"] * 8


@pytest.mark.parametrize("by_future", [False, True])
def test_cancelling_ends_every_sample_with_a_completion(frontend, by_future):
    deltas, started, cancelled = queue.SimpleQueue(), threading.Event(), threading.Event()

    def listen(delta):
        deltas.put(delta)
        started.set()
        cancelled.wait()

    generation = frontend.submit(frontend.prepare("1", RequestOptions(n=2, ignore_eos=True)), listen)
    started.wait()
    (generation.future if by_future else generation).cancel()
    cancelled.set()
    last = itertools.islice((delta for delta in iter(deltas.get, None) if delta.completion), 2)
    assert {delta.sample: delta.completion.finish_reason for delta in last} == {0: "cancelled", 1: "cancelled"}


def test_closing_a_stream_cancels_its_request(model, monkeypatch):
    cancels = []
    monkeypatch.setattr("tomlm.frontend.request.RunningRequest.cancel", lambda generation: cancels.append(generation))
    stream = model.stream("1")
    assert (next(stream), cancels) == ("2", [])
    stream.close()
    assert len(cancels) == 1


def test_a_callbacks_fault_ends_only_its_own_request(model, frontend):
    generation = frontend.submit(frontend.prepare("1", RequestOptions(n=2, ignore_eos=True)), lambda delta: 1 / 0)
    assert isinstance(generation.future.exception(), ZeroDivisionError)
    assert model.generate("1")[0].text == "234"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(""), "prompt is empty"),
        (lambda model: model.generate([[VOCAB]]), str(VOCAB)),
        (lambda model: model.generate([[1.5]]), "list of token ids"),
        (lambda model: model.generate(b"1"), "list of token ids"),
        (lambda model: model.generate({1: 2}), "list of token ids"),
        (lambda model: model.generate(None), "list of token ids"),
        (lambda model: model.generate("1", system="9"), "need a chat"),
        (lambda model: model.generate("1", adapter="nowhere"), "Cannot open the adapter"),
        (lambda model: model.stream("1", n=2), "use generate"),
        (lambda model: model.chat([]), "list of one or more messages"),
        (lambda model: model.chat([{"role": "system"}], system="9"), "already starts"),
        (lambda model: model.chat([{"role": "user"}], chat_template_kwargs={"messages": []}), "not a template arg"),
    ],
)
def test_bad_requests_are_named(model, call, message):
    with pytest.raises(TomlmError, match=message):
        call(model)


def test_a_model_without_text_files_runs_on_ids_and_says_what_it_lacks(engine):
    bare = Model(frontend_over(engine, TextAssets()))
    [completion] = bare.generate([[49]], max_new_tokens=2)
    assert (completion.token_ids, completion.text) == ([50, 51], None)
    for call in (lambda: bare.generate("1"), lambda: bare.stream([49]), lambda: bare.generate([49], stop="2")):
        with pytest.raises(TomlmError, match="has no tokenizer"):
            call()
    with pytest.raises(TomlmError, match="has no chat template"):
        bare.chat([{"role": "user", "content": "1"}])


def test_options_may_differ_by_prompt(model):
    short, long = model.generate(["1", "1"], per_prompt=[{"max_tokens": 1}, {}], max_new_tokens=2)
    assert (short.text, long.text) == ("2", "23")
    with pytest.raises(TomlmError, match="a list of 2 dicts"):
        model.generate(["1", "2"], per_prompt=[{}])


def test_equal_prompts_under_one_seed_give_equal_samples_and_a_warning(model, caplog):
    options = {"seed": 1, "temperature": 2, "ignore_eos": True, "max_new_tokens": 8}
    model.generate(["1", "2"], **options)
    model.generate(["1", "1"], per_prompt=[{"temperature": 1}, {}], **options)
    assert caplog.text == ""
    first, second = model.generate(["1", "1"], **options)
    assert first.token_ids == second.token_ids
    assert "give the prompt once, with n" in caplog.text


def test_a_chat_may_be_a_string_or_hold_the_sdks_objects(model):
    from openai.types.chat import ChatCompletionMessage

    asked, answered = {"role": "user", "content": "12"}, {"role": "assistant", "content": "34"}
    assert model.chat("12").prompt_ids == model.chat([asked]).prompt_ids == model.tokenize([asked])
    with_object = [asked, ChatCompletionMessage(**answered), asked]
    expected = model.chat([asked, answered, asked]).prompt_ids
    assert model.chat(with_object).prompt_ids == model.generate([with_object])[0].prompt_ids == expected


def test_a_dict_may_hold_the_sdks_tool_calls(model):
    from openai.types.chat import ChatCompletionMessage

    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    reply = ChatCompletionMessage(role="assistant", tool_calls=calls)
    forms = [reply, *({"role": "assistant", "content": None, "tool_calls": each} for each in (calls, reply.tool_calls))]
    asked, result = {"role": "user", "content": "1"}, {"role": "tool", "tool_call_id": "a", "content": "2"}
    (text,) = {bytes(model.tokenize([asked, form, result])) for form in forms}
    assert b'"f"' in text


def test_tokenising(model):
    assert model.tokenize("12" * CONTEXT) == [*b"12"] * CONTEXT
    assert model.detokenize(np.array([*b"12"])) == "12"
    with pytest.raises(TomlmError, match="There is no token -1"):
        model.detokenize([-1])
    with pytest.raises(TomlmError, match="one text or one list of messages"):
        model.tokenize(["1", "2"])


def test_a_stream_ends_with_its_completion(model):
    stream = model.stream("1")
    assert (next(stream), stream.completion) == ("2", None)
    assert ("".join(stream), stream.completion.text, stream.completion.finish_reason) == ("34", "234", "stop")


def test_the_coroutines_give_what_their_namesakes_do(model):
    async def main():
        stream = model.astream("1")
        (generated,), reply = await asyncio.gather(model.agenerate("1"), model.achat("12"))
        return generated.text, reply.content, "".join([piece async for piece in stream]), stream.completion.text

    assert asyncio.run(main()) == ("234",) * 4


@pytest.mark.parametrize("how", ["agenerate", "achat", "astream, waiting", "astream, between pieces"])
def test_cancelling_a_task_cancels_its_request(model, frontend, monkeypatch, how):
    """The engine is held at its first token, so only the cancellation can end the request early."""
    may_go_on, started, submit = threading.Event(), queue.SimpleQueue(), frontend.submit

    def submit_and_hold(prepared, on_delta=lambda _: None):
        def hold(delta):
            if how == "astream, between pieces":
                on_delta(delta)
            started.put(delta)
            may_go_on.wait()

        return submit(prepared, hold)

    monkeypatch.setattr(frontend, "submit", submit_and_hold)
    streams = []  # A reference, so that garbage collection can't be what cancels.

    async def ask():
        if how in ("agenerate", "achat"):
            await getattr(model, how)("1", ignore_eos=True)
        streams.append(model.astream("1", ignore_eos=True))
        async for _ in streams[0]:
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(ask())
        await asyncio.to_thread(started.get)
        task.cancel()
        await asyncio.wait([task])
        may_go_on.set()
        while (delta := await asyncio.to_thread(started.get)).completion is None:
            pass
        return delta.completion.finish_reason

    assert asyncio.run(main()) == "cancelled"
