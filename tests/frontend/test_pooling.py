"""`embed`, `rerank` and `classify` on tiny models. test_pooling_reference.py holds them to sentence-transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import expit
from typer.testing import CliRunner

import tomlm
from tests.support import tiny_checkpoint
from tests.support_pooling import (
    LIMIT,
    ONE_PROGRAM,
    VOCABULARY,
    modules,
    pooling_golden,
    tiny_embedder,
    tiny_embedder_folder,
    tiny_encoder,
    tiny_reranker,
    write_files,
)
from tests.support_text import tiny_model
from tomlm import TomlmError
from tomlm.cli import app
from tomlm.runtime.pooling import PoolInput

TEXTS = ["a cat sat", "on", "the longest text of them", "mat and hat"]
CLS, SEP = VOCABULARY.index("[CLS]"), VOCABULARY.index("[SEP]")


@pytest.fixture
def embedder():
    return tomlm.Model(tiny_embedder())


@pytest.fixture
def reranker():
    return tomlm.Model(tiny_reranker())


def ids_of(letters):
    return [VOCABULARY.index(letter) for letter in letters]


def test_texts_are_packed_with_no_padding_and_come_back_in_order(embedder):
    before = tiny_embedder().any_engine.stats()
    vectors = embedder.embed(TEXTS)
    after = tiny_embedder().any_engine.stats()
    assert (after.steps - before.steps, after.prompt_tokens - before.prompt_tokens) == (2, 9 + 4 + 22 + 11)
    assert (vectors.shape, vectors.dtype) == ((4, 64), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_allclose(list(threads.map(embedder.embed, TEXTS)), vectors, atol=1e-6)
    assert embedder.embed([]).shape == (0, 64)


def test_ids_prompts_and_dimensions(embedder):
    (expected,) = embedder.embed(["q: a b c d e"])
    np.testing.assert_array_equal(embedder.embed([CLS, *ids_of("q:abcde"), SEP]), expected)
    np.testing.assert_array_equal(embedder.embed("a b c d e", prompt_name="query"), expected)
    np.testing.assert_array_equal(embedder.embed("c d e", prompt="q: a b "), expected)
    short = embedder.embed("q: a b c d e", dimensions=5)
    np.testing.assert_allclose(short, expected[:5] / np.linalg.norm(expected[:5]), atol=1e-6)


def test_an_overlong_text_is_refused_unless_cropping_is_asked_for(embedder):
    fitting = "a " * (LIMIT - 2)
    for text in (fitting + "b", fitting + "b " * 10**6):
        with pytest.raises(TomlmError, match=f"{LIMIT} tokens, and input 1 is longer"):
            embedder.embed([fitting, text])
        np.testing.assert_array_equal(embedder.embed(text, crop_prompt=True), embedder.embed(fitting))


def test_a_pair_gets_token_types_and_loses_tokens_from_its_longer_text(reranker):
    pair = PoolInput([CLS, *ids_of("abc"), SEP, *ids_of("d" * 26), SEP], [0] * 5 + [1] * 27)
    ((logit,),) = tiny_reranker().any_engine.submit([pair]).result()
    assert reranker.rerank("a b c", ["d " * 40], crop_prompt=True, raw_scores=True).tolist() == [logit]
    assert reranker.rerank("a b c", ["d " * 26]) == pytest.approx([expit(logit)])
    assert reranker.classify([("a b c", "d " * 26)]) == [{"LABEL_0": pytest.approx(expit(logit))}]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([[]], {}, "Input 0 is empty"),
        ([[1, 999]], {}, "token id 999"),
        ([None], {}, "An input is a text"),
        (b"bytes", {}, "Give a text or a list"),
        (["\ud800"], {}, "not valid Unicode"),
        ([[1, 2]], {"prompt": "x"}, "no prompt can go before"),
        (["a"], {"prompt_name": "other"}, "Use one of: query, document"),
        (["a"], {"dimensions": 65}, "vectors have 64"),
        (["a"], {"dimension": 8}, "dimensions"),
    ],
)
def test_bad_input_is_refused(embedder, given, options, message):
    with pytest.raises(TomlmError, match=message):
        embedder.embed(given, **options)


def test_a_model_that_is_asked_for_another_task_says_what_it_can_do(embedder, reranker):
    schema = {"properties": {"ok": {"type": "boolean"}}}
    for ask in (
        lambda: embedder.generate("a"),
        lambda: embedder.chat([{"role": "user", "content": "a"}]),
        lambda: embedder.stream("a"),
        lambda: embedder.decide(schema, "a"),
        lambda: embedder.rerank("a", ["b"]),
        lambda: embedder.classify(["a"]),
    ):
        with pytest.raises(TomlmError, match=r"cannot \w+ \w+\. It can embed texts \(model\.embed"):
            ask()
    with pytest.raises(TomlmError, match=r"cannot embed texts\. It can rerank documents .* and classify texts"):
        reranker.embed(["a"])
    with pytest.raises(TomlmError, match=r"cannot embed texts\. It can generate text .* --task embed"):
        tiny_model().embed(["a"])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"task": "generate"}, "has no LM head"),
        ({}, {"task": "rerank"}, "no head that gives scores"),
        ({}, {"max_adapters": 1}, "no LoRA adapters"),
        ({}, {"kv_dtype": "int8"}, "no KV cache"),
        ({}, {"draft": "ngram"}, "Leave out draft"),
        ({"modules.json": modules("Pooling", "LSTM")}, {}, "lists Transformer, Pooling, LSTM"),
        ({"modules.json": {}}, {}, r"modules\.json"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, {}, "pooling mode 'median'"),
        ({"sentence_bert_config.json": {"config_args": {"hidden_act": "relu"}}}, {}, "sets config_args"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_load(files, options, message):
    with pytest.raises(TomlmError, match=message):
        tomlm.load(write_files(tiny_embedder_folder(), files), **options)


def decoder_with_modules(folder, name="llama"):
    files = {"modules.json": modules("Pooling"), "1_Pooling/config.json": {"pooling_mode": "lasttoken"}}
    return write_files(shutil.copytree(tiny_checkpoint(name), folder / name), files)


def test_a_language_model_with_a_modules_file_both_generates_and_embeds(tmp_path):
    folder, ids = decoder_with_modules(tmp_path), [7, 8, 9]
    with tomlm.load(folder, kv_memory="1MiB", kv_dtype="float32", dtype="float32") as model:
        (completion,) = model.generate(ids, max_new_tokens=1, temperature=0)
        head = load_file(folder / "model.safetensors")["lm_head.weight"].astype(np.float32)
        state = model.embed(ids)
        assert [int(np.argmax(head @ state))] == list(completion.token_ids)
        model.update_weights({"model.norm.weight": np.zeros_like(state)})
        assert not model.embed(ids).any()
        with pytest.raises(TomlmError, match=r"cannot rerank documents\. It can generate text .* and embed texts"):
            model.rerank("a", ["b"])
    with pytest.raises(TomlmError, match="closed"):
        model.embed(ids)


@pytest.mark.full
def test_a_decoder_does_what_its_files_allow_of_generating_and_embedding(tmp_path):
    folder = decoder_with_modules(tmp_path)
    with tomlm.load(write_files(folder, {"modules.json": modules("Pooling", "LSTM")})) as model:
        assert len(model.generate([7, 8, 9], max_new_tokens=1)) == 1
        with pytest.raises(TomlmError, match="lists Transformer, Pooling, LSTM"):
            model.embed([7, 8, 9])
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with tomlm.load(write_files(folder, {"modules.json": modules("Pooling")})) as model:
        assert model.embed([7, 8, 9]).any()
        with pytest.raises(TomlmError, match=r"cannot generate text\. It can embed"):
            model.generate([7, 8, 9])


def test_a_head_for_single_tokens_is_refused_and_not_dropped():
    with pytest.raises(TomlmError, match=r"BertForTokenClassification, whose head .* --task embed"):
        tomlm.load(tiny_encoder("bert", architectures=["BertForTokenClassification"]))


@pytest.mark.full
def test_a_closed_model_says_so():
    model = tomlm.load(tiny_embedder_folder())
    model.close()
    with pytest.raises(TomlmError, match="closed"):
        model.embed(TEXTS)


@pytest.mark.full
@pytest.mark.parametrize("relower", [False, True])
def test_an_artifact_keeps_the_pooler_the_prompts_and_the_limit(embedder, tmp_path, relower):
    arguments = ["compile", str(tiny_embedder_folder()), "-o", str(tmp_path / "a"), "--max-step-tokens", "8"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    texts, options = [*TEXTS, "a " * 99], {"prompt_name": "query", "crop_prompt": True}
    with tomlm.load(tmp_path / "a", relower=relower) as model:
        np.testing.assert_allclose(model.embed(texts, **options), embedder.embed(texts, **options), atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize(("options", "least"), [({"quantize": "int8"}, 0.999), ({"dtype": "bfloat16"}, 0.999)])
def test_narrower_weights_give_nearly_the_same_vectors(embedder, options, least):
    with tomlm.load(tiny_embedder_folder(), **ONE_PROGRAM, **options) as model:
        assert (model.embed(TEXTS) * embedder.embed(TEXTS)).sum(axis=1).min() > least


@pytest.mark.full
def test_tensors_that_are_named_as_in_the_first_bert_checkpoints_load():
    folder, golden = tiny_encoder("bert"), pooling_golden("bert")
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(renamed | {"cls.predictions.bias": np.zeros(256, np.float32)}, folder / "model.safetensors")
    with tomlm.load(folder) as model:
        np.testing.assert_allclose(model.embed(golden.input_ids[-1]), golden.pooled[-1], atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "gemma4_text", "deepseek_v3"])
def test_any_decoder_gives_the_logit_gap_that_it_generates_with(name, tmp_path):
    """Windows, recurrent state, shared keys and latents all work with a cache that lasts for one step."""
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / name)
    prompts = [list(range(10, 45)), [7, 8, 9]]
    with tomlm.load(folder, max_step_tokens=64, max_sequences=2) as model:
        done = model.generate([[*ids, last] for ids in prompts for last in (5, 6)], max_new_tokens=0, logprobs=True)
    expected = -np.diff(np.reshape([each.prompt_logprobs[-1] for each in done], (2, 2)))
    files = {
        "modules.json": modules("LogitScore"),
        "sentence_bert_config.json": {"transformer_task": "text-generation"},
        "1_LogitScore/config.json": {"true_token_id": 5, "false_token_id": 6},
    }
    with tomlm.load(write_files(folder, files), max_step_tokens=64, max_sequences=3) as model:
        scores = [list(each.values()) for each in model.classify(prompts, raw_scores=True)]
    np.testing.assert_allclose(scores, expected, atol=1e-3)
