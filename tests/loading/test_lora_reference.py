import numpy as np
import pytest

import tomlm
from tests.support import tiny_checkpoint

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]

PROMPT = [*b"Adapters change what comes next."]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


def save_with_peft(base, folder, **config):
    """PEFT's log-probs for the prompt, with and without the adapter."""
    import peft
    import torch
    import transformers

    def logprobs(model):
        with torch.no_grad():
            rows = model.eval()(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
        return rows[range(len(PROMPT) - 1), PROMPT[1:]].numpy()

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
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
        ("deepseek_v3", {"target_modules": LATENT}),
        ("gpt_oss", {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
        ("qwen3_next", {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    ],
)
def test_logprobs_equal_pefts(tmp_path, name, config):
    expected, plain = save_with_peft(tiny_checkpoint(name), tmp_path, **config)
    assert np.abs(expected - plain).max() > 0.05
    np.testing.assert_allclose(ours(tiny_checkpoint(name), tmp_path), expected, atol=1e-4)


def test_an_adapter_on_a_quantised_base(tmp_path):
    """Rounding the base to int8 moves the log-probs a little; leaving the adapter out would move them a lot."""
    expected, plain = save_with_peft(tiny_checkpoint("llama"), tmp_path, target_modules="all-linear")
    error = np.abs(ours(tiny_checkpoint("llama"), tmp_path, quantize="int8") - expected).mean()
    assert 0 < error < 0.1 * np.abs(expected - plain).mean()
