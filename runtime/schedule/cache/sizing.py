"""Works out how many pages each cache group gets, by arithmetic on the manifest alone."""

import bisect
import dataclasses
import math
from collections.abc import Callable

from tomlm.core.contract.manifest import CacheGroup, Manifest
from tomlm.core.errors import TomlmError

MAX_ELEMENTS = 2**31 - 1  # Kernels may address an array with 32 bits.
TOKENS_PER_RESUME_POINT = 256
"""Rings and state grow no further than to hold a window or a snapshot for this many tokens of the largest batch."""


@dataclasses.dataclass(frozen=True)
class PoolSize:
    pages: tuple[int, ...]
    """The number of pages in each cache group."""
    bytes: int
    """The size of the cache on each device."""
    max_context: int
    """The longest sequence that fits, which is at most the manifest's."""
    max_step_tokens: int | None = None
    """If set, the pool leaves no room for the scratch of a prefill bucket larger than this."""


def size_pool(manifest: Manifest, budget: int) -> PoolSize:
    """Share out at most `budget` bytes, and no more than the largest batch of the longest sequences could use.

    Rings and state decide how many sequences run and how many chats can go on. They get half, unless the full context
    needs it, and all that the other groups can't use.
    """
    groups, longest, batch = manifest.cache_groups, manifest.max_context, manifest.max_sequences
    growing = [group for group in groups if not group.is_bounded]
    bounded = [group for group in groups if group.is_bounded]
    context = _largest(longest, lambda tokens: manifest.cache_bytes_for(tokens) <= budget)
    if context == 0:
        raise TomlmError(
            f"The cache needs at least {manifest.cache_bytes_for(1):,} bytes, and {max(budget, 0):,} are "
            "available. Raise --kv-memory, free some memory, or shrink the weights with --quantize."
        )

    def bounded_pages(group: CacheGroup, sequences: int) -> int:
        # One sequence prefills at a time. The others hold only their windows.
        pages = group.pages_for(context) + (sequences - 1) * _steady_pages(group, context)
        return min(pages, 2 * batch * -(-context // group.page_size)) if group.layout == "ring" else pages

    def bounded_bytes(sequences: int) -> int:
        return sum(bounded_pages(group, sequences) * group.page_bytes for group in bounded)

    longest_bytes = sum(group.bytes_for(longest) for group in growing)
    share = max(budget // 2, budget - batch * longest_bytes)
    if context == longest:
        share = min(share, budget - longest_bytes)
    most = batch * max(longest // TOKENS_PER_RESUME_POINT, 4)
    sequences = max(_largest(most, lambda count: bounded_bytes(count) <= share), 1)

    rest = budget - bounded_bytes(sequences)
    row_bytes = sum(group.page_bytes for group in growing)  # One page of each group that grows.
    pages = []
    for group in groups:
        if group.is_bounded:
            wanted = bounded_pages(group, sequences)
        else:
            wanted = min(rest // row_bytes, batch * group.pages_for(longest))
        pages.append(min(wanted, *(MAX_ELEMENTS // math.prod(array.shape) for array in group.arrays)))
    sized = list(zip(groups, pages, strict=True))
    context = _largest(longest, lambda tokens: all(group.pages_for(tokens) <= count for group, count in sized))
    return PoolSize(tuple(pages), sum(group.page_bytes * count for group, count in sized), context)


def capacity(manifest: Manifest, pool: PoolSize, tokens: int, forks: int = 0) -> int:
    """How many sequences of this length the pool holds at once, each with this many short forks."""
    if tokens > pool.max_context:
        return 0
    tokens = max(tokens, 1)

    def sequences_in(group: CacheGroup, pages: int) -> int:
        copied = forks * (group.pages_for(tokens) if group.layout == "contiguous" else 1)
        return 1 + (pages - group.pages_for(tokens) - copied) // (_steady_pages(group, tokens) + copied)

    return min(map(sequences_in, manifest.cache_groups, pool.pages))


def _steady_pages(group: CacheGroup, tokens: int) -> int:
    """The pages that a sequence holds while it decodes."""
    if group.window is None or group.layout != "ring":
        return group.pages_for(tokens)
    return min(group.pages_for(tokens), group.pages_for(group.window) + 1)


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `most` that fits, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda count: not fits(count))
