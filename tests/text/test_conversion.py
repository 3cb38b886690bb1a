"""Tokenizers that come in another library's file, against that library."""

import base64
import io
import json
import shutil
from importlib import resources

import pytest
import sentencepiece
import tiktoken

import tomlm
from tests.support import tiny_checkpoint
from tests.support_text import AWKWARD_TEXTS, CHATML
from tomlm import TomlmError
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.text.assets import TextAssets
from tomlm.text.detokenizer import Detokenizer
from tomlm.text.vocabularies import splitters

MISTRAL = resources.files("mistral_common") / "data"
LIKE_LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def train_sentencepiece(folder, vocab_size=420, byte_fallback=True, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*AWKWARD_TEXTS[:9], "< >"] * 3),
        model_writer=model,
        **{"vocab_size": vocab_size, "hard_vocab_limit": False, "byte_fallback": byte_fallback} | settings,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_tiktoken(path, ranks):
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()))


def streamed(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


@pytest.mark.parametrize(
    "settings",
    [
        LIKE_LLAMA,
        LIKE_LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<div", "\n", "\n\n", "▁▁"]},
        LIKE_LLAMA | {"user_defined_symbols": ["x86"], "byte_fallback": False},
        {"model_type": "unigram"},
    ],
)
def test_sentencepiece_ids(tmp_path, settings):
    reference = train_sentencepiece(tmp_path, **settings)
    tokenizer = TextAssets.read(tmp_path).tokenizer
    assert [tokenizer.encode(text) for text in AWKWARD_TEXTS] == reference.encode(AWKWARD_TEXTS, add_bos=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_a_published_sentencepiece_model(tmp_path, name):
    reference = sentencepiece.SentencePieceProcessor(str(shutil.copy(MISTRAL / name, tmp_path / "tokenizer.model")))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    text = TextAssets.read(tmp_path)
    assert text.stop_ids == {reference.eos_id()}
    for each in (*AWKWARD_TEXTS, "see [REFERENCE_DOC_1]here"):
        ids = text.tokenizer.encode(each, add_special_tokens=False)
        assert ids == reference.encode(each)
        assert text.tokenizer.decode(ids) == streamed(text.tokenizer, ids).removeprefix(" ") == reference.decode(ids)


@pytest.mark.full
def test_a_published_tekken_file(tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    reference = Tekkenizer.from_file(shutil.copy(MISTRAL / "tekken_240911.json", tmp_path / "tekken.json"))
    text = TextAssets.read(tmp_path)
    assert (text.stop_ids, text.tokenizer.size) == ({reference.eos_id}, reference.n_words)
    assert text.tokenizer.encode("[INST]") == [reference.bos_id, reference.get_special_token("[INST]")]
    for each in AWKWARD_TEXTS:
        ids = text.tokenizer.encode(each)
        assert ids == reference.encode(each, bos=True, eos=False)
        assert streamed(text.tokenizer, ids) == each


@pytest.mark.parametrize("name", ["tiktoken.model", "tokenizer.model", "any.tiktoken"])
def test_tiktoken_ids_with_a_gap_before_an_added_token(tmp_path, name):
    words = [b"ll", b"He", b"llo", b"  ", b"    ", b"aa", b"aaa", b"12", b"123", b"1234", b" wor", "中文".encode()]
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
    write_tiktoken(tmp_path / name, ranks)
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]"}
    config["added_tokens_decoder"] = {"280": {"content": "[EOS]", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (pattern,) = next(each.patterns for each in splitters() if "kimi-k2" in each.names)
    reference = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"[EOS]": 280})
    text = TextAssets.read(tmp_path)
    assert text.stop_ids == {280}
    for each in AWKWARD_TEXTS:
        ids = text.tokenizer.encode(f"{each}[EOS]")
        assert ids == reference.encode(f"{each}[EOS]", allowed_special="all")
        assert streamed(text.tokenizer, ids) == each


@pytest.mark.parametrize(
    ("name", "data"), [("tokenizer.model", b"\x00junk"), ("tokenizer.model", b"QQ== 5\n"), ("tekken.json", b"[]")]
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(TomlmError, match=name):
        TextAssets.read(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken"])
def test_grammars_and_artifacts_work(tmp_path, kind):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    config = {"chat_template": CHATML}
    if kind == "sentencepiece":
        train_sentencepiece(folder, vocab_size=200, byte_fallback=False, **LIKE_LLAMA)
    else:
        write_tiktoken(folder / "tiktoken.model", {bytes([byte]): byte for byte in range(250)})
        config |= {"eos_token": "<|im_end|>", "added_tokens_decoder": {"253": {"content": "<|im_end|>"}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    save_artifact(folder, tmp_path / "artifact", LoadOptions.parse(), lambda *_: None)
    replies = []
    for name in (folder, tmp_path / "artifact"):
        with tomlm.load(name, kv_memory="4MiB") as model:
            replies.append(model.chat([{"role": "user", "content": "Hello"}], max_new_tokens=20, regex="[a-e]{3} and"))
    assert replies[0].text[3:] == " and"
    assert (replies[0].prompt_ids, replies[0].token_ids) == (replies[1].prompt_ids, replies[1].token_ids)
