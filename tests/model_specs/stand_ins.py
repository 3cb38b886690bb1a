"""Goldens for types that transformers lacks, from those of its classes that compute the same thing.

`python -m tests.model_specs.stand_ins` records them again.
"""

import json
from unittest import mock

from tests.support import GOLDENS, golden
from tomlm.authoring import record_golden

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 256}
QWEN2 = SIZES | {"num_hidden_layers": 2, "intermediate_size": 96, "num_key_value_heads": 2, "rope_theta": 640.0}
LING = QWEN2 | {
    "head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "num_shared_experts": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "use_qk_norm": True,
    "use_qkv_bias": False,
    "score_function": "sigmoid",
    "rms_norm_eps": 1e-6,
}
# The heads in a group and the network's multiplier in each layer. None leaves that branch out.
SEARCHED = [(2, 2.625), (None, 7.0), (4, None), (1, 1.0)]
WIDTHS = [256, 512, None, 256]


def as_another_type(config, stand_in, more_tensors):
    """The stand-in reads the same tensors under the same names, but for `more_tensors`, which nothing reads."""
    import safetensors.numpy

    from tomlm.authoring import reference

    def load(folder):
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        kept = {name: tensor for name, tensor in stored.items() if name not in more_tensors}
        safetensors.numpy.save_file(kept, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(stand_in))
        return reference.logits_of(reference.load(folder))

    name = f"{stand_in['model_type']} in {reference.NAME}"
    return record_golden(config, reference.stored_tensors(stand_in) | more_tensors, load, reference=name)


def mimo():
    config = QWEN2 | {"model_type": "mimo", "attention_bias": True, "num_nextn_predict_layers": 1}
    drafting = {"model.mtp_layers.0.input_proj.weight": ((64, 128), 0.0, 0.1)}
    return as_another_type(config, QWEN2 | {"model_type": "qwen2"}, drafting)


def bailing_moe():
    config = LING | {"model_type": "bailing_moe", "rotary_dim": 16, "norm_head": False, "router_dtype": "fp32"}
    return as_another_type(config, LING | {"model_type": "sarvam_moe", "partial_rotary_factor": 0.5}, {})


def nemotron_nas():
    """Llama's modules, each layer's built at its own sizes. A branch that is left out has a map out of zeros."""
    import safetensors.torch
    import transformers

    from tomlm.authoring import reference

    def llama(group, width):
        sizes = {"num_key_value_heads": 4 // (group or 1), "intermediate_size": width or 1}
        return transformers.LlamaConfig(**SIZES | sizes, num_hidden_layers=len(SEARCHED), attn_implementation="eager")

    model, absent = transformers.LlamaForCausalLM(llama(1, 1)).eval().requires_grad_(False), []
    for index, ((group, _), width) in enumerate(zip(SEARCHED, WIDTHS, strict=True)):
        model.model.layers[index] = type(model.model.layers[index])(llama(group, width), index).requires_grad_(False)
        modules = [] if group else ["input_layernorm", "self_attn"]
        modules += [] if width else ["post_attention_layernorm", "mlp"]
        absent += [f"model.layers.{index}.{module}." for module in modules]
    state = model.state_dict()
    tensors = {
        name: (tuple(tensor.shape), *((1.0, 0.3) if tensor.ndim == 1 else (0.0, round(tensor.shape[1] ** -0.5, 3))))
        for name, tensor in state.items()
        if not name.startswith(tuple(absent))
    }

    def load(folder):
        zeros = {name: tensor * 0 for name, tensor in state.items()}
        model.load_state_dict(zeros | safetensors.torch.load_file(folder / "model.safetensors"))
        return reference.logits_of(model)

    blocks = [
        {"attention": {"n_heads_in_group": group, "no_op": not group}, "ffn": {"ffn_mult": mult, "no_op": not mult}}
        for group, mult in SEARCHED
    ]
    config = SIZES | {"model_type": "nemotron-nas", "num_hidden_layers": len(blocks), "block_configs": blocks}
    config |= {"intermediate_size": None, "num_key_value_heads": None}
    return record_golden(config, tensors, load, reference=f"llama's layers in {reference.NAME}")


def minimax_m1():
    """MiniMax's modules, with RoPE on only the first half of each head."""
    from transformers.models.minimax import modeling_minimax
    from transformers.models.minimax_m2 import modeling_minimax_m2

    def on_half(q, k, cos, sin):  # Half the width has every second frequency.
        return modeling_minimax_m2.apply_rotary_pos_emb(q, k, cos[..., ::2], sin[..., ::2])

    sizes = QWEN2 | {"head_dim": 32, "num_local_experts": 4}
    stand_in = sizes | {"model_type": "minimax", "layer_types": ["linear_attention", "full_attention"]}
    config = sizes | {"model_type": "minimax_m1", "attn_type_list": [0, 1], "rotary_dim": 16, "postnorm": True}
    for branch, published, alpha, beta in [
        ("full_attn", "full_attention", 1.3, 0.8),
        ("linear_attn", "linear_attention", 1.5, 1.2),
        ("mlp", "mlp", 0.9, 1.4),
    ]:
        stand_in |= {f"{branch}_alpha_factor": alpha, f"{branch}_beta_factor": beta}
        config |= {f"layernorm_{published}_alpha": alpha, f"layernorm_{published}_beta": beta}
    with mock.patch.object(modeling_minimax, "apply_rotary_pos_emb", on_half):
        return as_another_type(config, stand_in, {})


def gemma3n():
    """transformers builds the wrapper only with timm. On text, the wrapper is its decoder under other names."""
    import safetensors.numpy

    from tomlm.authoring import reference

    decoder = golden("gemma3n_text").config

    def wrapped(name):
        return name.replace("model.", "model.language_model.", 1)

    def load(folder):
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        safetensors.numpy.save_file({name: stored[wrapped(name)] for name in tensors}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(decoder))
        return reference.logits_of(reference.load(folder))

    tensors = reference.stored_tensors(decoder)
    recipes = {wrapped(name): recipe for name, recipe in tensors.items()}
    recipes["model.embed_audio.embedding.weight"] = ((4, 8), 0.0, 1.0)
    config = {"model_type": "gemma3n", "text_config": decoder}
    return record_golden(config, recipes, load, reference=f"gemma3n_text in {reference.NAME}")


STAND_INS = {
    "minimax_m1": minimax_m1,
    "mimo": mimo,
    "bailing_moe": bailing_moe,
    "nemotron-nas": nemotron_nas,
    "gemma3n": gemma3n,
}

if __name__ == "__main__":
    for name, record in STAND_INS.items():
        record().write(GOLDENS / f"{name}.json")
