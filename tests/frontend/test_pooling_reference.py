"""Real and tiny checkpoints against sentence-transformers and transformers, in float32."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tomlm
from tests.support_pooling import LIMIT, ONE_PROGRAM, modules, pooling_golden, tiny_encoder, write_files
from tests.support_text import AWKWARD_TEXTS, write_tokenizer
from tomlm.loading.locating import locate

pytestmark = pytest.mark.reference

QUERY = "How many people live in Berlin?"
LONG = "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres. " * 40
TEXTS = [QUERY, LONG, "A [MASK] is <pad> here.", *AWKWARD_TEXTS]
SHORT_TEXTS = ["A cat", "", "The Longest Text Of Them All, and then some more words", "mat [SEP] hat"]
PAIR_TEMPLATE = "{% for m in messages %}{{ {'query': 'Q', 'document': 'D', 'system': 'S'}[m.role] }}{{ m.content }}"
PAIR_TEMPLATE += "{% endfor %}<|im_end|>so?"


@pytest.fixture(scope="module")
def st():
    import sentence_transformers
    import torch

    torch.set_num_threads(1)  # Its spinning workers crawl on a busy machine.
    return sentence_transformers


def downloaded(name):
    """The folder with only the files that tomlm fetches, so that the reference reads the same ones."""
    return str(locate(name, weights=True))


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", pytest.param("all-mpnet-base-v2", marks=pytest.mark.full)])
def test_vectors_equal_sentence_transformers(st, name):
    folder = downloaded(f"sentence-transformers/{name}")
    with tomlm.load(folder) as model:
        ours = model.embed(TEXTS, crop_prompt=True)
    np.testing.assert_allclose(ours, st.SentenceTransformer(folder).encode(TEXTS, batch_size=1), atol=1e-4, rtol=0)


@pytest.mark.full
def test_scores_equal_a_cross_encoders(st):
    folder = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")
    theirs, documents = st.CrossEncoder(folder), [text for text in TEXTS if text]
    with tomlm.load(folder) as model:
        for query, some in ((QUERY, documents), (LONG, [LONG[:1500], LONG + "More."])):
            expected = theirs.predict([(query, each) for each in some], batch_size=1)
            np.testing.assert_allclose(model.rerank(query, some, crop_prompt=True), expected, atol=1e-4, rtol=0)


@pytest.mark.full
def test_probabilities_equal_the_transformers_pipeline(st):
    import transformers

    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["I loved it.", "It was neither good nor bad.", *TEXTS]
    theirs = transformers.pipeline("text-classification", folder, top_k=None, truncation=True)(texts)
    expected = [pytest.approx({each["label"]: each["score"] for each in labels}, abs=1e-4) for labels in theirs]
    with tomlm.load(folder) as model:
        assert model.classify(texts, crop_prompt=True) == expected


@pytest.mark.full
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_and_setting_of_a_saved_model_is_followed(st, tmp_path, include_prompt):
    import torch
    from sentence_transformers.sentence_transformer import modules as kinds

    torch.manual_seed(0)
    chain = [
        kinds.Transformer(str(tiny_encoder("bert"))),
        kinds.Pooling(64, kinds.Pooling.POOLING_MODES, include_prompt),
        kinds.Dense(6 * 64, 24, use_residual=True),
        kinds.LayerNorm(24),
        kinds.Dense(24, 16, bias=False, activation_function=torch.nn.Identity()),
        kinds.Normalize(),
    ]
    st.SentenceTransformer(modules=chain, prompts={"query": "Q: ", "d": "D: "}, default_prompt_name="d").save(
        str(tmp_path), create_model_card=False
    )
    write_files(tmp_path, {"sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True}})
    theirs = st.SentenceTransformer(str(tmp_path))
    with tomlm.load(tmp_path, **ONE_PROGRAM) as model:
        for options in ({}, {"prompt_name": "query"}, {"prompt": ""}):
            ours = model.embed(SHORT_TEXTS, crop_prompt=True, **options)
            np.testing.assert_allclose(ours, theirs.encode(SHORT_TEXTS, **options), atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("name", "mode"), [("qwen3", "lasttoken"), ("gemma3_text", "mean")])
def test_a_decoder_embeds_as_its_files_say(st, tmp_path, name, mode):
    folder = write_tokenizer(pooling_golden(name).write_checkpoint(tmp_path), add_bos=True)
    files = {
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode": mode},
        "sentence_bert_config.json": {"max_seq_length": LIMIT},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "pad_token": "<|endoftext|>"},
        "config_sentence_transformers.json": {"prompts": {"query": "Find: "}},
    }
    theirs = st.SentenceTransformer(str(write_files(folder, files)))
    with tomlm.load(folder, **ONE_PROGRAM) as model:
        ours = model.embed(SHORT_TEXTS, prompt_name="query", crop_prompt=True)
    np.testing.assert_allclose(ours, theirs.encode(SHORT_TEXTS, prompt_name="query", batch_size=1), atol=1e-5)


@pytest.mark.full
def test_a_language_model_reranks_through_its_chat_template(st, tmp_path):
    from sentence_transformers.cross_encoder import modules as kinds

    from tests.support import tiny_checkpoint

    base = write_tokenizer(shutil.copytree(tiny_checkpoint("qwen3"), tmp_path / "base"), PAIR_TEMPLATE)
    transformer = kinds.Transformer(str(base), transformer_task="text-generation", max_seq_length=LIMIT)
    transformer.tokenizer.pad_token = "<|endoftext|>"
    saved = st.CrossEncoder(modules=[transformer, kinds.LogitScore(ord("y"), ord("n"))])
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    expected = st.CrossEncoder(str(tmp_path / "saved")).predict(
        [("why", text) for text in SHORT_TEXTS], prompt="Judge", batch_size=1
    )
    with tomlm.load(tmp_path / "saved", **ONE_PROGRAM) as model:
        ours = model.rerank("why", SHORT_TEXTS, prompt="Judge", crop_prompt=True)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.full
def test_the_example_retrieves_reranks_and_answers(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["retrieval.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "retrieval.py"))
    best, _, _, *answer = capsys.readouterr().out.splitlines()
    assert "Marta Lind" in best
    assert "Marta Lind" in " ".join(answer)
