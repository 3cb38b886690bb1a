import fnmatch
import shutil

import numpy as np
import pytest
import safetensors.numpy

import tomlm
from tests.support import GOLDENS, tiny_checkpoint
from tomlm.compiler.spec.reader import shipped_specs

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]

PROMPT = [*b"Adapters change what comes next."]
LEFT_OUT = {
    # A map with `per` takes no adapter.
    "gemma3n_text": r".*altup_unembed_projections.*",
    "deepseek_v4": r".*o_a_proj",
    # The checkpoint calls this one `attn`, and its three siblings by the names that transformers has for them.
    "inkling2_loop_text": r".*q_message_gate.*",
    # PEFT gives each use of these shared layers an update of its own, where tomlm takes one for all.
    "zamba": r".*shared_transf.*",
    "zamba2": r".*shared_transf.*",
    # transformers reads these modules' weights and never calls them, so PEFT neither applies nor trains their updates.
    "jamba": r".*dt_proj",
    "longcat_flash": r".*router\.classifier",
}


def save_with_peft(base, folder, **config):
    """PEFT's log-probs for the prompt, with and without the adapter."""
    import peft
    import torch

    from tomlm.authoring import reference

    def logprobs(model):
        with torch.no_grad():
            rows = model.eval()(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
        return rows[range(len(PROMPT) - 1), PROMPT[1:]].numpy()

    torch.manual_seed(0)
    model = reference.load(base)
    plain = logprobs(model)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, init_lora_weights=False, **config)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return logprobs(adapted), plain


def ours(base, folder, **options):
    with tomlm.load(base, kv_memory="4MiB", **options) as model:
        (completion,) = model.generate([PROMPT], max_new_tokens=0, logprobs=True, adapter=folder)
    return np.array(completion.prompt_logprobs)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 12}, "alpha_pattern": {r"layers\.1\..*q_proj": 32}}),
        ("phi3", {"target_modules": "all-linear"}),
        ("gpt_neox", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("deepseek_v32", {"target_modules": ["kv_b_proj"]}),  # Its equations multiply by it as a bare weight.
        ("gpt_oss", {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
        ("qwen3_next", {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    ],
)
def test_logprobs_equal_pefts(tmp_path, name, config):
    expected, plain = save_with_peft(tiny_checkpoint(name), tmp_path, **config)
    assert np.abs(expected - plain).max() > 0.05
    np.testing.assert_allclose(ours(tiny_checkpoint(name), tmp_path), expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in shipped_specs() if (GOLDENS / f"{name}.json").exists()])
def test_all_linear_on_every_spec_that_peft_can_adapt(tmp_path, name):
    base = tiny_checkpoint(name)
    try:
        expected, plain = save_with_peft(
            base, tmp_path, target_modules="all-linear", exclude_modules=LEFT_OUT.get(name)
        )
    except (tomlm.TomlmError, ValueError, AttributeError, ImportError) as error:  # transformers or PEFT cannot run it.
        pytest.skip(str(error))
    assert np.abs(expected - plain).max() > 0.05
    np.testing.assert_allclose(ours(base, tmp_path), expected, atol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32"])
def test_the_experts_and_the_latents_updates_are_sharded(tmp_path, name):
    expected, _ = save_with_peft(tiny_checkpoint(name), tmp_path, target_modules="all-linear")
    np.testing.assert_allclose(ours(tiny_checkpoint(name), tmp_path, tp=2, ep=2), expected, atol=1e-4)


@pytest.mark.full
def test_an_adapter_with_a_module_for_each_expert_equals_its_merge(tmp_path):
    """PEFT wrote these before transformers stacked its experts. A request with no adapter is left alone."""
    base, merged = tiny_checkpoint("mixtral"), shutil.copytree(tiny_checkpoint("mixtral"), tmp_path / "merged")
    weights, factors, random = safetensors.numpy.load_file(base / "model.safetensors"), {}, np.random.default_rng(0)
    for name in fnmatch.filter(weights, "*.experts.[1-5].w[12].weight"):
        outputs, inputs = weights[name].shape
        down, up = (random.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, inputs), (outputs, 2)))
        weights[name] = weights[name] + up @ down
        factors |= {name.replace("weight", "lora_A.weight"): down, name.replace("weight", "lora_B.weight"): up}
    safetensors.numpy.save_file(weights, merged / "model.safetensors")
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    with tomlm.load(base, kv_memory="4MiB") as model:
        plain, adapted, after = (
            model.generate([PROMPT], max_new_tokens=0, logprobs=True, adapter=adapter)[0].prompt_logprobs
            for adapter in (None, tmp_path, None)
        )
    assert np.abs(np.subtract(adapted, plain)).max() > 0.05
    np.testing.assert_allclose(adapted, ours(merged, None), atol=1e-4)
    np.testing.assert_allclose(after, plain, atol=1e-5)


def test_an_adapter_on_a_quantised_base(tmp_path):
    """Rounding the base to int8 moves the log-probs a little; leaving the adapter out would move them a lot."""
    expected, plain = save_with_peft(tiny_checkpoint("llama"), tmp_path, target_modules="all-linear")
    error = np.abs(ours(tiny_checkpoint("llama"), tmp_path, quantize="int8") - expected).mean()
    assert 0 < error < 0.1 * np.abs(expected - plain).mean()
