"""The scheduler's choices: how a step's rows and tokens are divided, who gives way, and how large a step is.

A sequence is preempted only for an older one, because it yields, or because its request has others running. Any one
sequence fits the pool, so all finish.
"""

import math
from collections import Counter
from collections.abc import Container

from tomlm.core.contract.drafter import TAPS
from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.runtime.schedule.lineup import Lineup
from tomlm.runtime.schedule.sequence import Sequence, Ticket

MAX_BURST = 8
"""A burst is a decode step that gives each sequence several tokens in one dispatch. It gives at most this many."""
MAX_BURST_STOPS = 16
"""How many of a sequence's stop ids the device is told of during a burst."""
BURST_BYTES = 2**31
"""A burst reads at most this much of weights, which keeps it to about a tenth of a second."""
LONG_STEP_TOKENS = 64
"""A burst decodes at most this many tokens in all. On a CPU, nothing is planned behind a step that has as many."""
PROMPT_SHARE = 1 / 8
"""Beside other requests, each prompt adds this share of the largest step to what a step may prefill."""
CHUNK_STEP = 32
"""Limits on a chunk are rounded up to this many tokens."""
QUERIES_PER_KEY = 4
"""About how many query heads read each cached element."""
SMALL_MODEL_WEIGHTS = 2**27
"""A model is taken to have at least this many weights, since a smaller one's steps are short anyway."""


def longest_burst(manifest: Manifest, bucket: Bucket) -> int:
    """How many tokens a step in this bucket may decode for each sequence.

    A CPU's cores are the host's too, so there the cost of a dispatch can't be hidden. It can only be shared.
    """
    can_burst = (
        manifest.profile.is_host
        and bucket.phase == "decode"
        and manifest.programs["decode"].outputs.keys() <= {"hidden", TAPS}  # A burst returns only its tokens.
    )
    if not can_burst:
        return 1
    step_tokens = manifest.max_prefill_tokens
    in_ring = step_tokens // 2  # A ring has room for one step's tokens, and two bursts may be under way.
    # A drafter caches all of a burst's tokens in one prefill.
    in_all = LONG_STEP_TOKENS if manifest.drafter is None else min(LONG_STEP_TOKENS, step_tokens)
    return max(min(BURST_BYTES // manifest.weight_bytes, in_all // bucket.sequences, in_ring, MAX_BURST), 1)


class Policy:
    """A policy only chooses, and changes nothing. A step takes decoding sequences first, and then prompts."""

    def __init__(self, manifest: Manifest) -> None:
        by_size = sorted(manifest.buckets, key=lambda bucket: bucket.tokens)
        self._prefill_buckets = [bucket for bucket in by_size if bucket.phase == "prefill"]
        self._decode_buckets = [bucket for bucket in by_size if bucket.phase == "decode"]
        self._longest_bursts = {bucket.sequences: longest_burst(manifest, bucket) for bucket in self._decode_buckets}
        self._is_host = manifest.profile.is_host
        self._attention_cost = _attention_cost(manifest) if self._is_host else 0  # A GPU pays for the whole bucket.
        self.max_tokens = self._prefill_buckets[-1].tokens
        self.max_rows = self._prefill_buckets[-1].sequences
        self._drafter, self._prefill_again_past = manifest.drafter, manifest.prefill_again_past
        self.hashes_next_token = manifest.drafter is not None and manifest.drafter.reads_next_token
        """Whether a block's pages depend on the token after the block too, so that its hash must cover that."""

    def divide_rows(
        self, decoding: list[Sequence], prompts: list[Sequence], next_to_start: Sequence | None
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Split the decoding sequences into those that get a row, and those that get one only if prompts leave it.

        Each request gets a row for its first sequence, then each for its second, and so on.
        """
        wanted = len({each.ticket for each in prompts})
        if len(decoding) + wanted + (next_to_start is not None) <= self.max_rows:
            return decoding, []
        sizes: Counter[Ticket] = Counter()
        ranks = {}
        for sequence in decoding:
            ranks[sequence] = sizes[sequence.ticket]
            sizes[sequence.ticket] += 1
        # A new request takes a row only from one that has more than it would, or over half of them.
        largest = max(sizes.values(), default=0)
        if next_to_start is not None and largest > min(next_to_start.ticket.sequences, self.max_rows // 2):
            wanted += 1
        rows = min(max(self.max_rows - wanted, len(sizes)), self.max_rows)
        chosen = set(sorted(decoding, key=ranks.__getitem__)[:rows])
        return [each for each in decoding if each in chosen], [each for each in decoding if each not in chosen]

    def prefill_budget(self, prompts: int, is_shared: bool) -> float:
        """What the prompts in a step may cost in all. A step that other requests wait for is kept short."""
        share = max(self.max_tokens * PROMPT_SHARE, CHUNK_STEP)
        return min(share * max(prompts, 1), self.max_tokens) if is_shared else self.max_tokens

    def token_cost(self, position: int) -> float:
        """The cost of prefilling a token at this position, where the first token costs 1."""
        return 1 + position * self._attention_cost

    def longest_chunk(self, position: int, budget: float) -> int:
        """How many tokens from this position on the budget pays for."""
        return math.ceil(budget / self.token_cost(position) / CHUNK_STEP) * CHUNK_STEP

    def next_to_preempt(self, lineup: Lineup, needy: Sequence, placed: Container[Sequence]) -> Sequence | None:
        """Who gives up pages for the needy sequence: one that yields, or the youngest, which may be the needy one.

        A request takes no pages from one with fewer sequences than it has running. Return None if all that it could
        take from already have chunks in the step. The needy sequence then sits the step out.
        """
        younger = lineup.running[lineup.running.index(needy) + 1 :]
        younger = [each for each in younger if each.ticket.sequences >= needy.ticket.running]
        if not younger:
            return self.next_to_displace(lineup) or needy
        return self.next_to_displace(lineup) or next((each for each in reversed(younger) if each not in placed), None)

    def next_to_make_way(self, lineup: Lineup, waiting: Sequence) -> Sequence | None:
        """Who gives up pages so that a waiting sequence can start, if some request runs more samples than it would.

        That is the youngest sample of the request that runs the most, unless a sequence yields.
        """
        samples = (each for each in reversed(lineup.running) if each.ticket.running > waiting.ticket.sequences)
        victim = max((each for each in samples if each.is_decoding), key=lambda each: each.ticket.running, default=None)
        return None if victim is None else self.next_to_displace(lineup) or victim

    def next_to_displace(self, lineup: Lineup) -> Sequence | None:
        """The youngest sequence that yields. It gives up its pages and adapter slot to any that doesn't."""
        return next(filter(lineup.yields, reversed(lineup.running)), None)

    def burst(self, sequences: list[Sequence], bucket: Bucket) -> int:
        """How many tokens a decode step should give each sequence in one dispatch, given that nothing waits."""
        burst = self._longest_bursts[bucket.sequences]
        for sequence in sequences:
            sampler = sequence.item.sampler
            if sampler is None or sampler.is_masked:
                return 1
            # Bursts start short, so that the first words appear at once.
            burst = min(burst, sequence.length - len(sequence.item.prompt))
            # All of a burst's tokens share one mask, so it must end where stop ids become allowed.
            if sequence.length < sampler.min_length:
                burst = min(burst, sampler.min_length - sequence.length)
        return max(burst, 1)

    def room(self, sequence: Sequence) -> int:
        """How many tokens after its present ones a sequence may run in the same step."""
        room, threshold = sequence.item.max_length - sequence.length - 1, self._prefill_again_past
        if threshold is not None and sequence.length <= threshold:
            return min(room, threshold - sequence.length)  # Past it, the cached tokens mean something else.
        return room

    def lookahead(self, depth: int) -> int:
        """How many slots past a chunk's end the model's drafter writes, to guess this many tokens."""
        assert self._drafter is not None
        return self._drafter.slots_ahead(depth)

    def is_long(self, tokens: int) -> bool:
        """Whether a step of this many tokens should end before the next is planned, so that new requests join that."""
        return self._is_host and tokens >= LONG_STEP_TOKENS

    def bucket(self, tokens: int, rows: int, can_decode: bool) -> Bucket:
        """The smallest bucket that holds the step, from the decode program if that can run it."""
        buckets = self._decode_buckets + self._prefill_buckets if can_decode else self._prefill_buckets
        return next(bucket for bucket in buckets if bucket.tokens >= tokens and bucket.sequences >= rows)


def _attention_cost(manifest: Manifest) -> float:
    """The cost of attending to one more token, as a share of multiplying a token by every weight."""
    weights = sum(math.prod(info.shape) for info in manifest.weights.values())
    growing = [group for group in manifest.cache_groups if not group.is_bounded]
    elements = sum(math.prod(array.shape) / group.page_size for group in growing for array in group.arrays)
    return QUERIES_PER_KEY * elements * manifest.tp / max(weights, SMALL_MODEL_WEIGHTS)
