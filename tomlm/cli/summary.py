"""The line that follows generated text."""

from collections.abc import Sequence

from tomlm.completion import Completion


def summarize(completions: Sequence[Completion]) -> str:
    tokens = sum(len(completion.token_ids) for completion in completions)
    parts = [f"{tokens} tokens in {max(completion.timings.total_seconds for completion in completions):.1f} s"]
    if len(completions) == 1:
        (only,) = completions
        if rate := only.timings.decode_tokens_per_second:
            parts.append(f"decoding {rate:.1f} a second")
        if cached := only.timings.cached_tokens:
            parts.append(f"{cached:,} of the prompt's {len(only.prompt_ids):,} cached")
    if any(completion.finish_reason == "length" for completion in completions):
        parts.append("cut off by --max-new-tokens or the context")
    return ", ".join(parts)
