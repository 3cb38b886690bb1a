import json

import pytest

from tests.chat.families import OBJECT, TEMPLATES, THINK, template
from tomlm.chat.chat_format import read_shipped_formats
from tomlm.chat.parser import ReplyParser, gather
from tomlm.chat.style import ChatStyle
from tomlm.core.errors import TomlmError
from tomlm.text.template import ChatTemplate

TYPES = {"city": "string", "code": "string", "days": "integer", "metric": "boolean", "area": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ARGUMENTS = [
    {"city": 'L\'Haÿ ("old"), {x}]', "code": "12", "days": 2, "metric": True},
    {"city": "Rome", "area": {"near": ["a:b"], "km": 1.5}},
]
USER = {"role": "user", "content": "Hi"}
BRACKETS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TWO_ROLES = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


def style_of(source, chat_format=None):
    return ChatStyle(ChatTemplate(source, {}, "the test"), chat_format)


def said(role, content):
    return {"role": role, "content": content}


def loop(*arguments, content=None):
    calls = [
        {"id": f"call_{n}", "function": {"name": "weather", "arguments": each}} for n, each in enumerate(arguments)
    ]
    results = [said("tool", f"R{n}") | {"tool_call_id": call["id"]} for n, call in enumerate(calls)]
    return [USER, said("assistant", content) | {"tool_calls": calls}, *results]


def read_back(form, reply):
    for parts in ([reply], reply):
        parser = ReplyParser(form, {"weather": PARAMETERS})
        pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
        reasoning, content, calls = gather(pieces)
        yield reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_familys_template_gets_the_format_that_reads_its_turn_back(name):
    style = style_of(TEMPLATES[name])
    assert style.name == name
    turn = loop(*ARGUMENTS, content="Wait.")[1] | {"reasoning_content": "Hm."}
    reply = style.render([USER, turn], TOOLS, False).partition("[assistant]")[2].removesuffix("<|im_end|>")
    assert list(read_back(style.form, reply)) == [("Hm.", "Wait.", [("weather", each) for each in ARGUMENTS])] * 2


def test_calls_that_a_template_cannot_show_are_written_in_the_formats_own_pattern():
    shared = ChatTemplate(BRACKETS, {}, "the test")
    for name in read_shipped_formats():
        style = ChatStyle(shared, name)
        for arguments in ARGUMENTS:
            reply = style.render(loop(arguments), TOOLS).partition("[assistant]")[2].partition("[user]")[0]
            assert list(read_back(style.form, reply)) == [("", "", [("weather", arguments)])] * 2, name


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (BRACKETS, "plain"),
        (BRACKETS + "<think>", "think"),
        ('{{ "<tool_call>{\\"name\\": N, \\"arguments\\": A}" if tools }}' + BRACKETS, "qwen"),
        (template(THINK, f"<call>{OBJECT}</call>") + '{# <tool_call> "arguments": #}', "think"),
        (template("", '<call>{"name": "{{ n }}", "parameters": {{ a | tojson }}}</call>'), "plain"),
        (template("", '{"name": "{{ n }}", "parameters": {{ a | tojson }}}'), "llama3"),
    ],
    ids=["no tools", "reasoning alone", "escaped quotes", "misleading markers", "markup left over", "bare"],
)
def test_markers_decide_only_where_no_call_is_rendered(source, name):
    assert style_of(source).name == name


def test_a_tool_loop_fits_a_template_with_two_roles():
    text = style_of(TWO_ROLES).render([said("system", "Be brief."), *loop("{}", '{"days": 1}')], TOOLS)
    question, reply = text.split("[assistant]")
    assert question.startswith("[user]Be brief.\n\nYou can call these functions:")
    assert json.dumps(PARAMETERS) in question
    assert reply == (
        '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"days": 1}}\n</tool_call>'
        "[user]<tool_response>\nR0\n</tool_response>\n\n<tool_response>\nR1\n</tool_response>"
    )


def test_an_unknown_form_of_call_is_replaced_by_the_plain_one_throughout():
    style = style_of(template("", "CALLING {{ n }} {{ a }}"))
    text = style.render(loop("{}"), TOOLS)
    assert (text.count("<tool_call>"), "CALLING" in text, "Tools:" in text) == (2, False, False)
    assert "CALLING" in style.keeping_tools().render(loop("{}"), TOOLS)


def only(condition):
    return "{% for m in messages %}{% if " + condition + " %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"


@pytest.mark.parametrize(
    ("source", "roles", "text"),
    [
        (only("m.role != 'developer'"), "developer user", "[system]0[user]1"),
        (BRACKETS + "{# developer #}", "developer user", "[developer]0[user]1"),
        (only("m.role != 'system'"), "system user", "[user]0\n\n1"),
        (only("m.role != 'system' or loop.first"), "system developer user", "[system]0\n\n1[user]2"),
        (only("m.role != 'system' or loop.first"), "user assistant system user", "[user]0[assistant]1[user]2\n\n3"),
        (only("m.role != 'system' or messages[-1].role == 'user'"), "system user assistant",
         "[user]0\n\n1[assistant]2"),
        (only("m.role != 'system' or m == messages | selectattr('role', 'eq', 'system') | list | last"),
         "system system user", "[system]0\n\n1[user]2"),
        (only("m.role != 'system' or messages | length > 1"), "system", "[user]0"),
        (BRACKETS, "system", "[system]0"),
        (TWO_ROLES, "user user assistant assistant user", "[user]0\n\n1[assistant]2\n\n3[user]4"),
        (BRACKETS, "user user assistant assistant", "[user]0[user]1[assistant]2[assistant]3"),
        ("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}", "user", "0"),
    ],
)  # fmt: skip
def test_a_message_that_a_template_would_drop_is_shown(source, roles, text):
    assert style_of(source).render([said(role, str(n)) for n, role in enumerate(roles.split())]) == text


def test_an_unknown_role_that_a_template_would_drop_is_refused():
    with pytest.raises(TomlmError, match="leaves out the role 'narrator'"):
        style_of(only("m.role in ['user', 'assistant']")).render([USER, said("narrator", "Later")])


@pytest.mark.parametrize("text", ['{"a": 1,}', "[", '"x"'])
def test_malformed_arguments_are_shown_back_to_the_model(text):
    assert json.dumps({"malformed_arguments": text}) in style_of(TEMPLATES["qwen"]).render(loop(text))


def test_a_template_that_shows_one_call_gets_a_turn_for_each():
    text = style_of(TEMPLATES["mistral_v13"].replace("in m.tool_calls", "in m.tool_calls[:1]")).render(loop("{}", "{}"))
    assert text.count("[assistant][TOOL_CALLS]weather[ARGS]{}<|im_end|>[tool]R") == 2


def test_a_user_message_joins_the_result_before_it_if_the_template_refuses_it_there():
    refusal = "{{ raise_exception('No') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}"
    style = style_of(TEMPLATES["mistral_v13"].replace("{{ m.content }}", "{{ m.content }}" + refusal))
    assert style.render([*loop("{}"), USER]).endswith("[tool]R0\n\nHi<|im_end|>[assistant]")


def test_calls_beside_content_are_shown_by_a_template_that_takes_one_or_the_other():
    style = style_of(TEMPLATES["mistral_v13"].replace("if m.tool_calls", "if m.tool_calls and not m.content"))
    assert "Wait.\n[TOOL_CALLS]weather[ARGS]{}" in style.render(loop("{}", content="Wait."))


@pytest.mark.parametrize(("name", "length"), [("mistral_v11", 9), ("kimi", len("functions.weather:0"))])
def test_a_call_and_its_result_get_the_id_that_the_template_needs(name, length):
    text = style_of(TEMPLATES[name].replace("{{ m.content }}", "{{ m.tool_call_id }}")).render(loop("{}"))
    id = text.partition("[tool]")[2].partition("<")[0]
    assert (len(id), text.count(id)) == (length, 2)


def test_a_tool_that_a_template_trips_on_is_still_offered():
    source = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ ':' + p.type + p.description }}"
        "{{ '=' + p.default if p.default is defined }}{{ raise_exception('No') if p.title }}{% endfor %}{% endfor %}"
    )
    style = style_of(source + BRACKETS, "qwen")

    def offered(schema):
        return style.render([USER], [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}])

    assert offered({"enum": ["C", None], "default": None}) == "f:string(default: null)[user]Hi"
    assert offered({"title": "A"}).startswith('[system]You can call these functions:\n{"name": "f"')
