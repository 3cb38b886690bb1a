"""What clients of other servers send: their spellings of our fields, and fields that ask nothing of us."""

from collections.abc import Container
from typing import Any

from tomlm.options import RequestOptions
from tomlm.options.request import parse_schema, read_structured_outputs
from tomlm.serve.protocol.errors import RequestError

IGNORED = frozenset(
    (
        # Labels and storage.
        *("user", "metadata", "safety_identifier", "request_id", "store"),
        # Hints on speed, scheduling and caching.
        *("service_tier", "priority", "prediction", "keep_alive", "id_slot", "guided_decoding_backend"),
        *("cache_prompt", "cache_control", "n_cache_reuse", "prompt_cache_key", "prompt_cache_retention"),
        # Settings of what tomlm never does. The field that would turn it on is in `NEUTRAL`.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "n_keep"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    )
)
"""Fields that change no output, whatever their values."""

NEUTRAL: dict[str, Any] = {
    # OpenAI's.
    "suffix": "",
    "best_of": 1,
    "echo": False,
    "verbosity": "medium",
    "functions": [],
    "function_call": "none",
    # vLLM's.
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
    "include_stop_str_in_output": False,
    "spaces_between_special_tokens": True,
    "bad_words": [],
    "logits_processors": [],
    "documents": [],
    "include_reasoning": True,
    "return_tokens_as_token_ids": False,
    # llama.cpp's.
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "top_n_sigma": -1,
    "min_keep": 0,
    "mirostat": 0,
    "dynatemp_range": 0,
    "xtc_probability": 0,
    "dry_multiplier": 0,
    "repeat_last_n": -1,
    "n_probs": 0,
    "grammar": "",
    "lora": [],
    "reasoning_format": "auto",
    "timings_per_token": False,
    "return_progress": False,
}
"""Fields that tomlm lacks, each with the one value at which it changes nothing."""

UNTIL_CONTEXT_IS_FULL = -1
"""What llama.cpp's clients give as `n_predict` for no limit."""


def in_our_dialect(sent: dict[str, Any], own_fields: Container[str]) -> dict[str, Any]:
    """Respell a completion's or a chat's body with tomlm's names. Unsupported fields stay, to be refused by name."""
    fields = {
        name: value
        for name, value in sent.items()
        if value is not None and (name in own_fields or not _asks_nothing(name, value))
    }
    if fields.get("n_predict") == UNTIL_CONTEXT_IS_FULL:  # This one value is not a `max_tokens`.
        del fields["n_predict"]
        return _respelt(fields) | {"n_predict": UNTIL_CONTEXT_IS_FULL}
    return _respelt(fields)


def _asks_nothing(name: str, value: Any) -> bool:
    return name in IGNORED or (name in NEUTRAL and value == NEUTRAL[name])


def _respelt(fields: dict[str, Any]) -> dict[str, Any]:
    fields = read_structured_outputs(RequestOptions.under_own_names(fields))
    if "max_new_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_new_tokens")
    if "json_schema" in fields:
        if fields.get("response_format", {"type": "text"}) not in ({"type": "text"}, {"type": "json_object"}):
            raise RequestError(
                "response_format and another field each hold a schema. Give one.", param="response_format"
            )
        schema = parse_schema(fields.pop("json_schema"))
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    match fields.get("response_format"):
        case {"type": "json_object" | "json_schema", "schema": schema, **others} if not others:  # llama.cpp's form.
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    match fields.get("logit_bias"):
        case list(pairs) if all(map(_is_token_and_bias, pairs)):  # llama.cpp's form.
            fields["logit_bias"] = {str(token): bias for token, bias in pairs}
    match fields.get("stop"):
        case "":
            del fields["stop"]
        case list(stops):
            fields["stop"] = [stop for stop in stops if stop != ""]
    return fields


def _is_token_and_bias(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int)
