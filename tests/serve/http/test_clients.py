"""Each SDK runs a tool loop of two turns against a real server, told only where it is.

Random weights call a tool only when a grammar forces them. Here a scripted model reasons, chooses to, and then answers.
"""

import asyncio
import json
import re

import agents
import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.serve.http.loopback import serving
from tests.serve.protocol.scripted import prompt
from tests.serve.protocol.translated import PARAMETERS, call_text, say, storing
from tomlm.serve.http import app
from tomlm.serve.http.delivery import Delivery

KEY, MODEL, ANSWER = "open-sesame", "scripted", "It is sunny."
QUESTION = {"role": "user", "content": "Weather?"}
TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (Message, RawMessageStreamEvent),
}
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def service():
    return storing()


@pytest.fixture(scope="module")
def url(service):
    with serving(service, KEY) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        agents.set_tracing_disabled(True)
        for name, base_url in (("OPENAI", f"{url}/v1"), ("ANTHROPIC", url)):
            patch.setenv(f"{name}_BASE_URL", base_url)
            patch.setenv(f"{name}_API_KEY", KEY)
        yield url


@pytest.fixture
def weather(service, url, monkeypatch):
    """The tool. Afterwards, this checks that the loop was whole and that all that was sent fits the SDK's types."""
    cities, replies = [], []

    class Recorded(Delivery):
        async def __call__(self, scope, receive, send):
            async def recording(message):
                sent.extend(message.get("body", b""))
                await send(message)

            replies.append((scope["path"], sent := bytearray()))
            await super().__call__(scope, receive, recording)

    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        say(service, ANSWER)
        return "Sunny"

    monkeypatch.setattr(app, "Delivery", Recorded)
    say(service, f"<think>\nLook it up.\n</think>\n\n{call_text()}")
    yield weather

    assert (cities, len(replies)) == (["Nîmes"], 2)
    assert prompt(service).endswith(
        f"{call_text()}<|im_end|>\n<|im_start|>tool\nSunny<|im_end|>\n<|im_start|>assistant\n"
    )
    for path, sent in replies:
        whole_type, event_type = map(pydantic.TypeAdapter, TYPES[path])
        events = re.findall(r"^data: (.*)$", sent.decode(), re.MULTILINE)
        if not events:
            whole_type.validate_json(sent, strict=True)
        for event in set(events) - {"[DONE]", '{"type":"ping"}'}:  # The SDKs have no type for these two.
            event_type.validate_json(event, strict=True)


@streamed_and_not
def test_openais_chat_completions(weather, stream):
    messages = [QUESTION]
    tool = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}

    def turn(client):
        request = {"model": MODEL, "messages": messages, "tools": [tool]}
        if not stream:
            return client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    with openai.OpenAI() as client:
        first = turn(client)
        (call,) = first.message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        second = turn(client)
    assert (first.finish_reason, second.finish_reason, second.message.content) == ("tool_calls", "stop", ANSWER)


@streamed_and_not
@pytest.mark.parametrize("stored", [False, True])
def test_openais_responses(weather, stream, stored):
    def turn(client, **fields):
        request = {"model": MODEL, "tools": [{"type": "function", "name": "weather", "parameters": PARAMETERS}]}
        if not stream:
            return client.responses.create(**request, **fields)
        with client.responses.stream(**request, **fields) as events:
            return events.get_final_response()

    with openai.OpenAI() as client:
        first = turn(client, input=[QUESTION])
        thought, call = first.output
        output = weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        if stored:
            second = turn(client, input=[result], previous_response_id=first.id)
        else:
            second = turn(client, input=[QUESTION, *first.output, result])
        assert (thought.content[0].text, second.output_text) == ("Look it up.", ANSWER)

        assert client.responses.retrieve(second.id).output_text == ANSWER
        client.responses.delete(second.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(second.id)


@streamed_and_not
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_agents_sdk(weather, stream, api):
    async def run():
        async with openai.AsyncOpenAI() as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=api == "responses")
            config = agents.RunConfig(model_provider=provider)
            agent = agents.Agent("Forecaster", instructions="Help.", model=MODEL, tools=[agents.function_tool(weather)])
            if not stream:
                return await agents.Runner.run(agent, "Weather?", run_config=config)
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == ANSWER


@streamed_and_not
def test_the_anthropic_sdk(weather, stream):
    messages = [QUESTION]
    request = {
        "model": MODEL,
        "messages": messages,
        "tools": [{"name": "weather", "input_schema": PARAMETERS}],
        "thinking": {"type": "adaptive"},
    }

    def turn(client):
        if not stream:
            return client.messages.create(**request, max_tokens=1024)
        with client.messages.stream(**request, max_tokens=1024) as events:
            return events.get_final_message()

    with anthropic.Anthropic() as client:
        first = turn(client)
        thought, call = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = turn(client)
        assert client.messages.count_tokens(**request).input_tokens == second.usage.input_tokens
    assert (thought.thinking, first.stop_reason) == ("Look it up.", "tool_use")
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")


@streamed_and_not
def test_the_anthropic_sdks_tool_runner(weather, stream):
    with anthropic.Anthropic() as client:
        request = {"model": MODEL, "max_tokens": 1024, "messages": [QUESTION], "thinking": {"type": "adaptive"}}
        runner = client.beta.messages.tool_runner(**request, tools=[anthropic.beta_tool(weather)], stream=stream)
        assert runner.until_done().content[0].text == ANSWER
