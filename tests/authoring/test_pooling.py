"""The goldens of models that embed or score, and the tools that record and verify them."""

import pytest

from tests.support_pooling import POOLING_GOLDENS, pooling_golden, tiny_embedder_folder
from tomlm.authoring import GoldenMismatch, check_golden
from tomlm.authoring.golden import read_golden
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec

NAMES = sorted(path.stem for path in POOLING_GOLDENS.glob("*.json"))
QUICK = ("bert.reranker", "mpnet", "modernbert", "qwen3")
"""Between them, these use every key that only encoders and classifiers do."""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in NAMES]
)
def test_a_spec_matches_its_golden(name):
    check_golden(pooling_golden(name))


@pytest.mark.parametrize("name", NAMES)
def test_a_golden_reaches_its_spec_which_knows_all_its_keys(name):
    config = pooling_golden(name).config
    bound = bind(find_spec(config), config)
    assert name.partition(".")[0] in [link.name for link in bound.scope.spec.chain]
    assert bound.unread_keys == []


def test_check_and_explain_take_an_encoder(spec_command):
    golden = POOLING_GOLDENS / "mpnet.json"
    assert spec_command("check", "mpnet", golden).out.strip() == "mpnet: no problems."
    assert "mask=full" in spec_command("explain", golden).out


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("modernbert", 'attention.window = "=local_attention // 2 if is_local else null"'),
        ("mpnet", "attention.distance_bias.max_distance = 100"),
        ("roberta", 'model.padding_id = "=null"'),
    ],
)
def test_a_golden_catches_a_mistake(tmp_path, name, mistake):
    (tmp_path / "mistaken.toml").write_text(f'extends = "{name}"\n{mistake}\n')
    with pytest.raises(GoldenMismatch, match="results are off"):
        check_golden(pooling_golden(name), tmp_path / "mistaken.toml")


@pytest.mark.reference
@pytest.mark.full
def test_record_and_verify_take_an_encoder(spec_command, tmp_path):
    path = tmp_path / "new.json"
    assert spec_command("record", path, "--from", POOLING_GOLDENS / "distilbert.json").status == 0
    assert read_golden(path).checksum == pooling_golden("distilbert").checksum
    assert spec_command("verify", path).status == 0
    assert "against sentence-transformers" in spec_command("verify", tiny_embedder_folder()).out

    (tmp_path / "wrong.toml").write_text('extends = "distilbert"\nffn.activation = "relu"\n')
    ended = spec_command("verify", path, "--spec", tmp_path / "wrong.toml")
    assert (ended.status, "First divergence: layers.0.ffn" in ended.out) == (1, True)
