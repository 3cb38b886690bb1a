"""Requests to the translated APIs over a scripted model, with every reply checked against the SDKs' own types."""

import json

from tests.serve.protocol.scripted import scripted
from tests.support_text import CHATML
from tomlm.serve.protocol import Service

# It shows reasoning that is sent back, and has a switch for it.
THINKING = CHATML.replace(
    "{{ message.content }}",
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}",
) + ("{% if enable_thinking is false %}<think></think>{% endif %}")
ALWAYS_THINKING = THINKING.replace("enable_thinking is false", "false")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Nîmes", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def call_text(arguments='{"city": "Nîmes"}', name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def storing(script=None, template=THINKING):
    """A scripted service that keeps its responses, as a server's does."""
    return Service(scripted(script, template).frontend, keeps_responses=True)


def say(service, script):
    service.frontend.engine.script = service.frontend.tokenizer.encode(script)


def whole(service, url, body):
    return json.loads(json.dumps(service.answer(url, body).result()))


def events(service, url, body, by_token):
    """A stream's events, as they would be sent: each is written out at once."""
    exchange, engine = service.open(url, body | {"stream": True}), service.frontend.engine
    engine.by_token = by_token
    exchange.start(lambda: None)
    sent = list(map(json.dumps, exchange.chunks()))
    while not exchange.finished:
        engine.step()
        sent += map(json.dumps, exchange.chunks())
    engine.by_token = False
    return list(map(json.loads, sent))
