"""What transformers computes from a multi-token prediction layer, which runs again on its own result for each draft.

Its `MtpModel` serves most families. For the rest, the layers run as a short model of their own,
and only the few lines that join the embedding to the hidden state are written here.
"""

import re

import numpy as np
import torch
from transformers.modeling_layers import MtpModel

from tests.compiler.drafters.driver import IDS, LENGTHS
from tests.compiler.drafters.goldens import STEPS
from tests.support import golden, scratch_folder
from tests.tiny_drafters import HC_HEAD, MtpLayout, mtp_tensors
from tomlm.authoring import reference
from tomlm.authoring.golden import draw, save_checkpoint

KNOWN_LAYOUTS = ("deepseek_v3", "glm4_moe", "ernie4_5_moe", "mellum", "qwen")
"""transformers is given the other families' tensors under DeepSeek-V3's names."""
SLIDING_DENSE = {"mtp_layer_types": ["sliding_attention"], "mtp_mlp_layer_types": ["dense"]}
CONFIG_CHANGES = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0], "share_expert_swiglu_limit_list": [0]},
    "exaone_moe": SLIDING_DENSE,
    "mellum": {"mtp_layer_types": ["sliding_attention"]},
    "mimo": {"mtp_hidden_states_first": True},
    "mimo_v2_flash": SLIDING_DENSE,
    "step3p7": {"mtp_mlp_layer_types": ["dense"], "swiglu_limits_shared": None},
}
"""What the layer is like, where the tiny model's config does not tell transformers."""


def tensor(ids):
    return torch.tensor([ids])


def mtp_drafts(family):
    after = short_model(family) if family in SHORT_MODELS else mtp_model(family)
    return {"logits": np.array([list(after(length)) for length in LENGTHS])}


def load_target(family):
    recipe = golden(family)
    config = recipe.config | ({"model_type": "qwen2"} if family == "mimo" else {})
    tensors = {name: array for name, array in draw(recipe.tensors, recipe.seed).items() if "mtp" not in name}
    return reference.load(save_checkpoint(scratch_folder(), config, tensors))


def mtp_model(family):
    target, recipe = load_target(family), golden(family)
    has_streams = hasattr(target.get_decoder(), "hyper_connection_mixer")
    streams = []
    target.get_decoder().layers[-1].register_forward_hook(lambda _, x, y: streams.append(y))
    hidden_states = target(tensor(IDS), output_hidden_states=True).hidden_states[-1]
    tapped = streams[-1] if has_streams else hidden_states
    own = mtp_tensors(family, None if family.startswith(KNOWN_LAYOUTS) else MtpLayout())
    target.config.name_or_path = str(save_checkpoint(scratch_folder(), {}, draw(recipe.tensors, recipe.seed) | own))
    config = target.config.get_text_config()
    config.num_mtp_layers = 1
    for key in ("layer_types", "mlp_layer_types"):
        if getattr(config, key, None):
            setattr(config, f"mtp_{key}", getattr(config, key)[-1:])
    for key, value in CONFIG_CHANGES.get(family, {}).items():
        setattr(config, key, value)
    # transformers finds the layer by the patterns that the model ignores, which have the published number in them.
    target._keys_to_ignore_on_load_unexpected = [rf"layers\.{config.num_hidden_layers}\.", "mtp"]
    mtp = MtpModel.from_pretrained(target).eval()
    mtp.layers[0].mtp_block.register_forward_hook(lambda _, x, y: streams.append(y))

    def after(length):
        """Each draft is a whole pass. With `MtpCache`, an indexer selects other keys than it does without."""
        features = tapped[:, :length]
        for stop in range(length + 1, length + 1 + STEPS):
            hidden = mtp.forward_layer(0, features, torch.arange(1, stop)[None], None, input_ids=tensor(IDS[1:stop]))
            features = torch.cat([features, (streams[-1] if has_streams else hidden)[:, -1:]], dim=1)
            yield mtp._project_to_logits(hidden)[0, -1].numpy()

    return after


def short_model(family):
    recipe, own = golden(family), mtp_tensors(family)
    changes, stored = SHORT_MODELS[family](draw(recipe.tensors, recipe.seed), own)
    short = reference.load(save_checkpoint(scratch_folder(), recipe.config | changes, stored))
    around = {re.sub(r".*?\.\d\.", "", name, count=1).split(".")[0]: torch.tensor(array) for name, array in own.items()}
    has_streams, eps = family == "deepseek_v4", recipe.config.get("rms_norm_eps", 1e-5)

    def run(model, ids, first_input=None):
        """The logits, and what a multi-token prediction layer reads."""
        layers, seen = model.get_decoder().layers, []
        with (
            layers[0].register_forward_pre_hook(lambda _, x: None if first_input is None else (first_input, *x[1:])),
            layers[-1].register_forward_hook(lambda _, x, y: seen.append(y)),
        ):
            outputs = model(tensor(ids), output_hidden_states=True, use_cache=False)
        return outputs.logits, seen[0] if has_streams else outputs.hidden_states[-1]

    def joined(ids, features):
        embedding, state = (
            torch.nn.functional.rms_norm(x, x.shape[-1:], around[gain], eps)
            for x, gain in ((short.get_input_embeddings()(tensor(ids)), "enorm"), (features, "hnorm"))
        )
        if has_streams:
            return (embedding @ around["e_proj"].T)[:, :, None] + state @ around["h_proj"].T
        return torch.cat([embedding, state], dim=-1) @ around["eh_proj"].T

    _, tapped = run(load_target(family), IDS)

    def after(length):
        features = tapped[:, :length]
        for stop in range(length + 1, length + 1 + STEPS):
            logits, hidden = run(short, IDS[1:stop], joined(IDS[1:stop], features))
            features = torch.cat([features, hidden[:, -1:]], dim=1)
            yield logits[0, -1].numpy()

    return after


def moved(tensors, old, new):
    """The tensors of the layers whose names match `old`, renamed."""
    inside = {name: array for name, array in tensors.items() if not re.search(r"\.[eh]+(norm|_proj)\.|final_", name)}
    return {re.sub(old, new, name): array for name, array in inside.items() if re.match(old, name)}


def short_deepseek_v4(target, own):
    stored = {name: array for name, array in target.items() if "layers" not in name}
    stored |= moved(own, r"mtp\.0\.(?!hc_head|norm)", "model.layers.0.") | {
        "model.norm.weight": own["mtp.0.norm.weight"]
    }
    stored |= {f"model.hc_head.hc_{part}": own[f"mtp.0.hc_head_{part}"] for part in HC_HEAD}
    return {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}, stored


def short_nemotron_h(target, own):
    stored = {name: array for name, array in target.items() if "layers" not in name} | moved(own, "mtp", "backbone")
    stored["backbone.norm_f.weight"] = own["mtp.layers.1.final_layernorm.weight"]
    return {"layers_block_type": ["full_attention", "moe"]}, stored


def short_longcat_flash(target, own):
    """The model's own kind of layer, whose second half and experts add nothing."""
    stored = {name: array * (not re.search(r"\.1\.(o|down)_proj", name)) for name, array in target.items()}
    stored |= moved(own, r"model\.mtp\.layers\.0\.transformer_layer\.mlp", "model.layers.0.mlps.0")
    stored |= moved(own, r"model\.mtp\.layers\.0\.(self_attn|\w+_layernorm)", r"model.layers.0.\1.0")
    return {"routed_scaling_factor": 0.0}, stored | moved(own, r"model\.mtp\.(norm|embed)", r"model.\1")


def short_indexed(target, own):
    stored = {name: array for name, array in target.items() if "layers" not in name}
    stored |= moved(own, r"model\.layers\.\d+\.(?!shared_head)", "model.layers.0.")
    return {"num_hidden_layers": 1, "first_k_dense_replace": 0}, stored | moved(own, r".*shared_head", "model")


SHORT_MODELS = {
    "deepseek_v32": short_indexed,
    "deepseek_v4": short_deepseek_v4,
    "glm_moe_dsa": short_indexed,
    "longcat_flash": short_longcat_flash,
    "nemotron_h": short_nemotron_h,
}
