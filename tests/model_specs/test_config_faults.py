"""Ways in which engines have misread a config, each tried on the shipped specs."""

import itertools
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

import tomlm
from tests.support import golden, tiny_checkpoint
from tomlm.authoring import GoldenMismatch, check_golden
from tomlm.authoring.golden import draw, save_checkpoint
from tomlm.compiler.layers.position import frequencies, rotate, rotation
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec


def layers(model_type, **config):
    config["model_type"] = model_type
    bound = bind(find_spec(config), config)
    assert bound.unread_keys == []
    return bound.plan.layers


def turn(layer, position):
    positions = jnp.array([position], jnp.int32)
    return rotation(*layer.rotations[0], positions, positions + 1)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 4}},
        {"rope_theta": 1e6, "rope_parameters": {"rope_type": "linear", "factor": 4}},
        {"rope_scaling": None, "rope_parameters": {"rope_theta": 1e6, "type": "linear", "factor": 4}},
        {"rope_parameters": {"full_attention": {"rope_theta": 1e6, "rope_type": "linear", "factor": 4}}},
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "olmo3"])
def test_every_spelling_of_rope_gives_the_same_frequencies(model_type, spelling):
    pattern = {} if model_type == "llama" else {"layer_types": ["full_attention"]}
    (layer,) = layers(model_type, num_hidden_layers=1, head_dim=4, **pattern, **spelling)
    np.testing.assert_allclose(frequencies(*layer.rotations[0]), [1 / 4, 1e-3 / 4], rtol=1e-6)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_an_unknown_kind_of_scaling_is_an_error(key):
    with pytest.raises(tomlm.TomlmError, match=r"not 'yarm'.*yarn"):
        layers("llama", rope_scaling={key: "yarm", "factor": 4})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 1.2773), ({"mscale": 1, "mscale_all_dim": 1}, 1.0), ({"attention_factor": 0.8, "mscale": 1}, 0.8)],
)
def test_yarn_multiplies_cos_and_sin(keys, expected):
    (layer,) = layers("llama", num_hidden_layers=1, rope_scaling={"type": "yarn", "factor": 16, **keys})
    np.testing.assert_allclose(np.hypot(*turn(layer, 7)), expected, atol=1e-4)


def test_yarn_truncates_its_ramp_unless_told_not_to():
    default, truncated, exact = (
        frequencies(*layers("llama", rope_scaling={"type": "yarn", "factor": 16, **keys})[0].rotations[0])
        for keys in ({}, {"truncate": True}, {"truncate": False})
    )
    assert default.tolist() == truncated.tolist() != exact.tolist()


def test_deepseek_also_sharpens_its_softmax():
    yarn = {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1}
    (layer,) = layers("deepseek_v3", num_hidden_layers=1, rope_scaling=yarn)
    assert layer.branches["attention"].score_scale * math.sqrt(128 + 64) == pytest.approx(1.874, abs=1e-3)


def wrapper_checkpoint(folder, level, tied, head):
    """Gemma 3 with the flag at one level only. `head` maps the embedding to the stored head, if there is one."""
    recipe = golden("gemma3")
    config, tensors = json.loads(json.dumps(recipe.config)), draw(recipe.tensors, recipe.seed)
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    (config if level == "outer" else config["text_config"])["tie_word_embeddings"] = tied
    (embedding,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    if head is not None:
        tensors["language_model.lm_head.weight"] = head(embedding)
    return save_checkpoint(folder, config, tensors)


@pytest.mark.parametrize("level", ["inner", "outer"])
class TestTiedHeads:
    @pytest.mark.parametrize("head", [None, np.copy])
    def test_a_tied_head_is_the_embedding(self, tmp_path, level, head):
        compiled = compile_model(wrapper_checkpoint(tmp_path, level, True, head))
        assert "head.matrix" not in compiled.manifest.weights

    def test_an_untied_head_must_be_stored(self, tmp_path, level):
        with pytest.raises(tomlm.TomlmError, match="lm_head"):
            compile_model(wrapper_checkpoint(tmp_path, level, False, None))

    @pytest.mark.parametrize("tied", [True, False])
    def test_a_stored_head_that_differs_is_kept(self, tmp_path, caplog, level, tied):
        compiled = compile_model(wrapper_checkpoint(tmp_path, level, tied, np.negative))
        assert "head.matrix" in compiled.manifest.weights
        assert ("the stored head differs" in caplog.text) == tied


def test_longrope_picks_its_factors_by_each_sequences_own_length():
    factors = {"short_factor": [1, 2], "long_factor": [4, 8], "attention_factor": 1}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    for context in (8, 64):
        (layer,) = layers("llama", num_hidden_layers=1, head_dim=4, max_position_embeddings=context, rope_scaling=rope)
        _, sin = rotation(*layer.rotations[0], jnp.array([5, 5, 5]), jnp.array([6, 8, 9]))
        short, long = (5 * np.array([1, 0.01]) / factors[name] for name in ("short_factor", "long_factor"))
        np.testing.assert_allclose(sin, np.sin([short, short, long]), atol=1e-6)


@pytest.mark.full
def test_decoding_across_the_original_length_equals_a_fresh_pass():
    factors = {"short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    greedy, prompt = {"temperature": 0, "ignore_eos": True, "logprobs": True}, [5, 9, 2, 7, 3, 8]
    with tomlm.load(tiny_checkpoint(rope_parameters=rope), max_step_tokens=16, max_sequences=2) as model:
        crossing, _ = model.generate([prompt, prompt * 5], max_new_tokens=6, **greedy)
        for count, logprob in enumerate(crossing.token_logprobs):
            (fresh,) = model.generate([prompt + crossing.token_ids[:count]], max_new_tokens=1, **greedy)
            assert fresh.token_ids == [crossing.token_ids[count]]
            assert fresh.token_logprobs == pytest.approx([logprob], abs=1e-4)


@pytest.mark.parametrize("use_sliding_window", [True, False])
def test_a_window_of_two_is_a_token_and_the_one_before(tmp_path, use_sliding_window):
    """With one layer, a changed token moves the output at just those positions that see it."""
    recipe = golden("qwen2")
    window = {"use_sliding_window": use_sliding_window, "sliding_window": 2, "max_window_layers": 0}
    config = recipe.config | window | {"num_hidden_layers": 1, "layer_types": None}
    tensors = draw(recipe.tensors, recipe.seed)
    first = {name: tensor for name, tensor in tensors.items() if ".layers." not in name or ".layers.0." in name}
    prompt, chunk, new = list(recipe.prompt_ids[:24]), 16, 4

    with tomlm.load(save_checkpoint(tmp_path, config, first), max_step_tokens=chunk, max_sequences=1) as model:

        def outputs(ids):
            (done,) = model.generate([ids], max_new_tokens=new, temperature=0, logit_bias={9: 100}, logprobs=True)
            assert done.token_ids == [9] * new
            return np.array(done.prompt_logprobs + done.token_logprobs)

        unchanged = outputs(prompt)
        for changed in (2, chunk - 1, len(prompt) - 1):  # Within a chunk, across two, and into decoding.
            moved = np.abs(outputs([*prompt[:changed], 3, *prompt[changed + 1 :]]) - unchanged)[changed:] > 1e-5
            assert moved.tolist() == [distance < 2 or not use_sliding_window for distance in range(moved.size)]


@pytest.mark.parametrize("cap", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_the_caps_are_low_enough_for_the_golden_to_need_them(cap):
    """So the golden's own test shows that prefill and decoding, in each layout, apply them."""
    recipe = golden("gemma2")
    with pytest.raises(GoldenMismatch):
        check_golden(recipe.model_copy(update={"config": recipe.config | {cap: None}}))


def test_a_sparse_text_config_takes_the_defaults_of_its_family():
    linear = {"rope_type": "linear", "factor": 8.0}
    published = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": linear,
        "sliding_window": 1024,
    }
    spelled_out = published | {
        "rope_scaling": None,
        "rope_parameters": {"full_attention": linear | {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}},
        "layer_types": ((["sliding_attention"] * 5 + ["full_attention"]) * 6)[:34],
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
    }
    sparse = layers("gemma3", text_config=published)
    assert sparse == layers("gemma3", text_config=spelled_out)
    pattern = itertools.cycle([(1024, 1e4, "default")] * 5 + [(None, 1e6, "linear")])
    found = [(layer.branches["attention"].window, layer.position.base, layer.position.scaling.type) for layer in sparse]
    assert found == list(itertools.islice(pattern, 34))


@pytest.mark.parametrize(("model_type", "partner"), [("llama", 2), ("cohere", 1)])
def test_the_spec_says_which_elements_turn_together(model_type, partner):
    (layer,) = layers(model_type, num_hidden_layers=1, head_dim=4)
    basis = jnp.eye(4)[None]
    query, keys = (rotate(basis, layer.position, turn(layer, position))[0] for position in (1, 0))
    expected = np.zeros(4)
    expected[[0, partner]] = math.cos(1), math.sin(1)
    np.testing.assert_allclose(keys @ query[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "switch", "named"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("apertus1p5_text", {"output_vocab_size": 128}, "output_vocab_size"),
    ],
)
def test_a_switch_that_cannot_be_honoured_is_refused_by_name(name, switch, named):
    with pytest.raises(tomlm.TomlmError, match=named):
        compile_model(tiny_checkpoint(name, **switch))


@pytest.mark.parametrize("name", ["gemma3", "mistral3.ministral3"])
@pytest.mark.parametrize(
    ("decoder", "head", "towers"),
    [("language_model.model.", "language_model.lm_head.", ""), ("model.language_model.", "lm_head.", "model.")],
)
def test_a_wrapper_reads_published_and_resaved_names(tmp_path, name, decoder, head, towers):
    def renamed(stored):
        for mark, prefix in (("lm_head.", head), ("language_model.", decoder)):
            if mark in stored:
                return prefix + stored.partition(mark)[2].removeprefix("model.")
        return towers + stored.removeprefix("model.")

    recipe = golden(name)
    tensors = {renamed(stored): tensor for stored, tensor in draw(recipe.tensors, recipe.seed).items()}
    compiled = compile_model(save_checkpoint(tmp_path, recipe.config, tensors))
    assert compiled.plan == compile_model(tiny_checkpoint(name)).plan


def test_dbrx_takes_the_rope_base_from_attn_config_as_published():
    recipe = golden("dbrx.flipped")
    published = {key: value for key, value in recipe.config.items() if not key.startswith("rope_")}
    assert layers(**published) == layers(**recipe.config)
    assert layers(**published)[0].position.base == published["attn_config"]["rope_theta"] == 500
    with pytest.raises(tomlm.TomlmError, match="different values of rope_theta"):
        layers(**published, rope_parameters={"rope_theta": 10_000.0})
