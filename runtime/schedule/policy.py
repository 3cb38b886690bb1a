"""The scheduler's choices: who goes first, who gives way, and how large a step is.

Sequences are served oldest first and preempted youngest first. Any one of them fits the pool, so all of them finish.
"""

from collections.abc import Iterable

from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.runtime.schedule.sequence import Sequence

MAX_BURST, MAX_BURST_STOPS = 8, 16
BURST_BYTES = 2**31
"""A burst reads at most this much of weights, which keeps it to about a tenth of a second."""


def longest_burst(manifest: Manifest) -> int:
    """How many tokens one step may decode for a lone sequence.

    A CPU's cores are the host's too, so there the cost of a dispatch can't be hidden. It can only be shared.
    """
    can_burst = (
        manifest.profile.is_host
        and Bucket(phase="decode", tokens=1, sequences=1) in manifest.buckets
        and manifest.programs["decode"].outputs.keys() == {"hidden"}  # A burst keeps nothing but its tokens.
    )
    return max(min(BURST_BYTES // manifest.weight_bytes, MAX_BURST), 1) if can_burst else 1


class Policy:
    """Makes choices and changes nothing. A step takes the running sequences in order, and then starts more."""

    def __init__(self, manifest: Manifest) -> None:
        by_size = sorted(manifest.buckets, key=lambda bucket: bucket.tokens)
        self._prefill_buckets = [bucket for bucket in by_size if bucket.phase == "prefill"]
        self._decode_buckets = [bucket for bucket in by_size if bucket.phase == "decode"]
        self._longest_burst = longest_burst(manifest)
        self.max_tokens = self._prefill_buckets[-1].tokens
        self.max_rows = self._prefill_buckets[-1].sequences

    def next_to_start(self, waiting: Iterable[Sequence]) -> Sequence | None:
        """The first interactive sequence in the queue, or else its head. None overtakes it, even with no room."""
        return min(waiting, key=lambda sequence: sequence.item.is_background, default=None)

    def next_to_preempt(self, running: list[Sequence]) -> Sequence:
        """The youngest sequence. The choice must not be one that already has a chunk in the step being planned."""
        return running[-1]

    def burst(self, running: list[Sequence], waiting: int) -> int:
        """How many tokens the next step should decode in one dispatch. Only a lone sequence gets more than one."""
        if len(running) > 1 or waiting:
            return 1
        sampler = running[0].item.sampler
        if sampler is None or sampler.has_penalty or sampler.is_masked or len(sampler.stop_ids) > MAX_BURST_STOPS:
            return 1
        generated = running[0].length - len(running[0].item.prompt)
        # Bursts start short, so that the first words appear at once.
        burst = max(min(self._longest_burst, self.max_tokens, generated), 1)
        # All of a burst's tokens share one mask, so it must end where stop ids become allowed.
        too_short_by = sampler.min_length - running[0].length
        return min(burst, too_short_by) if too_short_by > 0 else burst

    def bucket(self, tokens: int, rows: int, can_decode: bool) -> Bucket:
        """The smallest bucket that holds the step, from the decode program if that can run it."""
        buckets = self._decode_buckets + self._prefill_buckets if can_decode else self._prefill_buckets
        return next(bucket for bucket in buckets if bucket.tokens >= tokens and bucket.sequences >= rows)
