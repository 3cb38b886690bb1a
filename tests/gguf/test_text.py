"""A GGUF file's tokenizer, chat template and stop ids."""

import json
import unicodedata
from importlib import resources

import pytest
import sentencepiece
from gguf import TokenType

from tests.gguf import files, llama_cpp
from tests.support_text import AWKWARD_TEXTS, BOS, EOS, SPECIAL_IDS, tiny_text_checkpoint
from tomlm import TomlmError
from tomlm.compiler.source import Source
from tomlm.text.assets import TextAssets
from tomlm.text.tokenizer import BYTE_OF_LETTER
from tomlm.text.vocabularies import merges_by_priority, splitters

MISTRAL = resources.files("mistral_common") / "data"
TEXTS = [*AWKWARD_TEXTS, "a<|im_end|> b <|im_end|>\n<think>c<|im_end|><|im_end|>", "<|im_end|"]
MARKERS = {"<|im_end|>": TokenType.CONTROL, "<think>": TokenType.USER_DEFINED}


def read(folder, **changes):
    changes = {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return TextAssets.read(files.write_case(folder / "model.gguf", changes=changes))


def test_the_template_the_stop_ids_and_the_sampling_defaults_come_from_the_file(tmp_path):
    text = read(tmp_path, add_bos_token=True, bos_token_id=BOS, **{"general.sampling.temp": 0.6})
    assert text.chat_template.render([{"role": "user", "content": "Hi"}]).startswith("<|im_start|>user\nHi<|im_end|>")
    assert text.tokenizer.encode("Hi<|im_end|>") == [BOS, *b"Hi", EOS]
    assert text.stop_ids == {EOS, SPECIAL_IDS["<|endoftext|>"]}
    assert (text.defaults.do_sample, text.defaults.temperature) == (True, 0.6)


def test_padding_is_no_token_and_the_end_of_a_message_need_not_end_the_reply(tmp_path):
    tokens = ["a", "<|end|>", "<|return|>", "[PAD3]"]
    text = read(tmp_path, tokens=tokens, token_type=[1, 3, 3, 5], eos_token_id=2)
    assert (text.tokenizer.size, text.stop_ids) == (3, {2})
    assert read(tmp_path, tokens=tokens[:2], token_type=[1, 3], eos_token_id=None).stop_ids == {1}


def test_the_same_tokenizer_in_a_folder_has_the_same_identity(tmp_path):
    """That lets one be the other's draft model."""
    folder = tiny_text_checkpoint()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {token: id for token, id in tokenizer["model"]["vocab"].items() if id < 248}
    kinds = [TokenType.NORMAL] * 248 + [TokenType.CONTROL] * 8
    path = files.write_case(tmp_path / "model.gguf", changes={"tokenizer.ggml.token_type": list(map(int, kinds))})
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert Source.of(path).tokenizer_identity() == Source({}, tmp_path).tokenizer_identity()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"model": "rwkv"}, "tokenizer of the kind 'rwkv'"),
        ({"token_type": [1]}, "lists differ in length"),
        ({"merges": ["no such"]}, "faulty tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_refused_with_the_way_round(tmp_path, changes, message):
    with pytest.raises(TomlmError, match=f"{message}.*--tokenizer"):
        read(tmp_path, **changes)


def assert_ids_equal_llama_cpps(path, vocabulary, kinds, texts, **other):
    vocabulary |= {"tokens": [*vocabulary["tokens"], *MARKERS], "token_type": [*map(int, [*kinds, *MARKERS.values()])]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    files.write(path, "llama", files.contents("llama")[1] | metadata | other, {})
    tokenizer = TextAssets.read(path).tokenizer
    assert {text: tokenizer.encode(text) for text in texts} == dict(
        zip(texts, llama_cpp.tokenize(path, texts), strict=True)
    )


@pytest.fixture(scope="module")
def byte_level():
    """A vocabulary with many merges that span what some pre-tokenizers cut."""
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    pieces = [bytes([byte]) for byte in range(256)]
    for text in TEXTS:
        pieces += [text.encode()[start : start + size] for size in (2, 3, 4) for start in range(len(text.encode()))]
    tokens = list(dict.fromkeys("".join(letters[byte] for byte in piece) for piece in pieces))
    merges = merges_by_priority({token: -id for id, token in enumerate(tokens)})
    return {"model": "gpt2", "tokens": tokens, "merges": [" ".join(pair) for pair in merges], "bos_token_id": 0}


@pytest.mark.full
@llama_cpp.needed
@pytest.mark.parametrize("name", [name for each in splitters() for name in each.names if name != "cl100k_base"])
def test_byte_level_ids_equal_llama_cpps(tmp_path, byte_level, name):
    kinds = [TokenType.NORMAL] * len(byte_level["tokens"])
    patterns = "".join(next(each.patterns for each in splitters() if name in each.names))
    texts = TEXTS
    # In these two, llama.cpp departs from the model's own pattern, and we do not.
    if r"\p{Lu}\p{Lt}" in patterns:
        texts = [text for text in texts if not any(unicodedata.category(letter) == "Mn" for letter in text)]
    if r"\p{S}" in patterns:
        texts = [text.replace("~", "") for text in texts]
    assert_ids_equal_llama_cpps(tmp_path / "model.gguf", byte_level | {"pre": name}, kinds, texts)


@pytest.mark.full
@llama_cpp.needed
@pytest.mark.parametrize(("name", "space_first"), [("Mistral", True), ("Phi-3 Mini", True), ("Gemma", False)])
def test_sentencepiece_ids_equal_llama_cpps(tmp_path, name, space_first):
    model = sentencepiece.SentencePieceProcessor(str(MISTRAL / "tokenizer.model.v1"))
    ids = range(len(model))
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    kinds += [TokenType.NORMAL] * (len(ids) - len(kinds)) + [TokenType.CONTROL]
    vocabulary = {"model": "llama", "tokens": [*map(model.id_to_piece, ids), "<|endoftext|>"]}
    vocabulary |= {"scores": [*map(model.get_score, ids), 0.0, 0.0, 0.0], "add_space_prefix": space_first}
    assert_ids_equal_llama_cpps(tmp_path / "model.gguf", vocabulary, kinds, TEXTS, **{"general.name": name})
