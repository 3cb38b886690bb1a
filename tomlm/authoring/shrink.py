"""Turn a real config into a tiny one with the same switches, going by the names of its keys alone."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]

HIDDEN, HEADS, DEPTH = 64, 4, 4
_HIDDEN_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KV_HEAD_KEYS = ("num_key_value_heads", "num_kv_heads", "num_global_key_value_heads", "swa_num_key_value_heads")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")

# A key takes the smaller of its own value and this one, so 0 still means "off" and 1 "single".
_CEILINGS = {
    key: ceiling
    for ceiling, keys in [
        (256, "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions n_ctx max_seq_len"),
        (96, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size n_inner dff"),
        (96, "block_ff_dim hidden_dim decoder_ffn_dim mamba_d_ssm"),
        (HIDDEN, " ".join([*_HIDDEN_KEYS, "word_embed_proj_dim block_dim conv_dim"])),
        (48, "shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
        (48, "global_head_dim"),
        (40, "q_lora_rank"),
        (32, "head_dim swa_head_dim moe_intermediate_size moe_latent_size kv_lora_rank"),
        (24, "v_head_dim qk_head_dim linear_value_head_dim query_pre_attn_scalar"),
        (16, "qk_nope_head_dim linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim index_head_dim"),
        (16, "hidden_size_per_layer_input chunk_size mamba_chunk_size block_multiple_of index_n_heads o_lora_rank"),
        (8, "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim"),
        (8, "state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank"),
        (HEADS, " ".join([*_HEAD_KEYS, "n_group num_expert_group"])),
        (HEADS, "linear_num_value_heads linear_num_heads swa_num_attention_heads"),
        (2, " ".join([*_KV_HEAD_KEYS, "kv_n_heads linear_num_key_heads n_groups mamba_n_groups topk_group o_groups"])),
        (2, "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_k moe_top_k"),
        (2, "sliding_window_pattern _sliding_window_pattern full_attention_interval no_rope_layer_interval"),
        (2, "interleave_moe_layer_step decoder_sparse_step max_window_layers num_kv_shared_layers"),
        (1, "first_k_dense_replace num_dense_layers num_hash_layers"),
        (8, "heavily_compressed_attention"),  # So many tokens share one key.
        # Caps are lowered until a tiny model reaches them, and multipliers until they do not drown it.
        (5.0, "final_logit_softcapping"),
        (3.0, "attn_logit_softcapping"),
        (2.0, "clip_qkv"),
        (1.5, "swiglu_limit embedding_multiplier logits_scaling scale_emb"),
    ]
    for key in keys.split()
}
# These keys are lengths past which a model acts otherwise. They size no tensor, so real weights run with them lowered.
_THRESHOLDS = {
    r"index_pool_size": 32,
    r"original_max_position_embeddings": 16,
    r"index_topk|indexer_budget": 12,
    r"(\w+_)?window(_size|_len)?|attention_chunk_size|local_attention|floor_scale|\w+_n_floor": 8,
    r"(index|sparse)_block_size|index_num_local_tokens|index_compression": 4,
    r"(index|sparse)_topk_blocks": 2,
}
_FLOORS = {"logit_scale": 0.7, "residual_multiplier": 0.7, "attention_multiplier": 0.2}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
_DROPPED = ("quantization_config", "auto_map", "transformers_version", "dtype", "torch_dtype")
_TOWER = {
    **dict.fromkeys([*_DEPTH_KEYS, "depth"], 1),
    **dict.fromkeys(["hidden_size", "intermediate_size", "output_proj_dims", "image_size"], 32),
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    **dict.fromkeys([*_HEAD_KEYS, *_KV_HEAD_KEYS], 2),
    **dict.fromkeys(["head_dim", "num_position_embeddings", "position_embedding_size"], 16),
    "patch_size": 4,
    "out_hidden_size": HIDDEN,
}


def shrink(config: Mapping[str, Any], resolved: Mapping[str, Any]) -> Config:
    """Make a tiny config, in which omitted switches stay omitted. `resolved` has every default spelled out."""
    if not isinstance(resolved.get("text_config"), dict):
        return _shrink_decoder(config, resolved)
    outer = _shrink_values({key: value for key, value in config.items() if not key.endswith("_config")})
    for key, full in resolved.items():
        if key == "text_config":
            outer[key] = _shrink_decoder(config.get(key) or {}, full)
        elif key.endswith("_config") and isinstance(full, dict) and key not in _DROPPED:
            outer[key] = (config.get(key) or {}) | {name: size for name, size in _TOWER.items() if full.get(name)}
    return outer


def lower_thresholds(config: Mapping[str, Any], resolved: Mapping[str, Any], tokens: int) -> tuple[Config, Config]:
    """Lower each threshold that a sequence of this length barely passes, or never does.

    Returns the new config, and the keys that were changed.
    """
    if isinstance(resolved.get("text_config"), dict):
        decoder, changes = lower_thresholds(config.get("text_config") or {}, resolved["text_config"], tokens)
        return {**config, "text_config": decoder}, changes
    changes = {}
    for key, value in resolved.items():
        ceiling = _threshold_ceiling(key)
        is_a_length = not key.endswith("_blocks")  # A few blocks may hold any number of tokens.
        if ceiling and type(value) is int and value > max(tokens // 2 if is_a_length else 0, ceiling):
            changes[key] = ceiling
    lowered = {**config, **changes}
    for key, table in config.items():
        # Of the kinds of RoPE, only the one with long factors changes its frequencies at a length.
        if isinstance(table, dict) and (key.endswith(("attention_config", "attn_config")) or "long_factor" in table):
            lowered[key], inner_changes = lower_thresholds(table, table, tokens)
            changes |= inner_changes
    return lowered, changes


def _threshold_ceiling(key: str) -> int | None:
    return next((ceiling for pattern, ceiling in _THRESHOLDS.items() if re.fullmatch(pattern, key)), None)


def _ceiling(key: str) -> float | None:
    return _CEILINGS.get(key) or _threshold_ceiling(key)


def _shrink_decoder(config: Mapping[str, Any], resolved: Mapping[str, Any]) -> Config:
    depth = _value(resolved, _DEPTH_KEYS) or len(resolved.get("layers_block_type", ()))
    sized = {*filter(_ceiling, resolved), *_FLOORS, *_TOKEN_IDS, *_DEPTH_KEYS}
    real = {key: value for key, value in resolved.items() if key in sized and value is not None} | dict(config)
    if not _by_layer(config, depth):
        real |= {key: resolved[key] for key in _by_layer(resolved, depth)}
    tiny = _shrink_values(real) | _choose_layers(real, depth)

    hidden, heads = _value(real, _HIDDEN_KEYS), _value(real, _HEAD_KEYS)
    tiny |= {key: tiny[_name(real, _HEAD_KEYS)] for key in _KV_HEAD_KEYS if heads and real.get(key) == heads}
    if head_dim := real.get("head_dim"):  # Whatever the head size was tied to, it stays tied to.
        if head_dim == real.get("qk_rope_head_dim"):
            tiny["head_dim"] = tiny["qk_rope_head_dim"]
        elif hidden and heads and head_dim * heads % hidden == 0:
            tiny["head_dim"] = head_dim * heads // hidden * HIDDEN // min(heads, HEADS)
    if real.get("mamba_d_ssm"):  # The mixer's width must stay the product of its heads and their size.
        tiny["mamba_d_head"] = min(resolved["mamba_d_head"], _CEILINGS["mamba_d_head"])
        tiny["mamba_d_ssm"] = tiny["mamba_n_heads"] * tiny["mamba_d_head"]
    if real.get("rotary_dim") and (share := resolved.get("partial_rotary_factor")):
        tiny["rotary_dim"] = int(share * tiny.get("head_dim", HIDDEN // HEADS))
    for rope in (tiny.get("rope_parameters") or {}, tiny.get("rope_scaling") or {}):
        for key in {"short_factor", "long_factor"} & rope.keys():  # One for each rotated pair.
            pairs = len(rope[key]) * tiny.get("head_dim", HIDDEN // HEADS) // (head_dim or hidden // heads)
            stride = len(rope[key]) // pairs
            rope[key] = rope[key][::stride][:pairs]
    return tiny


def _shrink_values(config: Mapping[str, Any]) -> Config:
    tiny: Config = {}
    for key, value in config.items():
        is_number = type(value) in (int, float)
        if key in _DROPPED:
            continue
        if isinstance(value, dict):
            tiny[key] = _shrink_values(value)
        elif key in _TOKEN_IDS and value is not None:
            tiny[key] = _TOKEN_IDS[key]
        elif key in _FLOORS and is_number:
            tiny[key] = max(value, _FLOORS[key])
        elif is_number and (ceiling := _ceiling(key)):
            tiny[key] = min(value, ceiling)
        else:
            tiny[key] = value
    return tiny


def _choose_layers(config: Mapping[str, Any], depth: int) -> Config:
    """Keep one layer of each kind, and go through the kinds again until there are enough layers."""
    settings = _by_layer(config, depth)
    firsts: dict[str, int] = {}
    for layer in range(depth):
        firsts.setdefault(repr([values[layer] for values in settings.values()]), layer)
    kept = list(itertools.islice(itertools.cycle(firsts.values()), max(len(firsts), min(depth, DEPTH))))
    tiny: Config = {key: len(kept) for key in _DEPTH_KEYS if key in config}
    for key, values in settings.items():
        chosen = [values[layer] for layer in kept]
        if isinstance(config[key], dict):
            tiny[key] = {str(layer): _shrink_layer(value) for layer, value in enumerate(chosen) if value}
        elif _is_index_list(key, config[key], depth):
            tiny[key] = [layer for layer, is_listed in enumerate(chosen) if is_listed]
        elif isinstance(config[key], str):
            tiny[key] = "".join(chosen)
        else:
            name = key.removesuffix("_per_layer")
            tiny[key] = [_shrink_values({name: value})[name] for value in chosen]
    return tiny


def _shrink_layer(overrides: Mapping[str, Any]) -> Config:
    return _shrink_values(overrides) | ({"head_dim": _CEILINGS["global_head_dim"]} if "head_dim" in overrides else {})


def _by_layer(config: Mapping[str, Any], depth: int) -> dict[str, list[Any]]:
    """Each setting that varies by layer, however it is spelled, as one value for each layer."""
    settings: dict[str, list[Any]] = {}
    for key, value in config.items():
        is_listing = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
        if key == "per_layer_config" and isinstance(value, dict):
            overrides = {int(layer): override for layer, override in value.items()}
            settings[key] = [overrides.get(layer) for layer in range(depth)]
        elif _is_index_list(key, value, depth):
            settings[key] = [layer in value for layer in range(depth)]
        elif is_listing and depth > 2 and len(value) == depth:
            settings[key] = list(value)
    return settings


def _is_index_list(key: str, value: Any, depth: int) -> bool:
    if not (key.endswith(("_layers", "_indices", "_idxs")) and isinstance(value, list) and value):
        return False
    return all(type(layer) is int and layer < depth for layer in value) and value == sorted(set(value))


def _name(config: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Which of these spellings of one setting the config uses."""
    return next((key for key in keys if config.get(key)), keys[0])


def _value(config: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    return int(config.get(_name(config, keys)) or 0)
