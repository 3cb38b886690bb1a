import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tomlm.authoring import Golden, patterns, record_golden
from tomlm.core.errors import TomlmError

LLAMA = Path(__file__).parents[1] / "goldens" / "llama.json"
BIGRAM = {"table": ((64, 64), 0.0, 1.0)}


def load_bigram(folder):
    table = load_file(folder / "model.safetensors")["table"]
    return lambda ids: table[ids]


def edited(tmp_path, **fields):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads(LLAMA.read_text()) | fields))
    return path


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 3), st.sampled_from(["w1", "02", "0"]))))
def test_patterns_expand_to_exactly_the_names_compressed(points):
    names = sorted(f"layers.{layer}.experts.{expert}.{leaf}" for layer, expert, leaf in points)
    assert sorted(name for pattern in patterns.compress(names) for name in patterns.expand(pattern)) == names


def test_a_grid_of_names_is_one_pattern():
    names = [f"layers.{layer}.experts.{expert}.w1" for layer in (1, 3) for expert in range(8)]
    assert patterns.compress(names) == ["layers.{1,3}.experts.{0..7}.w1"]


def test_a_golden_may_hold_whole_numbers(tmp_path):
    tensors = BIGRAM | {"experts": ((64, 3), 4), "primes": ((2,), [3, 2**61 - 1])}
    record_golden({}, tensors, load_bigram, reference="bigram").write(tmp_path / "golden.json")
    stored = load_file(Golden.read(tmp_path / "golden.json").write_checkpoint(tmp_path) / "model.safetensors")
    assert stored["primes"].tolist() == [3, 2**61 - 1]
    assert set(stored["experts"].flat) == {0, 1, 2, 3}
    assert all(len(set(row)) == 3 for row in stored["experts"])


def test_a_checkpoint_has_the_recorded_config_shapes_and_scales(tmp_path):
    golden = Golden.read(LLAMA)
    golden.write_checkpoint(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert json.loads((tmp_path / "config.json").read_text()) == golden.config
    shape, _, scale = golden.tensors["lm_head.weight"]
    assert tensors["lm_head.weight"].shape == shape
    assert tensors["lm_head.weight"].std() == pytest.approx(scale, rel=0.05)
    assert not np.array_equal(*(tensors[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1)))


def test_a_golden_is_recorded_from_any_function(tmp_path):
    golden = record_golden({"vocab_size": 64}, BIGRAM, load_bigram, reference="a bigram table")
    golden.write(tmp_path / "bigram.json")
    assert Golden.read(tmp_path / "bigram.json") == golden

    table = load_file(golden.write_checkpoint(tmp_path) / "model.safetensors")["table"]
    logprobs = table - np.log(np.exp(table).sum(-1, keepdims=True))
    ids = np.array(golden.prompt_ids + golden.greedy_ids)
    np.testing.assert_allclose(golden.prompt_logprobs + golden.greedy_logprobs, logprobs[ids[:-1], ids[1:]], atol=1e-4)
    assert golden.greedy_ids == tuple(table[ids[len(golden.prompt_ids) - 1 : -1]].argmax(-1))


@pytest.mark.parametrize(
    ("distort", "reason"),
    [
        (lambda logits: logits * 1e-4, "nearly a tie"),
        (lambda logits: logits + 100 * (np.arange(64) == 7), "repeated itself"),
        (lambda logits: logits * (1 + len(logits) / 10), "later tokens changed"),
        (lambda logits: logits * np.nan, "not finite"),
        (lambda logits: logits[-1], r"must return \(2, vocabulary size\)"),
    ],
)
def test_an_untrustworthy_reference_is_refused(distort, reason):
    noise = np.random.RandomState(0).standard_normal((100, 64))
    with pytest.raises(TomlmError, match=reason):
        record_golden({}, BIGRAM, lambda folder: lambda ids: distort(noise[: len(ids)]), reference="noise")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 2}, "not a golden of format 1"),
        ({"seed": 12345}, "do not match its checksum"),
        ({"greedy_logprobs": [-1.0]}, "needs one log-prob"),
        ({"tensors": {"w": [[-1], 0, 1]}}, "tensors.w"),
        ({"tensors": {"w": [[100_000, 100_000], 0, 1]}}, "at most 20,000,000 parameters"),
        ({"tensors": {"w.{0..999999}": [[1], 0, 1]}}, "names over 10,000 tensors"),
    ],
)
def test_a_damaged_golden_is_refused(tmp_path, fields, message):
    with pytest.raises(TomlmError, match=message):
        Golden.read(edited(tmp_path, **fields)).write_checkpoint(tmp_path)
