import json
import shutil

import pytest

from tests.support_text import BOS, EOS, byte_tokenizer, write_tokenizer
from tomlm import TomlmError
from tomlm.loading import hub
from tomlm.options import RequestOptions
from tomlm.runtime.request import Sampling
from tomlm.text.assets import TextAssets
from tomlm.text.defaults import GenerationDefaults

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_template_file_outranks_the_config_and_may_be_absent(tmp_path):
    assert TextAssets.read(write_tokenizer(tmp_path, chat_template=None)).chat_template is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "from json"}')
    assert TextAssets.read(tmp_path).chat_template.render(HELLO) == "from json"
    write_tokenizer(tmp_path, chat_template="from the config")
    (tmp_path / "chat_template.jinja").write_text("from {{ bos_token }}\r\njinja\r\n", encoding="utf-16")
    assert TextAssets.read(tmp_path).chat_template.render(HELLO) == "from <s>\njinja"


def test_stop_ids_join_the_tokenizers_and_the_generation_configs(tmp_path):
    (write_tokenizer(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    assert TextAssets.read(tmp_path).stop_ids == {1, 2, EOS}


def test_truncation_and_padding_saved_with_a_tokenizer_are_turned_off(tmp_path):
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert TextAssets.read(tmp_path).tokenizer.encode("abcd") == [97, 98, 99, 100]


def test_a_vocabulary_and_merges_make_a_tokenizer(tmp_path, caplog):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")
    (tmp_path / "added_tokens.json").write_text('{"</s>": 6, "<s>": 5}')
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<s>", "eos_token": "</s>"}')
    assets = TextAssets.read(tmp_path)
    assert assets.tokenizer.encode("ab ab</s>") == [5, 3, 4, 6]
    assert assets.tokenizer.decode([5, 3, 4, 6]) == "ab ab"
    assert assets.stop_ids == {6}
    assert "standard byte-level rule" in caplog.text


def test_a_tokenizer_in_another_format_is_named(tmp_path, caplog):
    (tmp_path / "vocab.json").write_text("{}")
    assert TextAssets.read(tmp_path).tokenizer is None
    assert "has vocab.json but no tokenizer.json" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "", "is empty"),
        ("tokenizer.json", '{"version": "1.0", "model', "truncated"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        ("tokenizer.json", '{"model": 3}', "do not make a tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [1]}', "do not make a tokenizer"),
        ("tokenizer_config.json", '{"chat_template": 3}', "chat_template must be text"),
        ("generation_config.json", '{"top_p": 7}', "bad value for top_p"),
        pytest.param("chat_template.jinja", "a" * 2**21, "larger than the limit", id="huge"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (write_tokenizer(tmp_path) / name).write_text(content)
    with pytest.raises(TomlmError, match=message):
        TextAssets.read(tmp_path)


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    (tmp_path / "private.txt").write_text("private")
    (write_tokenizer(tmp_path / "model") / "chat_template.jinja").symlink_to(tmp_path / "private.txt")
    with pytest.raises(TomlmError, match="leads outside"):
        TextAssets.read(tmp_path / "model")


@pytest.mark.parametrize(
    ("stated", "asked", "expected"),
    [
        ({}, {}, Sampling(temperature=0)),
        ({}, {"top_k": 5}, Sampling(top_k=5)),
        ({"temperature": 0.6}, {"temperature": None}, Sampling(temperature=0)),
        ({"do_sample": True, "temperature": 0.6, "top_k": -1}, {}, Sampling(temperature=0.6)),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 0, "seed": 3}, Sampling(temperature=0, top_p=0.9, seed=3)),
    ],
)
def test_options_override_the_checkpoints_defaults(stated, asked, expected):
    assert GenerationDefaults(**stated).sampling(RequestOptions(**asked)) == expected


def test_defaults_that_cannot_be_honoured_are_named(tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4, "typical_p": 1.0, "top_k": null}')
    TextAssets.read(tmp_path)
    assert "sets num_beams, which" in caplog.text


def test_a_tokenizer_adds_its_bos_only_when_asked(tmp_path):
    tokenizer = TextAssets.read(write_tokenizer(tmp_path, add_bos=True)).tokenizer
    assert (tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)) == ([BOS, 97], [97])
    with pytest.raises(TomlmError, match="not valid Unicode"):
        tokenizer.encode("a\udce9")


TEXT = "  Héllo,  wörld!\n\tIt's 12345 o'clock 🙂 <|endoftext|> 漢字   "


@pytest.mark.reference
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]
)
def test_real_tokenizers_equal_transformers(name):
    from transformers import AutoTokenizer

    theirs, ours = AutoTokenizer.from_pretrained(name), TextAssets.read(hub.fetch(name, weights=False))
    ids = theirs.encode(TEXT)
    assert ours.tokenizer.encode(TEXT) == ids
    assert ours.tokenizer.size == len(theirs)
    assert ours.stop_ids == {theirs.eos_token_id}
    spelt = [ours.tokenizer.token_bytes(id).decode(errors="replace") for id in range(len(theirs))]
    assert spelt == theirs.backend_tokenizer.decode_batch([[id] for id in range(len(theirs))], False)
    if theirs.chat_template:
        assert ours.chat_template.render(HELLO) == theirs.apply_chat_template(
            HELLO, add_generation_prompt=True, tokenize=False
        )


@pytest.mark.reference
def test_a_real_vocabulary_and_merges_equal_transformers(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    for name in ("vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    assert TextAssets.read(tmp_path).tokenizer.encode(TEXT) == AutoTokenizer.from_pretrained(
        "openai-community/gpt2"
    ).encode(TEXT)
