"""Primitives combine freely: in any mix, chunked prefill and cached decoding equal one full pass."""

import json
import random

import numpy as np
import pytest
from scipy.special import log_softmax

import tomlm
from tomlm.compiler.lower.trace import trace
from tomlm.compiler.pipeline import compile_model
from tomlm.core.options import CompileOptions

SCALINGS = [
    {"type": "default"},
    {"type": "linear", "factor": 2},
    {"type": "proportional"},
    {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16},
]


def draw_spec(draw):
    def some(**options):
        return {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.5}

    def branch():
        return some(
            pre_norm=[{"type": "layer"}], post_norm=[True], add_norm=[True], scale=[0.5], normed_residual=[True]
        )

    def mlp():
        gating = draw.choice([{}, {"gated": False}, {"glu": "act * (up + 1)"}])
        return {"width": 24} | gating | some(bias=[True], activation=["gelu", "x * tanh(x)"])

    attention = draw.choice(
        [
            {"type": "mla", "kv_rank": 16, "plain_dim": 8, "rotary_dim": 8, "value_dim": 12} | some(query_rank=[20]),
            draw.choice([{"type": "mha"}, {"type": "mqa"}, {"type": "gqa", "kv_heads": 2}])
            | {"head_dim": 16}
            | some(value_dim=[8], clip=[1], value_norm=[True], qk_norm=[{"scope": "projection"}, {"after_rope": True}]),
        ]
    )
    attention |= some(window=[3, 17], window_type=["chunked"], sinks=[True], cap=[2], gate=["head", "element"])
    attention |= some(bias=[True], inner_norm=[True], query_scale=["1 + log1p(position) / 9"])
    rope = {"scheme": "rope", "pairing": draw.choice(["halves", "neighbours"])} | some(fraction=[0.5], scaling=SCALINGS)
    recurrent = [
        {"type": "delta", "key_heads": 2, "value_heads": 4, "key_dim": 8, "value_dim": 12},
        {"type": "ssm", "heads": 4, "head_dim": 8, "state": 6} | some(groups=[2], norm_groups=[2]),
        {"type": "conv"},
    ]
    router = some(score=["sigmoid"], selection_bias=["scores", "logits"], groups=[2], renormalize=[True], norm=[True])
    blocks = [["attention", "ffn"], ["attention + moe"], ["recurrent", "moe + ffn"], ["attention + recurrent", "side"]]
    return {
        "model": {"vocab": 64, "hidden": 32, "layers": 2, "context": 64, "side_input": {"width": 8}}
        | some(tied_head=[True], logit_cap=[4], embedding_norm=[True], embedding_width=[16]),
        "layer": {"blocks": f"={draw.sample(blocks, 2)}[layer]"} | some(sum_norm=[True], gain=[True]),
        "norm": some(type=["layer"], gain=["one_plus", "none"], bias=[True]),
        "position": draw.choice([rope, rope, *({"scheme": name} for name in ("alibi", "learned", "sinusoidal"))]),
        "kv": {"layout": draw.choice(["paged", "contiguous", "ring"])},
        "attention": attention | {"heads": 4} | branch(),
        "recurrent": draw.choice(recurrent) | {"taps": draw.choice([2, 4])} | some(conv_bias=[True]) | branch(),
        "ffn": mlp() | some(inner_norm=[True]) | branch(),
        "moe": mlp()
        | {"experts": 4, "active": 2, "router": router}
        | some(shared=[mlp()], weigh=["input"], latent=[16]),
        "side": {"post_norm": True},
    }


def as_toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 24))])
def test_cached_and_chunked_decoding_equal_one_pass(tmp_path, seed):
    draw, spec = random.Random(seed), tmp_path / "drawn.toml"
    spec.write_text("format = 1\n" + "\n".join(f"{name} = {as_toml(table)}" for name, table in draw_spec(draw).items()))
    prompts = [[draw.randrange(64) for _ in range(length)] for length in (1, 45)]
    tp = 4 if seed % 4 == 3 else 1
    with tomlm.load(spec, random_weights=True, max_step_tokens=8, max_sequences=2, tp=tp) as model:
        short, long = model.generate(prompts, max_new_tokens=8, seed=0, temperature=1, logprobs=True)
    compiled = compile_model(spec, CompileOptions(random_weights=True))
    for completion in (short, long):
        ids = [*completion.prompt_ids, *completion.token_ids]
        one_pass = log_softmax(trace(compiled, ids + [0] * (53 - len(ids)))["logits"], axis=-1)
        expected = one_pass[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose([*completion.prompt_logprobs, *completion.token_logprobs], expected, atol=1e-3)
