import json

import pytest

import tomlm
from tests.chat.families import TEMPLATES
from tests.serve.protocol.scripted import chat, prompt, scripted
from tests.support_text import CHATML, write_tokenizer
from tomlm.text.assets import TOOL_TEMPLATE, TextAssets

HI = [{"role": "user", "content": "Hi"}]
NOW = {"type": "function", "function": {"name": "now"}}
CALL = '<tool_call>\n{"name": "now", "arguments": {"zone": "Next: UTC"}}\n</tool_call>'


def test_model_chat_parses_its_reply_and_keeps_its_text():
    service = scripted('[THINK]Hm.[/THINK]Wait.<s>[TOOL_CALLS]now[ARGS]{"a": 1}', TEMPLATES["mistral_v13"])
    model = tomlm.Model(service.frontend)
    reply = model.chat(HI, tools=[NOW])
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.content, call.name, call.arguments) == ("Hm.", "Wait.", "now", {"a": 1})
    (unparsed,) = model.generate([HI])
    assert reply.text == unparsed.text == 'Hm.Wait.now{"a": 1}'
    assert reply.to_dict().keys() == unparsed.to_dict().keys()

    model.chat([*HI, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Noon"}], tools=[NOW])
    assert '[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]now[ARGS]{"a": 1}<|im_end|>[tool]Noon' in prompt(service)


def test_a_constraint_of_model_chat_holds_the_whole_text():
    reply = tomlm.Model(scripted(None, CHATML + "<think>").frontend).chat(HI, choices=["yes"], seed=0)
    assert (reply.text, reply.content, reply.reasoning) == ("yes", "yes", None)


def test_a_tool_loop_runs_on_a_template_with_no_tools():
    service = scripted(CALL, "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    message = chat(service, tools=[NOW])["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Noon"}
    chat(service, tools=[NOW], messages=[*HI, message, result])
    assert prompt(service).endswith(f"[user]Hi[assistant]{CALL}[user]<tool_response>\nNoon\n</tool_response>")


@pytest.mark.parametrize(
    ("script", "stop", "content", "stop_reason"),
    [
        ("<think>Next: add.</think>Four. Next: more", "Next:", "Four. ", "Next:"),
        ("<think>\nA\n\nB\n</think>\n\nFour.\n\nMore", "\n\n", "Four.", "\n\n"),
        (f"<think>A</think>{CALL}", "Next:", None, None),
        ("<think>A</think>Four.", "</think>", "", "</think>"),
        ("1 <tool 2", "<", "1 ", "<"),
        ("1 <", "<", "1 ", "<"),
    ],
)
def test_a_stop_string_counts_in_the_answer_alone_unless_it_names_a_tag(script, stop, content, stop_reason):
    choice = chat(scripted(script), tools=[NOW], stop=[stop])["choices"][0]
    assert (choice["message"]["content"], choice.get("stop_reason")) == (content, stop_reason)
    if content is None:
        assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"zone": "Next: UTC"}


def test_reasoning_that_a_continued_message_opened_is_not_content():
    messages = [*HI, {"role": "assistant", "content": "<think>Let me s"}]
    message = chat(scripted("ee.</think>Yes."), messages=messages, continue_final_message=True)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("ee.", "Yes.")


def test_a_file_replaces_every_template_of_a_checkpoint(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("tools")
    (tmp_path / "mine.jinja").write_text("{{ bos_token }}mine")
    assets = TextAssets.read(folder, chat_template=tmp_path / "mine.jinja")
    assert assets.chat_template.render(HI) == assets.chat_template.render(HI, [NOW]) == "<s>mine"
