import json
from pathlib import Path

import jax.numpy as jnp
import pytest

from tests.support import GOLDENS, golden
from tomlm.authoring.golden import draw, save_checkpoint
from tomlm.compiler.pipeline import compile_model

GIB = 2**30


def explained(spec_command, config, *flags):
    Path("config.json").write_text(json.dumps(config))
    ended = spec_command("explain", ".", "--json", *flags)
    assert ended.status == 0, ended.err
    return json.loads(ended.out)


def test_deepseek_v3_from_its_config_alone(spec_command):
    config = {"model_type": "deepseek_v3", "dtype": "bfloat16"}
    report = explained(spec_command, config, "--kv-memory", "80GiB", "--context", "1024")
    assert report["kv_bytes_per_token"] == 61 * (512 + 64) * 2 == 70_272
    assert report["state_bytes_per_sequence"] == 0
    assert round(report["parameters"] / 1e9) == 671
    assert report["sequences"] == 80 * GIB // (1024 * 70_272)
    assert ["moe" in layer for layer in report["layers"]] == [False] * 3 + [True] * 58


def test_memory_holds_the_weights_too(spec_command):
    report = explained(spec_command, {"model_type": "gpt2"}, "--memory", "1GiB")
    assert report["parameters"] == 124_439_808
    assert report["weight_bytes"] == 4 * 124_439_808
    assert report["sequences"] == (GIB - 4 * 124_439_808) // (1024 * 12 * 2 * 768 * 4)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_rings_and_recurrent_state_do_not_grow_with_context(spec_command, name):
    recipe = golden(name)
    report = explained(spec_command, recipe.config)
    assert report["parameters"] == sum(tensor.size for tensor in draw(recipe.tensors, 0).values())
    assert report["kv_bytes_per_token"] == 2 * 2 * recipe.config["num_key_value_heads"] * recipe.config["head_dim"] * 4
    assert report["state_bytes_per_sequence"] > 0


def test_text_groups_layers_and_says_why_each_kernel(spec_command, monkeypatch):
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    monkeypatch.setenv("COLUMNS", "200")
    windowed, _, full = spec_command("explain", GOLDENS / "gpt_oss.json").out.partition("Layers 1,3")
    assert "Layers 0,2" in windowed
    assert "window=8" in windowed
    assert "window=" not in full
    assert "attention in decode: xla: TOMLM_KERNELS=xla is set" in full


def test_text_lists_the_files_of_the_spec_in_the_order_of_merging(spec_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    rows = spec_command("explain", GOLDENS / "qwen3.json").out.partition("\nModel")[0].splitlines()[1:]
    files = [f"{kind} {Path(path.strip()).stem}" for kind, path in (row.split(maxsplit=1) for row in rows)]
    assert files == ["spec llama", "part sliding_window", "spec qwen2", "part qk_norm", "spec qwen3"]


@pytest.mark.cuda
def test_a_target_adds_the_gpu_report(spec_command):
    report = explained(spec_command, golden("llama").config, "--target", "h100", "--kv-memory", "64MiB")
    assert report["target"]["decode"]["aliased_bytes"] >= report["target"]["decode"]["cache_bytes"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "1GiB", "--kv-memory", "1GiB"], "Give --memory"),
        (["--memory", "lots"], "--memory must be a size"),
        (["--context", "100000"], "past the model's 256"),
        (["--batch", "8"], "Add --target"),
        (["--draft", "ngram"], "takes no --draft"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(spec_command, flags, message):
    ended = spec_command("explain", GOLDENS / "llama.json", *flags)
    assert ended.status == 2
    assert message in ended.err


def test_a_packed_model_whose_config_has_no_dtype_is_taken_to_be_bfloat16(spec_command):
    gpt_oss_20b = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
    report = explained(spec_command, gpt_oss_20b | {"quantization_config": {"quant_method": "mxfp4"}})
    assert round(report["weight_bytes"] / 1e9, 1) == 13.8


def test_the_tensors_tell_the_dtype_that_a_config_leaves_out(spec_command):
    recipe = golden("llama")
    config = {key: value for key, value in recipe.config.items() if key != "dtype"}
    save_checkpoint(Path(), config, {name: each.astype(jnp.bfloat16) for name, each in draw(recipe.tensors, 0).items()})
    report = explained(spec_command, config)
    assert (report["dtype"], report["weight_bytes"]) == ("bfloat16", compile_model(Path()).manifest.weight_bytes)
