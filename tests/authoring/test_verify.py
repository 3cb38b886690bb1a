import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import GOLDENS, golden, tiny_checkpoint
from tomlm.authoring import Golden
from tomlm.authoring.equations import out_of_reach
from tomlm.authoring.verify import Agreement
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.reader import read_spec, shipped_specs

reference = pytest.mark.reference
IN_LAYER = '[[layers]]\nwhen = "=layer == {}"\n'


@pytest.fixture
def no_torch(monkeypatch):
    import tomlm.authoring

    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("reference", "divergence", "remake"):
        monkeypatch.delitem(sys.modules, f"tomlm.authoring.{name}", raising=False)
        monkeypatch.delattr(tomlm.authoring, name, raising=False)


def test_agreement_worked_by_hand():
    expected, actual = np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.25, 0.75], [0.9, 0.1]])
    agreement = Agreement.of(expected, actual, gaps=[0.1, -0.3])
    assert agreement == Agreement(gap=0.3, kl=pytest.approx(0.25 * np.log(4 / 3)), same_choice=1, positions=2)


def test_a_golden_is_verified_without_torch(spec_command, no_torch):
    ended = spec_command("verify", GOLDENS / "llama.json")
    assert ended.status == 0
    assert "It matches transformers" in ended.out
    Path("wrong.toml").write_text('extends = "llama"\nposition.pairing = "neighbours"\n')
    ended = spec_command("verify", GOLDENS / "llama.json", "--spec", "wrong.toml")
    assert ended.status == 1
    assert "The first is that of the token at position 2." in ended.out


def test_without_torch_the_cache_is_still_compared(spec_command, no_torch):
    ended = spec_command("verify", tiny_checkpoint("llama"))
    assert float(ended.out.partition("gap ")[2].partition(",")[0]) < 1e-4
    assert "32 of 32 positions" in ended.out
    assert ended.status == 2
    assert "pip install 'tomlm[reference]'" in ended.err


@reference
@pytest.mark.parametrize(
    ("name", "mistake", "stage", "position"),
    [
        ("llama", "model.embedding_scale = 2.0", "embedding", 0),
        ("llama", IN_LAYER.format(1) + 'ffn.activation = "gelu"', "layers.1.ffn", 0),
        ("llama", "model.logit_scale = 1.1", "head", None),
        ("gpt_oss", IN_LAYER.format(2) + "attention.window = 9", "layers.2.attention", 8),
        ("llama", 'attention.query_scale = "where(position >= 13, 0, 1)"', "layers.0.attention", 13),
        ("gpt_neox", 'position.pairing = "neighbours"', "layers.0.attention+ffn", 1),
    ],
)
def test_verify_names_the_first_sublayer_that_diverges(spec_command, name, mistake, stage, position):
    Path("wrong.toml").write_text(f'extends = "{name}"\n{mistake}\n')
    ended = spec_command("verify", tiny_checkpoint(name), "--spec", "wrong.toml")
    assert ended.status == 1
    assert "The limit is 0.001. For scale, rounding alone" in ended.out
    assert ended.out.partition("First divergence: ")[2].split()[0] == stage
    assert position is None or f"from position {position} on" in ended.out


@reference
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "mistake", "equation"),
    [
        ("mamba", 'block.mamba.dt = "sigmoid(linear(low, c, bias=true))"', "mamba.dt, from position 0"),
        ("diffllama", 'block.diff.a = "attend(q, k, v, d, window=9)"', "diff.a, from position 9"),
        ("gemma3n_text", 'block.body.mid = "h + attention(input) - laurel"', "body.mid, from position 0"),
    ],
)
def test_verify_names_the_first_equation_that_diverges(spec_command, name, mistake, equation):
    Path("wrong.toml").write_text(f'extends = "{name}"\n{mistake}\n')
    ended = spec_command("verify", tiny_checkpoint(name), "--spec", "wrong.toml")
    assert f"First equation that diverges: {equation} on." in ended.out


@reference
@pytest.mark.full
def test_verify_points_to_an_equation_that_lacks_its_last_step(spec_command):
    """The reference computes this very sum, and then divides it."""
    Path("wrong.toml").write_text('extends = "gemma3n_text"\nblock.body.mid = "h + attention(input) + laurel"\n')
    ended = spec_command("verify", tiny_checkpoint("gemma3n_text"), "--spec", "wrong.toml")
    assert "a last step may be missing from body.mid or" in ended.out


@reference
def test_a_window_that_the_prompt_cannot_reach_is_lowered_on_both_sides(spec_command):
    checkpoint = tiny_checkpoint("mistral", sliding_window=4096)
    assert spec_command("verify", checkpoint).status == 0
    Path("wrong.toml").write_text('extends = "mistral"\n[[layers]]\nwhen = true\nattention.window = "=null"\n')
    ended = spec_command("verify", checkpoint, "--spec", "wrong.toml")
    as_published, _, lowered = ended.out.partition("again with sliding_window = 8")
    assert "Both agree" in as_published
    assert "from position 8 on" in lowered
    assert ended.status == 1


@reference
@pytest.mark.full
def test_an_indexer_that_is_left_out_fails_once_the_selection_is_lowered(spec_command):
    checkpoint = tiny_checkpoint("deepseek_v32", index_topk=2048)
    Path("dense.toml").write_text('extends = "deepseek_v3"\nweights.ignore = ["*.indexer.*"]\n')
    ended = spec_command("verify", checkpoint, "--spec", "dense.toml")
    as_published, _, lowered = ended.out.partition("again with index_topk = 12")
    assert "Both agree" in as_published
    assert "from position 12 on" in lowered
    assert ended.status == 1


@reference
@pytest.mark.full
def test_keys_whose_scores_tie_are_chosen_alike_on_both_sides(spec_command):
    """In doge's first layer, a key's score depends on its token alone, and the prompt repeats some."""
    ended = spec_command("verify", tiny_checkpoint("doge", keep_window_size=8))
    assert (ended.status, ended.out.splitlines()[-1]) == (0, "Both agree to within 0.001.")
    assert "TOMLM_KERNELS" not in ended.err


@pytest.mark.full
def test_lengths_that_no_config_key_can_lower_are_found_in_the_plan():
    plan = bind(read_spec(shipped_specs()["deepseek_v4"]), {"index_topk": 12, "sliding_window": 8}).plan
    assert set(out_of_reach(plan, 92).values()) == {128}
    assert set(out_of_reach(plan, 48).values()) == {128, 12 * 4}
    assert out_of_reach(plan, 200) == {}


@reference
def test_tiny_shrinks_a_sparse_wrapper_and_writes_its_golden(spec_command):
    decoder = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    Path("config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": decoder}))
    ended = spec_command("verify", "--tiny", ".")
    assert ended.status == 0
    assert "Both agree to within 0.001." in ended.out
    assert (
        Golden.read("gemma3.json").config["text_config"]["layer_types"] == ["sliding_attention", "full_attention"] * 2
    )
    assert Path("gemma3.json").stat().st_size < 8_000


@reference
def test_recording_again_gives_the_same_golden(spec_command):
    stored = golden("qwen3_next")
    stored.model_copy(update={"checksum": "lost", "prompt_logprobs": (0.0,) * 60}).write("goldens/again.json")
    assert spec_command("record", "goldens").status == 0
    again = Golden.read("goldens/again.json")
    assert (again.checksum, again.greedy_ids) == (stored.checksum, stored.greedy_ids)
    np.testing.assert_allclose(again.prompt_logprobs, stored.prompt_logprobs, atol=1e-4)


@reference
@pytest.mark.full
def test_a_hybrid_whose_sizes_depend_on_each_other_is_recorded_from_its_model_type(spec_command):
    assert spec_command("record", "hybrid.json", "--from", "falcon_h1").status == 0
    assert spec_command("verify", "hybrid.json").status == 0


@reference
def test_a_variant_is_recorded_from_a_model_type(spec_command):
    switches = ["--set", "mlp_bias=true", "--set", "rope_parameters.rope_theta=500"]
    ended = spec_command("record", "biased.json", "--from", "llama", *switches, "--set", "atention_bias=true")
    assert ended.status == 0
    assert "Did you mean 'attention_bias'?" in " ".join(ended.err.split())
    variant = Golden.read("biased.json")
    assert variant.config["rope_parameters"]["rope_theta"] == 500
    assert "model.layers.{0..3}.mlp.up_proj.bias" in variant.tensors


@reference
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["config.json", "--from", "llama"], "will not be overwritten"),
        (["absent.json"], "add --from"),
        (["new.json", "--from", "hunyuan_v1_dense"], "may need a value for head_dim"),
        (["new.json", "--from", "lama"], "Did you mean 'llama'?"),
        (["new.json", "--from", "llama", "--set", "vocab_size=1000000"], "a golden at most 20,000,000"),
    ],
)
def test_record_refuses_bad_input(spec_command, arguments, message):
    Path("config.json").write_text("{}")
    ended = spec_command("record", *arguments)
    assert ended.status == 2
    assert message in ended.err
