import hashlib
import json

import pytest

from tomlm.chat.chat_format import read_format
from tomlm.core.errors import TomlmError

GOOD = 'format = 1\nmarkers = ["<c>"]\ncall = ["<c>{name}:{arguments}</c>"]\n'


def test_a_format_of_ones_own(tmp_path):
    (tmp_path / "mine.toml").write_text(GOOD, encoding="utf-16")
    assert read_format(str(tmp_path / "mine.toml")).markers == ("<c>",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("format = 1", "format = 3"), "format"),
        (GOOD + 'separator = ","', "separator needs format = 2"),
        ("format = 2", "call, reasoning or both"),
        ('format = 2\ncall = ["{name}({arguments})"]', "literal text"),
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


def test_the_released_formats_are_what_the_notes_of_older_jobs_hashed():
    names = ("deepseek_v3", "deepseek_v3_1", "gpt_oss", "llama3", "qwen", "qwen_xml")
    noted = json.dumps([read_format(name).model_dump(exclude_unset=True) for name in names])
    released = "a5cd6080fa79c58841c7d74c067173a3a228c71b1d3a375f18065afa32c0a217"
    assert hashlib.sha256(noted.encode()).hexdigest() == released
