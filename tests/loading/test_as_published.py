"""Folders and configs as publishers and transformers leave them."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import golden, tiny_checkpoint
from tomlm import TomlmError
from tomlm.authoring import check_golden
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec, other_types, shipped_types
from tomlm.core.formats.opening import open_store


def bound(config):
    return bind(find_spec(config), config)


def assert_same_weights(folder, original):
    ours, expected = compile_model(folder), compile_model(original)
    for name in expected.manifest.weights:
        np.testing.assert_equal(*(jax.tree.leaves(model.read_weight(name)) for model in (ours, expected)))


def rewritten(name, folder, change):
    shutil.copytree(tiny_checkpoint(name), folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    save_file(dict(change(*each) for each in tensors.items()), folder / "model.safetensors")
    return folder


def test_the_single_file_outranks_leftover_shards(tmp_path, caplog):
    save_file({"w": np.zeros(1)}, tmp_path / "old.safetensors")
    save_file({"w": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "old.safetensors"}}')
    assert open_store(tmp_path).read("w") == 1
    assert "holds both" in caplog.text
    caplog.clear()
    (tmp_path / "old.safetensors").unlink()
    assert open_store(tmp_path).read("w") == 1
    assert not caplog.text


def test_a_config_may_name_its_weights(tmp_path):
    save_file({"w": np.zeros(1)}, tmp_path / "model.safetensors")
    save_file({"w": np.ones(1)}, tmp_path / "chosen.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "chosen.safetensors"}')
    assert open_store(tmp_path).read("w") == 1


@pytest.mark.parametrize(
    ("model", "old", "new"), [("qwen3_5_text", "model.", "model.language_model."), ("kimi_k25", "blocks.", "layers.")]
)
def test_tensors_are_found_as_published_and_as_transformers_saves_them(tmp_path, model, old, new):
    rewritten(model, tmp_path, lambda name, array: (name.replace(old, new), array))
    assert_same_weights(tmp_path, tiny_checkpoint(model))


def test_experts_are_read_either_way_round_where_the_spec_lists_both(tmp_path):
    def turn(name, array):
        return name, array.swapaxes(1, 2).copy() if ".experts." in name else array

    assert_same_weights(rewritten("qwen3_vl_moe", tmp_path, turn), tiny_checkpoint("qwen3_vl_moe"))


def test_a_wrappers_config_may_be_flat():
    config = golden("qwen2_vl").config
    flat = bound(config["text_config"] | {key: config[key] for key in config if key != "text_config"})
    assert (flat.plan.model_dump(), flat.unread_keys) == (bound(config).plan.model_dump(), [])


def test_a_known_model_runs_under_another_name(caplog):
    assert find_spec({"model_type": "kimi_k2"}).name == "deepseek_v3"
    assert not caplog.text
    assert find_spec({"model_type": "renamed", "architectures": ["Qwen3MoeForCausalLM"]}).name == "qwen3_moe"
    assert "architectures name that model" in caplog.text


def test_aliases_lead_to_specs_and_no_served_type_is_called_unserved():
    aliases = other_types()["aliases"]
    assert {alias: find_spec({"model_type": alias}).name for alias in aliases} == aliases
    listed = {*aliases, *(name for entry in other_types()["unserved"] for name in entry["model_types"])}
    assert listed.isdisjoint(shipped_types())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "llamo"}, "'llamo'. Draft one"),
        ({"model_type": "deepseek_ref", "architectures": ["DeepseekV3ForCausalLM"]}, "omits routed_scaling_factor"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "has an encoder"),
        ({"model_type": "new_vl", "text_config": {"model_type": "qwen2"}}, "'qwen2' serves its decoder"),
        ({"model_type": "llava", "text_config": {"model_type": "kimi_k3"}}, "'kimi_k3': it adds"),
    ],
)
def test_an_unserved_type_gets_a_true_reason(config, reason):
    with pytest.raises(TomlmError, match=reason):
        find_spec(config)


def test_generation_settings_in_a_config_are_not_called_unread():
    assert bound({"model_type": "llama", "repetition_penalty": 1.3, "do_sample": True, "top_k": 5}).unread_keys == []


def test_the_defaults_that_transformers_4_wrote_into_a_text_config_are_not_called_unread():
    defaults = {"num_beams": 1, "max_length": 20, "top_k": 50, "temperature": 1.0, "bad_words_ids": None}
    config = {"model_type": "idefics3", "text_config": {"model_type": "llama", "do_sample": False} | defaults}
    assert bound(config).unread_keys == []


@pytest.mark.reference
@pytest.mark.parametrize(
    "model_type",
    [
        name
        for name, path in shipped_types().items()
        if path.stem in ("llava", "llava_next", "qwen2_vl") and name != path.stem
    ],
)
def test_each_type_that_shares_a_wrapper_equals_transformers(model_type):
    from tomlm.authoring import reference, remake

    config = remake.starting_config(model_type)
    if model_type == "qwen2_5_vl":
        config["text_config"]["rope_parameters"]["mrope_section"] = [2, 3, 3]
    check_golden(reference.record(config))
