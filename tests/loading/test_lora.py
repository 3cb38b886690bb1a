import json
import runpy
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tomlm
from tests.support import tiny_checkpoint, tiny_compiled
from tests.support_text import tiny_frontend, tiny_model, tiny_text_checkpoint
from tomlm.loading.lora import read_adapter

PROMPT = [*b"Adapters change what comes next."]
Q = "model.layers.0.self_attn.q_proj"


def write_adapter(folder, base, targets, rank=4, seed=0, extra=None, **config):
    """Returns each adapted tensor's update, before scaling."""
    random, tensors, updates = np.random.default_rng(seed), {}, {}
    for name, weight in load_file(base / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(targets)):
            down = random.normal(0, 0.1, (rank, weight.shape[1])).astype(np.float32)
            up = random.normal(0, 0.1, (weight.shape[0], rank)).astype(np.float32)
            tensors |= {
                f"base_model.model.{module}.lora_A.weight": down,
                f"base_model.model.{module}.lora_B.weight": up,
            }
            updates[name] = up @ down
    folder.mkdir(exist_ok=True)
    save_file(tensors | (extra or {}), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 8} | config))
    return updates


def logprobs(model, **options):
    return np.array(model.generate([PROMPT], max_new_tokens=0, logprobs=True, **options)[0].prompt_logprobs)


@pytest.fixture(scope="module")
def manifest():
    return tiny_frontend(max_adapters=2, adapter_rank=8).manifest


@pytest.fixture
def write(tmp_path):
    def write(targets=("q_proj",), **options):
        write_adapter(tmp_path, tiny_text_checkpoint(), targets, **options)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", ["q_proj", "v_proj"]), ("llama", ["k_proj"]), ("phi3", ["qkv_proj", "gate_up_proj"])],
)
def test_an_adapter_equals_the_merged_weights(tmp_path, name, targets):
    base, model = tiny_text_checkpoint(name), tiny_model(name, max_adapters=2, adapter_rank=8)
    config = json.loads((base / "config.json").read_text())
    assert config["num_attention_heads"] > config["num_key_value_heads"]
    updates = write_adapter(tmp_path / "adapter", base, targets)
    merged = shutil.copytree(base, tmp_path / "merged")
    weights = load_file(base / "model.safetensors")
    save_file(
        {name: weight + 2 * updates.get(name, 0) for name, weight in weights.items()}, merged / "model.safetensors"
    )
    with tomlm.load(merged, kv_memory="1MiB") as reference:
        expected = logprobs(reference)
    np.testing.assert_allclose(logprobs(model, adapter=tmp_path / "adapter"), expected, atol=1e-4)
    assert np.abs(logprobs(model) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("config", "first", "others"),
    [
        ({}, 2, 2),
        ({"use_rslora": True}, 4, 4),
        ({"alpha_pattern": {r"0\.self_attn.q_proj": 2, "^q_proj": 1}}, 0.5, 2),
        ({"r": 2, "rank_pattern": {"q_proj": 4}, "use_dora": False, "from_a_later_peft": None}, 2, 2),
    ],
)
def test_the_scale(tmp_path, manifest, config, first, others):
    updates = write_adapter(tmp_path, tiny_text_checkpoint(), ["q_proj"], **config)
    factors = read_adapter(tmp_path, manifest).factors
    assert len(factors) == len(updates) > 1
    for site, (down, up) in factors.items():
        (module,) = (module for module in manifest.adapter_sites[site].modules if f"{module}.weight" in updates)
        np.testing.assert_allclose(
            up @ down, (first if module == Q else others) * updates[f"{module}.weight"], atol=1e-6
        )


def test_the_digest_follows_the_content(write, manifest):
    digests = [read_adapter(write(**options), manifest).digest for options in ({}, {}, {"seed": 1}, {"lora_alpha": 4})]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_bfloat16_factors_and_the_right_identity_are_taken(write, manifest):
    folder = write(base_model_identity=manifest.identity.weights)
    exact, path = read_adapter(folder, manifest), folder / "adapter_model.safetensors"
    save_file({name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in load_file(path).items()}, path)
    for site, (down, _) in read_adapter(folder, manifest).factors.items():
        np.testing.assert_allclose(down, exact.factors[site][0], rtol=2**-8)


def pair(module, down, up):
    names = (f"base_model.model.{module}.lora_{side}.weight" for side in "AB")
    return dict(zip(names, (np.float32(down), np.float32(up)), strict=True))


@pytest.mark.parametrize(
    ("name", "prefix"), [("exaone", "model"), ("sarvam_moe", "model"), ("gemma3", "model.language_model")]
)
def test_modules_are_found_by_pefts_names_where_the_checkpoint_has_others(tmp_path, name, prefix):
    manifest, random = tiny_compiled(name).manifest, np.random.default_rng(0)
    tensors, updates = {}, {}
    for role in "qv":
        site = manifest.adapter_sites[f"layers.1.attention.{role}"]
        down, up = random.normal(size=(1, site.inputs)), random.normal(size=(site.outputs, 1))
        tensors |= pair(f"{prefix}.layers.1.self_attn.{role}_proj", down, up)
        updates[f"layers.1.attention.{role}"] = up @ down
    write_adapter(tmp_path, tiny_checkpoint(name), [], rank=1, extra=tensors, lora_alpha=1)
    factors = read_adapter(tmp_path, manifest).factors
    assert factors.keys() == updates.keys()
    for site, (down, up) in factors.items():
        np.testing.assert_allclose(up @ down, updates[site], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": {"base_model.model.lm_head.weight": np.ones((2, 2), np.float32)}}, r"lm_head\.weight"),
        ({"modules_to_save": ["lm_head"]}, r'modules_to_save = \["lm_head"\]'),
        ({"targets": []}, "adapts no module"),
        ({"extra": pair("model.layers.99.self_attn.q_proj", [[1]], [[1]])}, "layers.99.*takes no adapter"),
    ],
)
def test_nothing_in_an_adapter_is_dropped(write, manifest, options, message):
    with pytest.raises(tomlm.TomlmError, match=message):
        read_adapter(write(**options), manifest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora = true"),
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"bias": "all"}, 'bias = "all"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"from_a_later_peft": 1}, "from_a_later_peft"),
        ({"r": 10**9}, "r = 1000000000"),
        ({"alpha_pattern": {"(": 1}}, "the pattern"),
        ({"base_model_identity": "0123"}, "base with identity 0123"),
        ({"rank": 16}, "adapter_rank=16"),
        ({"r": 2}, "where rank 2 on this model needs"),
        ({"extra": pair(Q, np.ones((4, 3)), np.ones((5, 4)))}, r"shapes \(4, 3\) and \(5, 4\)"),
        ({"extra": pair(Q, [[np.nan]], [[1]])}, "NaN"),
        ({"extra": {"x.lora_A.weight": np.ones(1, np.float32)}}, "only one of lora_A and lora_B"),
    ],
)
def test_options_and_misfits_are_refused_by_name(write, manifest, options, message):
    with pytest.raises(tomlm.TomlmError, match=message):
        read_adapter(write(**options), manifest)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda path: path.rename(path.with_suffix(".bin")), "can run code"),
        (lambda path: path.unlink() or path.symlink_to(tiny_checkpoint("llama") / "config.json"), "leads outside"),
        (lambda path: path.with_name("adapter_config.json").unlink(), "has no adapter_config.json"),
    ],
)
def test_bad_files_are_named(write, manifest, spoil, message):
    folder = write()
    spoil(folder / "adapter_model.safetensors")
    with pytest.raises(tomlm.TomlmError, match=message):
        read_adapter(folder, manifest)


def test_the_example(write, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tiny_text_checkpoint()), str(write(["o_proj"], lora_alpha=64))])
    runpy.run_path("examples/lora.py")
    base, adapted = (line.split(": ", 1)[1] for line in capsys.readouterr().out.splitlines())
    assert base != adapted
