import itertools
import json
import random
import re

import pytest

from tomlm.chat.chat_format import read_format, read_shipped_formats
from tomlm.chat.parser import ReplyParser, gather
from tomlm.chat.patterns import fill

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
TOOLS = {"weather": {"properties": PROPERTIES}}
PARIS, ROME = ("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})
TRICKY = {"city": 'a "}" \\', "more": {"x": ["</tool_call>", {}]}}
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"

REPLIES = {
    "plain text is untouched": ("qwen", " a < b, <tool and <thin \n", "", " a < b, <tool and <thin \n", []),
    "reasoning": ("qwen", "<think>\nHm, 1 < 2.\n</think>\n\nYes.", "Hm, 1 < 2.", "Yes.", []),
    "reasoning cut short": ("qwen", "<think>\nHm </thi", "Hm </thi", "", []),
    "a tag that is talked about": ("qwen", "Write <think> first.", "", "Write <think> first.", []),
    "two calls after content": (
        "qwen",
        '<think>\n\n</think>\n\nI will look.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n'
        '</tool_call>\n<tool_call>{\n  "name":"weather",\n  "arguments":{"city":"Rome"}\n}</tool_call>\n',
        "",
        "I will look.",
        [PARIS, ROME],
    ),
    "markers and braces inside strings": (
        "qwen",
        f'<tool_call>\n{{"name": "weather", "arguments": {json.dumps(TRICKY)}}}\n</tool_call>',
        "",
        "",
        [("weather", TRICKY)],
    ),
    "a malformed call stays content": ("qwen", "<tool_call>oops</tool_call>", "", "<tool_call>oops</tool_call>", []),
    "tagged arguments take their schema's type": (
        "qwen_xml",
        "<tool_call>\n<function=weather>\n<parameter=city>\n  12\n\n</parameter>\n<parameter=days>\n12\n</parameter>\n"
        "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        "",
        "",
        [("weather", {"city": "  12\n", "days": 12, "metric": True}), ("now", {})],
    ),
    "a bare call": ("llama3", '<|python_tag|>{"name": "weather", "parameters": {"city": "Paris"}}', "", "", [PARIS]),
    "JSON that is no call": ("llama3", '{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
    "fenced calls": (
        "deepseek_v3",
        "<think>\nLook.\n</think>\n\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n"
        '{"city": "Paris"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n'
        '{"city": "Rome"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
        "Look.",
        "",
        [PARIS, ROME],
    ),
    "unfenced calls": (
        "deepseek_v3_1",
        'Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Paris"}<｜tool▁call▁end｜>'
        "<｜tool▁calls▁end｜>",
        "",
        "Wait.",
        [PARIS],
    ),
    "channels": (
        "gpt_oss",
        "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>Go to=4.",
        "Easy.",
        "Go to=4.",
        [],
    ),
    "recipient after the channel": (
        "gpt_oss",
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}',
        "Look.",
        "Wait.",
        [PARIS],
    ),
    "recipient before the channel": (
        "gpt_oss",
        ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Rome"}<|call|>',
        "",
        "",
        [ROME],
    ),
    "a call before the reasoning is closed": ("qwen_xml", f"<think>\nHm.\n{XML}\n</think>\n\nOK", "Hm.", "OK", [ROME]),
    "calls in reasoning that is never closed": ("qwen_xml", f"<think>Hm.\n{XML}\n{XML}\n", "Hm.", "", [ROME, ROME]),
    "a call that is only drafted": ("qwen_xml", f"<think>Try {XML} No.</think>Hi", f"Try {XML} No.", "Hi", []),
    "a draft and then the call": ("qwen_xml", f"<think>{XML} Yes.</think>{XML}", f"{XML} Yes.", "", [ROME]),
    "a draft and nothing else": ("qwen_xml", f"<think>{XML} Done.</think>", f"{XML} Done.", "", [ROME]),
    "a list in reasoning, ended by a stop token": (
        "apertus",
        '<|inner_prefix|>Hm.<|tools_prefix|>[{"weather": {"city": "Rome"}}]',
        "Hm.",
        "",
        [ROME],
    ),
    "no opening tag": ("qwen_xml", "So.\n" + XML.removeprefix("<tool_call>\n"), "", "So.", [ROME]),
    "no closing tags": ("qwen_xml", XML.partition("</function>")[0], "", "", [ROME]),
    "arguments that are not closed": (
        "qwen_xml",
        "<function=weather>\n<parameter=days>\n2\n<parameter=city>\nRome\n</function>",
        "",
        "",
        [("weather", {"days": 2, "city": "Rome"})],
    ),
    "arguments before the name": (
        "granite3",
        '<|tool_call|>[{"arguments": {"city": "Rome"}, "name": "weather"}]',
        "",
        "",
        [ROME],
    ),
    "arguments as a string": (
        "qwen",
        '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Rome\\"}"}</tool_call>',
        "",
        "",
        [ROME],
    ),
    "a list's punctuation outside it": ("lfm2", "Use f(a=1), [g()].", "", "Use f(a=1), [g()].", []),
    "a list with no call in it": ("apriel", "See <tool_calls>[?]", "", "See <tool_calls>[?]", []),
    "an apostrophe that is not escaped": (
        "lfm2",
        "<|tool_call_start|>[weather(city='L'Aquila\\n',)]",
        "",
        "",
        [("weather", {"city": "L'Aquila\n"})],
    ),
}


def parse(name, parts, tools=TOOLS, in_reasoning=False):
    parser = ReplyParser(read_format(name), tools, in_reasoning)
    pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
    reasoning, content, calls = gather(pieces)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("case", REPLIES)
def test_a_reply_reads_the_same_however_it_is_cut(case):
    name, text, *expected = REPLIES[case]
    cuts = [[0, *sorted(random.Random(seed).sample(range(len(text)), 5)), len(text)] for seed in range(10)]
    for parts in ([text], list(text), *([text[a:b] for a, b in itertools.pairwise(cut)] for cut in cuts)):
        assert list(parse(name, parts)) == expected


def test_reasoning_that_the_prompt_opened():
    assert parse("deepseek_v3", list("Hm.\n</think>\n\nYes."), in_reasoning=True) == ("Hm.", "Yes.", [])


def test_calls_are_not_looked_for_without_tools():
    text = '{"name": "weather", "parameters": {}}'
    assert parse("llama3", [text], tools={}) == ("", text, [])


def test_text_is_passed_on_as_soon_as_it_is_safe():
    parser = ReplyParser(read_format("qwen"), TOOLS)
    parts = ["Hi", " <tool", "s>", '<tool_call>\n{"name": "weather", "arguments": ', '{"ci']
    assert [[piece.text for piece in parser.feed(part)] for part in parts] == [
        ["Hi"],
        [],
        [" <tools>"],
        ["weather"],
        ['{"ci'],
    ]


def test_jumbled_markup_reads_the_same_at_once_and_by_character():
    chance = random.Random(0)
    for name, form in read_shipped_formats().items():
        marks = re.split(r"\{(?:text|arguments|calls)\}|\n", form.marks)
        words = [fill(mark, name="weather", id="a", index="0", is_string="true") for mark in marks]
        words += ["a", " ", "\n", '"', "'", "{", "}", '{"city": "Rome"}', "city", ","]
        for _ in range(20):
            text = "".join(chance.choices(words, k=10))
            readings = []
            for parts in ([text], text):
                parser = ReplyParser(form, TOOLS)
                pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
                readings.append(gather(pieces))
            assert readings[0] == readings[1], (name, text)
