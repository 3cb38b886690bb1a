"""Tiny random drafters for the goldens' tiny models, named and shaped as they are published.

    compile_model(tiny_with_mtp("deepseek_v3"), drafter="mtp")
    compile_model(tiny_checkpoint("qwen3_next"), drafter=tiny_drafter("dspark", "qwen3_next"))

A random drafter is right about once in 256 tokens. Leave a request only a few tokens, to see drafts accepted too.
"""

import functools
import json
import re

import numpy as np

from tests.support import golden, scratch_folder
from tomlm.authoring import patterns
from tomlm.authoring.golden import Normal, draw, save_checkpoint

SEED = 7
HEADS, KV_HEADS, HEAD_DIM, WIDTH, RANK, BLOCK = 4, 2, 16, 96, 16, 4


def matrix(rows, columns):
    return Normal((rows, columns), 0.0, columns**-0.5)


def gain(size):
    return Normal((size,), 1.0, 0.3)


def decoder_config(name):
    config = golden(name).config
    return config.get("text_config", config)


def tiny_with_mtp(name="deepseek_v3"):
    """A shared folder with a golden's model and a multi-token prediction layer."""
    return _with_mtp(name)


@functools.cache
def _with_mtp(name):
    recipe = golden(name)
    tensors = draw(recipe.tensors, recipe.seed) | draw(mtp_recipes(name), SEED)
    return save_checkpoint(scratch_folder(), recipe.config, tensors)


def mtp_recipes(name):
    """A layer like the model's last, and the tensors around it, under the names that its family gives them."""
    config = decoder_config(name)
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    layer, embedding_norm, state_norm, projection, final_norm = mtp_names(config["model_type"], layers)
    stored = {each: recipe for pattern, recipe in golden(name).tensors.items() for each in patterns.expand(pattern)}
    in_last = {
        each: re.fullmatch(rf"(?:model|language_model)[\w.]*\.layers\.{layers - 1}\.(.*)", each) for each in stored
    }
    recipes = {layer + found[1]: stored[each] for each, found in in_last.items() if found}
    norms = {f"{norm}.weight": gain(hidden) for norm in (embedding_norm, state_norm, final_norm)}
    return recipes | norms | {f"{projection}.weight": matrix(hidden, 2 * hidden)}


def mtp_names(model_type, layers):
    if model_type.startswith("qwen3"):
        return "mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    layer = f"model.layers.{layers}."
    return layer, *(layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))


def tiny_drafter(kind="eagle3", target="llama", layers=None, **config):
    """A shared folder with an `eagle3`, `dflash` or `dspark` drafter, as the `speculators` package saves it.

    `config` changes its keys, and `layers` those of its `transformer_layer_config`.
    """
    return _drafter(json.dumps(drafter_config(kind, target, layers, **config)))


@functools.cache
def _drafter(config):
    config = json.loads(config)
    return save_checkpoint(scratch_folder(), config, drafter_tensors(config))


def drafter_config(kind, target="llama", layers=None, **changes):
    theirs = decoder_config(target)
    depth = theirs["num_hidden_layers"]
    layer_config = {
        "model_type": "llama" if kind == "eagle3" else "qwen3",
        "vocab_size": theirs["vocab_size"],
        "hidden_size": theirs["hidden_size"],
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1 if kind == "eagle3" else 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rope_parameters": {"rope_theta": 500.0, "rope_type": "default"},
    }
    config = {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3 + (kind == "dspark")}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": None, "architectures": []},
        },
        "transformer_layer_config": layer_config | (layers or {}),
    }
    if kind == "eagle3":
        config |= {"draft_vocab_size": 192, "eagle_aux_hidden_state_layer_ids": [0, 1, depth]}
    else:
        config |= {"draft_vocab_size": theirs["vocab_size"], "aux_hidden_state_layer_ids": [1, depth]}
        config |= {"block_size": BLOCK, "mask_token_id": 5}
    return config | ({"markov_rank": RANK} if kind == "dspark" else {}) | changes


def drafter_tensors(config):
    layers, drafted = config["transformer_layer_config"], config["draft_vocab_size"]
    hidden, vocab = layers["hidden_size"], layers["vocab_size"]
    is_eagle = config["speculators_model_type"] == "eagle3"
    taps = len(config["eagle_aux_hidden_state_layer_ids" if is_eagle else "aux_hidden_state_layer_ids"])
    recipes = {"fc.weight": matrix(hidden, taps * hidden), "norm.weight": gain(hidden)}
    for index in range(layers["num_hidden_layers"]):
        own = _layer(hidden, is_eagle and index == 0, layers["model_type"] == "qwen3")
        recipes |= {f"layers.{index}.{name}.weight": recipe for name, recipe in own.items()}
    if not is_eagle:
        recipes["hidden_norm.weight"] = gain(hidden)
    if config.get("norm_before_fc"):
        recipes["input_norm.weight"] = gain(taps * hidden)
    if config.get("fc_norm"):
        recipes |= {f"fc_norm.{tap}.weight": gain(hidden) for tap in range(taps)}
    if config.get("embed_requires_grad"):
        recipes["embed_tokens.weight"] = matrix(vocab, hidden)
    if config["speculators_model_type"] == "dspark":
        recipes |= _dspark_heads(config, hidden, vocab)
    if drafted == vocab:
        return draw(recipes, SEED)
    ids = np.sort(np.random.RandomState(SEED).permutation(vocab)[:drafted])
    maps = {"d2t": ids - np.arange(drafted), "t2d": np.isin(np.arange(vocab), ids)}
    return draw(recipes | {"lm_head.weight": matrix(drafted, hidden)}, SEED) | maps


def _layer(hidden, reads_embedding, has_qk_norm):
    inputs = 2 * hidden if reads_embedding else hidden
    recipes = {
        "input_layernorm": gain(hidden),
        "self_attn.q_proj": matrix(HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": matrix(KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": matrix(KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": matrix(hidden, HEADS * HEAD_DIM),
        "post_attention_layernorm": gain(hidden),
        "mlp.gate_proj": matrix(WIDTH, hidden),
        "mlp.up_proj": matrix(WIDTH, hidden),
        "mlp.down_proj": matrix(hidden, WIDTH),
    }
    recipes |= {"hidden_norm": gain(hidden)} if reads_embedding else {}
    return recipes | ({f"self_attn.{name}_norm": gain(HEAD_DIM) for name in "qk"} if has_qk_norm else {})


def _dspark_heads(config, hidden, vocab):
    rank, recipes = config["markov_rank"], {}
    with_bias = {
        "gated": {"markov_head.gate_proj": (rank, hidden + rank)},
        "rnn": {"markov_head.joint_proj": (3 * rank, hidden + 2 * rank)},
    }.get(config.get("markov_head_type"), {})
    if config.get("enable_confidence_head", True):
        with_bias["confidence_head.proj"] = (1, hidden + rank * config.get("confidence_head_with_markov", True))
    for name, shape in with_bias.items():
        recipes |= {f"{name}.weight": matrix(*shape), f"{name}.bias": Normal(shape[:1], 0.0, 0.5)}
    if rank:
        recipes["markov_head.markov_w1.weight"] = Normal((vocab, rank), 0.0, 1.0)
        recipes["markov_head.markov_w2.weight"] = matrix(config["draft_vocab_size"], rank)
    return recipes
