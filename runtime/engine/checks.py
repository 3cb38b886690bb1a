"""Refuses what the engine could never serve, and says why. The device would clamp a bad index and say nothing."""

import math
from collections.abc import Collection

from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.runtime.prompt_images import PromptImages
from tomlm.runtime.request import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Adapter, Probe, Request


def check_request(request: Request, manifest: Manifest, max_context: int) -> None:
    sampling, prompt = request.sampling, request.prompt_ids
    if not prompt:
        raise TomlmError("The prompt is empty. Give at least one token.")
    ranges = {
        "max_new_tokens": (request.max_new_tokens, 0, math.inf),
        "min_new_tokens": (request.min_new_tokens, 0, math.inf),
        "n": (request.n, 1, math.inf),
        "top_logprobs": (request.top_logprobs, 0, MAX_TOP_LOGPROBS),
        "temperature": (sampling.temperature, 0, math.inf),
        "top_k": (sampling.top_k, 0, math.inf),
        "top_p": (sampling.top_p, 0, 1),
        "min_p": (sampling.min_p, 0, 1),
        "repetition_penalty": (sampling.repetition_penalty, 1e-30, math.inf),
        "presence_penalty": (sampling.presence_penalty, -math.inf, math.inf),
        "frequency_penalty": (sampling.frequency_penalty, -math.inf, math.inf),
        "no_repeat_ngram_size": (sampling.no_repeat_ngram_size, 0, math.inf),
        "The number of logit biases": (len(sampling.logit_bias), 0, MAX_LOGIT_BIASES),
        **{f"logit_bias[{token}]": (bias, -math.inf, math.inf) for token, bias in sampling.logit_bias.items()},
    }
    for name, (value, low, high) in ranges.items():
        if not low <= value <= high:
            raise TomlmError(f"{name} is {value}. Give a number from {low} to {high}.")
    check_ids(prompt, "The prompt", manifest)
    check_ids(sampling.logit_bias.keys(), "logit_bias", manifest)
    what = f"The prompt's {len(prompt):,} tokens and {request.max_new_tokens:,} new ones"
    _check_length(len(prompt) + request.max_new_tokens, what, manifest, max_context)
    _check_adapter(request.adapter, manifest)
    if request.images is not None and request.images.sees_whole_tiles:
        _check_spans(request.images, len(prompt), manifest)


def check_probe(probe: Probe, manifest: Manifest, max_context: int) -> None:
    if not (probe.context_ids or probe.branches) or not all(branch.ids for branch in probe.branches):
        raise TomlmError("A probe or one of its branches is empty. Give at least one token.")
    check_ids(probe.context_ids, "The context", manifest)
    for branch in probe.branches:
        check_ids(branch.ids, "A branch", manifest)
        for index, candidates in branch.reads:
            if not 0 <= index < len(branch.ids):
                raise TomlmError(f"A branch of {len(branch.ids)} tokens is read at {index}. Give an index inside it.")
            check_ids(candidates, "A list of candidates", manifest)
    longest = max((len(branch.ids) for branch in probe.branches), default=0)
    what = f"The context's {len(probe.context_ids):,} tokens and a branch's {longest:,}"
    _check_length(len(probe.context_ids) + longest, what, manifest, max_context)
    _check_adapter(probe.adapter, manifest)


def check_ids(ids: Collection[int], what: str, manifest: Manifest) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < manifest.vocab_size:
            raise TomlmError(f"{what} holds the token id {token}. Use ids from 0 to {manifest.vocab_size - 1}.")


def _check_length(length: int, what: str, manifest: Manifest, max_context: int) -> None:
    if length > manifest.max_context:
        raise TomlmError(
            f"{what} make {length:,}, and the context holds {manifest.max_context:,}. Shorten or crop the prompt, "
            "ask for fewer tokens, or raise --max-context if the model allows it."
        )
    if length > max_context:
        needed = manifest.cache_bytes_for(length)
        raise TomlmError(
            f"{what} make {length:,}, which need {needed:,} bytes of cache, and the pool holds a context of "
            f"{max_context:,}. Shorten or crop the prompt, ask for fewer tokens, or raise --kv-memory."
        )


def _check_spans(images: PromptImages, prompt_tokens: int, manifest: Manifest) -> None:
    """Tokens that see each other have to run in one step, and before the step in which samples fork."""
    longest = max(len(tile.span) for tile in images.tiles)
    if longest > manifest.max_prefill_tokens:
        raise TomlmError(
            f"An image's {longest:,} tokens attend to each other, so they must fit one step, which holds "
            f"{manifest.max_prefill_tokens:,}. Raise --max-step-tokens."
        )
    if images.tiles[-1].span.stop == prompt_tokens:
        raise TomlmError("The prompt ends with an image whose tokens attend to each other. Put some text after it.")


def _check_adapter(adapter: Adapter | None, manifest: Manifest) -> None:
    if adapter is None:
        return
    if not manifest.adapter_slots:
        raise TomlmError("This model has no adapter slots. Load it with --max-adapters 1 or more.")
    for name, (down, up) in adapter.factors.items():
        site, rank = manifest.slotted_sites.get(name), len(down)
        if site is None or (down.shape, up.shape) != ((rank, site.inputs), (site.outputs, rank)):
            raise TomlmError(f"The adapter's '{name}' does not fit this model. Use the model that it was trained on.")
        if rank > manifest.adapter_rank:
            raise TomlmError(
                f"The adapter has rank {rank} and the slots hold {manifest.adapter_rank}. "
                f"Load the model with --adapter-rank {rank}."
            )
