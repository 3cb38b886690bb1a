"""Tiny random drafters for the goldens' tiny models, named and shaped as they are published.

    compile_model(tiny_with_mtp("deepseek_v3"), drafter="mtp")
    compile_model(tiny_checkpoint("qwen3_next"), drafter=tiny_drafter("dspark", "qwen3_next"))

A random drafter is right about once in 256 tokens. Leave a request only a few tokens, to see drafts accepted too.
"""

import functools
import json
import re
from typing import NamedTuple

import numpy as np

from tests.support import golden, scratch_folder
from tomlm.authoring import patterns
from tomlm.authoring.golden import Normal, draw, save_checkpoint

SEED = 7
HEADS, KV_HEADS, HEAD_DIM, WIDTH, RANK, BLOCK = 4, 2, 16, 96, 16, 4
HC_HEAD = ("fn", "base", "scale")


def matrix(rows, columns):
    return Normal((rows, columns), 0.0, columns**-0.5)


def gain(size):
    return Normal((size,), 1.0, 0.3)


def decoder_config(name):
    config = golden(name).config
    return config.get("text_config", config)


class MtpLayout(NamedTuple):
    """Where a family stores its multi-token prediction layer. A name with a leading dot is inside the layer."""

    layer: str = "model.layers.{layers}."
    embedding_norm: str = ".enorm"
    state_norm: str | None = ".hnorm"
    projection: str | None = ".eh_proj"
    final_norm: str | None = ".shared_head.norm"
    like: tuple[int, ...] = (-1,)
    """The model's layers whose tensors it has."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Patterns in the names of those tensors, and what it has in their place. With None, it lacks the tensor."""


QWEN = MtpLayout("mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
FINAL = MtpLayout(final_norm=".final_layernorm")
MTP_LAYOUTS = {
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe_text", "mellum"], QWEN),
    **dict.fromkeys(["bailing_moe", "bailing_hybrid", "hy_v3"], FINAL),
    "deepseek_v4": MtpLayout(
        "mtp.0.", projection=None, final_norm=".norm", like=(1,), renamed=((".*(compressor|indexer).*", None),)
    ),
    "ernie4_5_moe": MtpLayout(
        "model.mtp_block.0.", "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0", None, (0,)
    ),
    "exaone_moe": QWEN._replace(like=(0,)),
    "glm_moe_dsa": MtpLayout(like=(0, 1), renamed=((r"mlp\.\w+_proj.*", None),)),
    "longcat_flash": MtpLayout(
        "model.mtp.layers.0.",
        ".enorm.m",
        ".hnorm.m",
        final_norm="model.mtp.norm",
        renamed=((r"mlp\..*|\w+\.1\..*", None), (r"mlps\.0", "transformer_layer.mlp"), (r"\.0\.", ".")),
    ),
    "mimo": MtpLayout("model.mtp_layers.0.", ".token_layernorm", ".hidden_layernorm", ".input_proj", FINAL.final_norm),
    "mimo_v2_flash": FINAL._replace(layer="model.mtp.layers.0.", like=(0,), renamed=(("post_attention", "pre_mlp"),)),
    "nemotron_h": MtpLayout("mtp.layers.0.", final_norm="mtp.layers.1.final_layernorm", like=(2,)),
    "qwen4_moe_text": QWEN._replace(state_norm=None, projection=None, final_norm=None),
    "step3p7": MtpLayout(final_norm=".transformer.shared_head.norm", like=(0,)),
}


@functools.cache
def tiny_with_mtp(name="deepseek_v3"):
    """A shared folder with a golden's model and a multi-token prediction layer."""
    recipe = golden(name)
    return save_checkpoint(scratch_folder(), recipe.config, draw(recipe.tensors, recipe.seed) | mtp_tensors(name))


def mtp_tensors(name, layout=None):
    """The layer and the tensors around it, under its family's names or under those of another layout."""
    config, own = decoder_config(name), MTP_LAYOUTS.get(name, MtpLayout())
    hidden, layers, layout = config["hidden_size"], depth_of(name), layout or own
    recipes = {each: recipe for layer in own.like for each, recipe in layer_recipes(name, layer % layers).items()}
    prefix, tensors = layout.layer.format(layers=layers), {}
    for each, tensor in draw(recipes, SEED).items():
        if not any(new is None and re.fullmatch(old, each) for old, new in own.renamed):
            for old, new in layout.renamed:
                each = each if new is None else re.sub(old, new, each)
            tensors[prefix + each] = tensor
    around = dict.fromkeys(["embedding_norm", "state_norm", "final_norm"], gain(hidden))
    for field, tensor in draw(around | {"projection": matrix(hidden, 2 * hidden)}, SEED).items():
        if getattr(own, field):
            tensors[re.sub(r"^\.", prefix, getattr(layout, field)) + ".weight"] = tensor
    return tensors | draw(_further_recipes(name, config), SEED)


def _further_recipes(name, config):
    hidden = config["hidden_size"]
    if name == "nemotron_h":
        return {f"mtp.layers.1.{each}": recipe for each, recipe in layer_recipes(name, 1).items()}
    if name == "longcat_flash":
        return {"model.mtp.embed_tokens.weight": matrix(config["vocab_size"], hidden)}
    if name == "deepseek_v4":
        head = {f"mtp.0.hc_head_{part}": golden(name).tensors[f"model.hc_head.hc_{part}"] for part in HC_HEAD}
        return head | {f"mtp.0.{part}_proj.weight": matrix(hidden, hidden) for part in "eh"}
    if name == "qwen4_moe_text":
        mixer = {f"mtp{each[5:]}": recipe for each, recipe in golden(name).tensors.items() if "_mixer" in each}
        maps = {f"mtp.fc_{part}.weight": matrix(hidden, hidden) for part in ("embedding", "hidden")}
        return mixer | maps | {"mtp.pre_fc_norm_hidden.weight": gain(config["hc_count"] * hidden)}
    return {}


def depth_of(name):
    config = decoder_config(name)
    return config.get("num_layers") or config.get("num_hidden_layers") or len(config["layers_block_type"])


def layer_recipes(name, layer):
    """The recipes of one layer of a golden's decoder, by their names within it."""
    inside = re.compile(rf"(?!.*vis)[\w.]*?layers\.{layer}\.(.*)")
    stored = ((each, recipe) for pattern, recipe in golden(name).tensors.items() for each in patterns.expand(pattern))
    return {found[1]: recipe for each, recipe in stored if (found := inside.fullmatch(each))}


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
    depth = depth_of(target)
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
