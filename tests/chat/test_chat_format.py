import pytest

from tomlm.chat.chat_format import detect_format, read_format
from tomlm.core.errors import TomlmError

GOOD = 'format = 1\nmarkers = ["<c>"]\ncall = ["<c>{name}:{arguments}</c>"]\n'


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ('<tool_call>{"name": N, "arguments": A}</tool_call>', "qwen"),
        ('<tool_call><function=N><parameter=K> and "arguments": ', "qwen_xml"),
        ('<|start_header_id|>ipython<|end_header_id|> {"parameters": P}', "llama3"),
        ("<｜tool▁calls▁begin｜> ```json", "deepseek_v3"),
        ("<｜tool▁calls▁begin｜>", "deepseek_v3_1"),
        ("<|channel|>commentary<|message|><|call|>", "gpt_oss"),
        ("<tool_call>N<arg_key>K</arg_key>", None),
    ],
)
def test_a_template_gets_the_closest_format(template, name):
    assert detect_format(template) == name


def test_a_format_of_ones_own(tmp_path):
    (tmp_path / "mine.toml").write_text(GOOD, encoding="utf-16")
    assert read_format(str(tmp_path / "mine.toml")).markers == ("<c>",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("format = 1", "format = 2"), "format"),
        (GOOD + "paralel_calls = true", "'paralel_calls' is not supported"),
        (GOOD.replace("{name}", "N"), "one {name}"),
        (GOOD.replace("{arguments}", "{text}"), "one body"),
        (GOOD.replace("{name}:", "{name}"), "literal text"),
        (GOOD + "[", "Correct the TOML"),
    ],
)
def test_a_bad_format_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(TomlmError, match=f"mine.toml.*{message}"):
        read_format(str(tmp_path / "mine.toml"))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(TomlmError, match="Did you mean 'gpt_oss'"):
        read_format("gpt-oss")
