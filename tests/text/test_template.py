from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support_text import CHATML, write_tokenizer
from tomlm import TomlmError
from tomlm.text import template
from tomlm.text.assets import TextAssets
from tomlm.text.template import ChatTemplate

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "größe", "parameters": {"z": "<b>", "a": 1}}}]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Größe?\n"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Hm.",
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
    },
    {"role": "tool", "content": "3"},
]
EVERY_FEATURE = """{{ bos_token }}{% set seen = namespace(count=0) %}
  {% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {{ message.reasoning_content }}|{{ message.thinking }}
  {% endfor %}
{{ seen.count }} {{ tools | tojson(indent=1) }} {{ documents is none }} {{ strftime_now("%Y") | length }} {{ mood }}
{{ eos_token }}
"""


def render(source, messages=HELLO, **arguments):
    return ChatTemplate(source, {"bos_token": "<s>"}, "the test").render(messages, **arguments)


def test_json_keeps_its_order_and_its_characters():
    assert render("{{ bos_token }}{{ tools[0].function | tojson }}", tools=TOOLS) == (
        '<s>{"name": "größe", "parameters": {"z": "<b>", "a": 1}}'
    )


def test_null_content_stays_only_for_a_template_that_asks_for_it():
    message = [{"role": "assistant", "content": None}]
    assert render("[{{ messages[0].content }}]", message) == "[]"
    assert render("{% for message in messages %}{{ message['content'] is none }}{% endfor %}", message) == "True"


def test_an_argument_that_is_never_read_is_named_once(caplog):
    shared = ChatTemplate("{{ enable_thinking }}", {}, "the test", tool_source="{{ tool_style }}")
    for _ in range(2):
        shared.render(HELLO, enable_thinking=True, tool_style=1, thinking=True)
    assert caplog.messages == ["The chat template never reads 'thinking', so that argument changes nothing."]


def test_a_flood_of_unread_arguments_fills_neither_memory_nor_the_log(caplog):
    render("", **{f"{number}{'x' * 1000}": 0 for number in range(2 * template.MAX_WARNINGS)})
    assert len(caplog.messages) == template.MAX_WARNINGS
    assert max(map(len, caplog.messages)) < 200
    assert "No more" in caplog.messages[-1]


def test_threads_get_their_own_answers():
    shared = ChatTemplate("{{ number }}", {}, "the test")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: shared.render(HELLO, number=n), range(200))) == list(map(str, range(200)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must alternate"),
        ("\n{% for %}", "failed: line 2"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ lipsum.__globals__.os }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ messages[0].role * 10000000 }}", "characters of output"),
        ("{{ messages[0].role | center(10 ** 11) }}", "MiB of memory"),
    ],
)
def test_bad_templates_are_named(source, message):
    with pytest.raises(TomlmError, match=message):
        render(source)


@pytest.mark.parametrize(
    "endless",
    [
        "{{ 9 ** (messages | length * 9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_an_endless_rendering_is_cut_off_and_the_next_one_works(endless, monkeypatch):
    monkeypatch.setattr(template, "MAX_CPU_SECONDS", 0.3)
    hostile = ChatTemplate("{% if spin %}" + endless + "{% endif %}fine", {}, "the test")
    with pytest.raises(TomlmError, match="processor time"):
        hostile.render(HELLO, spin=True)
    assert hostile.render(HELLO) == "fine"


@pytest.mark.parametrize(
    "messages", [[], "Hello", ["Hello"], [{"content": "Hello"}], [{"role": "user", "content": {1}}]]
)
def test_bad_messages_are_refused(messages):
    with pytest.raises(TomlmError, match=r"[Mm]essage"):
        render("", messages)


@pytest.mark.reference
@pytest.mark.parametrize(
    "source",
    [CHATML, EVERY_FEATURE, [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": CHATML}]],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_rendering_equals_transformers(tmp_path, source, tools):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(write_tokenizer(tmp_path, source))
    expected = theirs.apply_chat_template(HISTORY, tools=tools, add_generation_prompt=True, tokenize=False, mood="calm")
    assert TextAssets.read(tmp_path).chat_template.render(HISTORY, tools, mood="calm") == expected
