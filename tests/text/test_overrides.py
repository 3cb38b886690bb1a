"""Settings that lie outside tokenizer.json and generation_config.json."""

import json
import logging
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests.support import golden, tiny_checkpoint
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.text.assets import TextAssets

PIECES = ["<unk>", "<s>", "</s>", "▁", "H", "\n", "<|endoftext|>", "<x>", "Ġ", "1"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GPT2 = {"tokenizer_class": "GPT2TokenizerFast"}


def write(folder, layout, settings, config):
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(PIECES)}, []))
    if layout == "spaces":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    else:
        digits = [pre_tokenizers.Digits()] if layout == "digits" else []
        backend.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.add_special_tokens(["</s>", "<x>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return folder


def listing(**flags):
    return {"added_tokens_decoder": {"7": {"content": "<x>", **flags}}}


CASES = [
    ("spaces", LLAMA | {"legacy": False}, {}, "H</s>\nH", "▁ H </s> \n H"),
    ("spaces", LLAMA, {}, " H</s>H", "▁ H </s> H"),
    ("spaces", LLAMA | {"legacy": True}, {}, "H</s>\nH", "▁ H </s> ▁ \n H"),
    ("spaces", LLAMA | {"add_prefix_space": False}, {}, "H H", "H ▁ H"),
    ("spaces", LLAMA | {"legacy": False}, {"model_type": "phi3"}, "H</s>H", "▁ H </s> ▁ H"),
    ("bytes", {}, {"model_type": "gpt2"}, "H<|endoftext|>", "H <|endoftext|>"),
    ("bytes", GPT2 | {"add_prefix_space": True}, {}, "H", "Ġ H"),
    ("bytes", GPT2 | listing(rstrip=True, special=True), {}, "H <x> H", "H Ġ <x> H"),
    ("bytes", GPT2 | {"split_special_tokens": True}, {}, "H<x>", "H"),
]


@pytest.mark.parametrize(("layout", "settings", "config", "text", "pieces"), CASES)
def test_settings_outside_the_tokenizers_file_choose_the_ids(tmp_path, layout, settings, config, text, pieces):
    tokenizer = TextAssets.read(write(tmp_path, layout, settings, config)).tokenizer
    assert [PIECES[id] for id in tokenizer.encode(text)] == pieces.split(" ")


@pytest.mark.reference
@pytest.mark.parametrize(("layout", "settings", "config", "text", "pieces"), CASES)
def test_those_ids_are_the_ones_of_transformers(tmp_path, layout, settings, config, text, pieces):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(write(tmp_path, layout, settings, config))
    assert [PIECES[id] for id in tokenizer.encode(text)] == pieces.split(" ")


@pytest.mark.parametrize("special", [False, True])
def test_the_config_says_which_tokens_are_special(tmp_path, special):
    tokenizer = TextAssets.read(write(tmp_path, "bytes", listing(special=special), {})).tokenizer
    assert (7 in tokenizer.special_ids, tokenizer.decode([7])) == (special, "" if special else "<x>")


def test_a_template_sees_the_default_tokens_of_the_tokenizers_class(tmp_path):
    text = TextAssets.read(write(tmp_path, "bytes", {"chat_template": "a{{ eos_token }}"}, {"model_type": "gpt2"}))
    assert (text.chat_template.render([{"role": "user", "content": ""}]), text.stop_ids) == ("a<|endoftext|>", {6})


def test_a_rule_that_transformers_drops_is_followed_and_named(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tomlm"):
        assert "Digits" in TextAssets.read(write(tmp_path, "digits", GPT2, {})).tokenizer.json
    assert "rules for Digits" in caplog.text


def test_generation_settings_in_the_config_apply_unless_there_is_a_generation_config(tmp_path):
    write(tmp_path, "bytes", {}, {"repetition_penalty": 1.3, "top_k": 2, "text_config": {"no_repeat_ngram_size": 3}})
    stated = TextAssets.read(tmp_path).defaults.model_dump(exclude_defaults=True)
    assert stated == {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3}
    (tmp_path / "generation_config.json").write_text("{}")
    assert TextAssets.read(tmp_path).defaults.repetition_penalty == 1


@pytest.mark.full
def test_an_artifact_keeps_what_the_config_implied(tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint(), tmp_path / "checkpoint")
    write(checkpoint, "spaces", LLAMA, golden("llama").config | {"repetition_penalty": 1.3})
    save_artifact(checkpoint, tmp_path / "artifact", LoadOptions.parse(max_step_tokens=16), lambda *progress: None)
    kept = TextAssets.read(tmp_path / "artifact")
    assert kept.defaults.repetition_penalty == 1.3
    assert [PIECES[id] for id in kept.tokenizer.encode("H</s>H")] == ["▁", "H", "</s>", "H"]
