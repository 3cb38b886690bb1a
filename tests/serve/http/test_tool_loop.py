"""Random weights call a tool only when a grammar forces them. Here a scripted model chooses to, and then answers."""

import openai
import pytest
from fastapi.testclient import TestClient

from tests.serve.protocol.scripted import prompt, scripted
from tomlm.serve.http.app import create_app

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Nîmes"}}\n</tool_call>'
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_runs_a_loop_with_tool_choice_auto(stream):
    service, messages = scripted(), [{"role": "user", "content": "Weather?"}]
    http = TestClient(create_app(service, api_key=None, max_requests=1))
    completions = openai.OpenAI(base_url="http://testserver/v1", api_key="unused", http_client=http).chat.completions

    def turn(script):
        service.frontend.engine.script = service.frontend.tokenizer.encode(script)
        request = {"model": "scripted", "messages": messages, "tools": [TOOL]}
        if not stream:
            return completions.create(**request).choices[0]
        with completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    first = turn(CALL)
    first_prompt, (call,) = prompt(service), first.message.tool_calls
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    second = turn("It is sunny.")
    assert (first.finish_reason, second.finish_reason, second.message.content) == ("tool_calls", "stop", "It is sunny.")
    assert prompt(service) == (
        f"{first_prompt}{CALL}<|im_end|>\n<|im_start|>tool\nSunny<|im_end|>\n<|im_start|>assistant\n"
    )
