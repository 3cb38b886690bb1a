"""Whole models answer a request with their GPU kernels' real PTX, executed on the CPU, and agree with plain XLA."""

import json

import numpy as np
import pytest

import tomlm
from tests.ptx import emulated
from tests.tools.gpu.programs import CONFIGS
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.checks.trials import BFLOAT16_STEP
from tomlm.core.kernels.cuda import targets
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.execute.placement import Placement

pytestmark = [pytest.mark.cuda, pytest.mark.full]

STEPS = 4
"""One step takes the prompt and gives a token, and three more decode."""


@pytest.fixture
def answer(monkeypatch):
    """Returns a function that runs one request as if the named card were here, and also gives the launches."""
    monkeypatch.setattr(first_use, "failures", lambda kernels, trials: {})  # Its child process would look for a card.
    monkeypatch.setattr(Placement, "free_bytes", lambda self: 2**32)

    def run(target, only, model, prompt, **options):
        card = TARGETS[target].card
        monkeypatch.setattr(targets, "local_card", lambda: card)
        monkeypatch.setenv("TOMLM_KERNELS", only)
        limits = {"kv_memory": "16MiB", "max_context": 256, "max_step_tokens": 128, "max_sequences": 1}
        with emulated(card) as gpu, tomlm.load(model, dtype="bfloat16", **limits, **options) as loaded:
            [completion] = loaded.generate(prompt, max_new_tokens=STEPS, temperature=0, logprobs=True)
        return completion, gpu.launches

    return run


def logprobs(completion):
    return np.array(completion.prompt_logprobs + completion.token_logprobs)


@pytest.mark.parametrize(
    ("target", "kernels"), [("h100", ["paged_attention"]), ("rtx4090", ["paged_attention", "merge_splits"])]
)
def test_real_weights_give_the_same_tokens(answer, target, kernels):
    model, layers = "HuggingFaceTB/SmolLM2-135M-Instruct", 30
    # In transformers, each token of this answer leads the next best by 2 or more, so that rounding cannot flip one.
    text = (
        "Marie lives in Lyon and works as a baker. Every Friday she takes the early train to visit her brother, who "
        "teaches history at a school in the capital of France. Where does Marie live?"
    )
    prompt = [{"role": "user", "content": text}]
    ours, launches = answer(target, "", model, prompt)
    twins, no_launches = answer(target, "xla", model, prompt)

    assert launches == dict.fromkeys(kernels, layers * STEPS)
    assert not no_launches
    assert len(ours.prompt_ids) > 64, "the prompt must cross a page's edge"
    assert ours.token_ids == twins.token_ids
    assert ours.text == "Marie lives in Lyon"
    # This model's logits reach about 32, and are made from bfloat16 activations.
    np.testing.assert_allclose(logprobs(ours), logprobs(twins), rtol=0, atol=32 * BFLOAT16_STEP)


@pytest.mark.parametrize("target", ["h100", "rtx4090"])
def test_a_tiny_int4_mixture_of_experts_gives_the_same_tokens(answer, tmp_path, target):
    config = json.loads((CONFIGS / "gpt-oss-20b/config.json").read_text())
    del config["quantization_config"]
    layers = 2
    config |= {"num_hidden_layers": layers, "vocab_size": 256, "hidden_size": 128, "intermediate_size": 64}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 40}
    # Every expert is active, so that rounding cannot flip a routing decision.
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    prompt, options = [index * 37 % 256 for index in range(70)], {"random_weights": True, "quantize": "int4"}
    ours, launches = answer(target, "", tmp_path, prompt, **options)
    twins, no_launches = answer(target, "xla", tmp_path, prompt, **options)

    # A layer has two products around attention and two over its experts. The head also scores the prompt.
    matmuls = sum(count for name, count in launches.items() if name.startswith("matmul"))
    assert matmuls >= (4 * layers + 1) * STEPS
    assert launches["paged_attention"] == layers * STEPS
    assert not no_launches
    assert ours.token_ids == twins.token_ids
    # Logits of about 4 are made from bfloat16 activations.
    np.testing.assert_allclose(logprobs(ours), logprobs(twins), rtol=0, atol=8 * BFLOAT16_STEP)
    assert logprobs(twins).std() > 0.5
