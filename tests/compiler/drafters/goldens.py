"""The drafters' goldens: what `speculators`, or transformers for MTP, computes from `tests.tiny_drafters`.

Each holds, for the sequences of `driver.LENGTHS`, some logits of every draft and any confidence.
To record some again, name them: `python -m tests.compiler.drafters.record eagle3 mtp.glm4_moe`.
"""

import json

from tests.support import GOLDENS, tiny_checkpoint
from tests.tiny_drafters import tiny_drafter, tiny_with_mtp

STEPS = 3
STRIDE = 16
"""A golden holds the logit of every so many ids."""
SLIDING = {"use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}

MTP_FAMILIES = [
    *("bailing_hybrid", "deepseek_v3", "deepseek_v32", "deepseek_v4", "ernie4_5_moe", "exaone_moe", "glm4_moe"),
    *("glm4_moe_lite", "glm_moe_dsa", "hy_v3", "longcat_flash", "mellum", "mimo", "mimo_v2_flash", "nemotron_h"),
    *("qwen3_5", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "qwen4_moe_text", "step3p7"),
]
CHECKPOINTS = {
    "eagle3": {"kind": "eagle3"},
    "eagle3.flipped": {
        "kind": "eagle3",
        "layers": {"model_type": "qwen3", "num_hidden_layers": 2, **SLIDING},
        "draft_vocab_size": 256,
        "norm_before_residual": True,
        "fc_norm": True,
        "norm_output": True,
        "embed_requires_grad": True,
    },
    "eagle3.input_norm": {"kind": "eagle3", "norm_before_fc": True},
    "eagle3.window": {"kind": "eagle3", "layers": SLIDING | {"num_hidden_layers": 2, "sliding_window": 9}},
    "dflash": {"kind": "dflash"},
    "dflash.flipped": {"kind": "dflash", "layers": SLIDING, "draft_vocab_size": 192},
    "dspark": {"kind": "dspark"},
    "dspark.gated": {"kind": "dspark", "markov_head_type": "gated", "sample_from_anchor": False},
    "dspark.rnn": {
        "kind": "dspark",
        "markov_head_type": "rnn",
        "confidence_head_with_markov": False,
        "draft_vocab_size": 192,
    },
}
"""The drafters that are checkpoints of their own, each for the golden `llama`."""
NAMES = [*(f"mtp.{family}" for family in MTP_FAMILIES), *CHECKPOINTS]


def target_and_drafter(name):
    if name.startswith("mtp."):
        return tiny_with_mtp(name.removeprefix("mtp.")), "mtp"
    return tiny_checkpoint("llama"), tiny_drafter(**CHECKPOINTS[name])


def path_of(name):
    return GOLDENS / "drafters" / f"{name}.json"


def expected(name):
    return json.loads(path_of(name).read_text())
