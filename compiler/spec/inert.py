"""Config keys that no forward pass reads, in any family."""

import fnmatch
from collections.abc import Iterable
from typing import Any

# Training, the tokenizer or other parts of this program read these.
_PATTERNS = (
    *("_*", "architectures", "auto_map", "model_type", "transformers*", "dtype", "torch_dtype", "quantization_config"),
    *("*_token_id", "*dropout*", "*pdrop", "*layerdrop", "initializer_*", "*_loss_coef", "output_*", "return_dict"),
    *("use_cache", "cache_implementation", "gradient_checkpointing", "pretraining_tp", "task_specific_params"),
    *("tokenizer_class", "id2label", "label2id", "problem_type", "chunk_size_feed_forward", "is_encoder_decoder"),
    *("num_labels", "sentence_transformers", "sbert_ce_default_activation_function"),
    *("unsloth_*", "neftune_noise_alpha", "compression_config", "badwordsids"),
    *("do_sample", "repetition_penalty", "no_repeat_ngram_size", "top_p", "min_p", "max_new_tokens"),
)
# transformers 4 wrote all of these into each nested config. They are inert at these values only, since a family may
# give a name a meaning of its own, as with a router's `top_k`.
_BOILERPLATE: dict[str, Any] = {
    "add_cross_attention": False,
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "cross_attention_hidden_size": None,
    "diversity_penalty": 0.0,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "finetuning_task": None,
    "is_decoder": False,
    "length_penalty": 1.0,
    "max_length": 20,
    "min_length": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "prefix": None,
    "pruned_heads": {},
    "remove_invalid_values": False,
    "return_dict_in_generate": False,
    "suppress_tokens": None,
    "temperature": 1.0,
    "tf_legacy_loss": False,
    "tie_encoder_decoder": False,
    "top_k": 50,
    "torchscript": False,
    "typical_p": 1.0,
    "use_bfloat16": False,
}


def is_inert_everywhere(key: str, config: dict[str, Any]) -> bool:
    is_boilerplate = key in _BOILERPLATE and key in config and config[key] == _BOILERPLATE[key]
    is_for_sampling = key in ("temperature", "top_k") and config.get("do_sample") is True
    return is_boilerplate or is_for_sampling or matches_any(key, _PATTERNS)


def matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
