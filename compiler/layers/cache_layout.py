"""Sort the branches' caches into groups that can share a block table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.layer import Layer
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.plan.layer import KvLayout
from tomlm.core.contract.manifest import CacheGroup, PageArray


@dataclasses.dataclass(frozen=True)
class CachePlace:
    """Where one cache of one branch is: its group, and its arrays among those of the group."""

    group: int
    arrays: slice


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[dict[str, tuple[CachePlace, ...]], ...]
    """For each layer and each of its branches, a place for each of the branch's needs."""


class _GroupKey(NamedTuple):
    """Caches that agree on these share a group."""

    layout: KvLayout | Literal["state"]
    window: int | None = None


def lay_out(
    layers: Sequence[Layer], devices: Devices, forced: KvLayout | None, max_context: int, max_step_tokens: int
) -> CacheLayout:
    """`forced` takes the place of the layouts that the spec asks for."""
    members: dict[_GroupKey, list[PageArray]] = {}

    def place(need: CacheNeed) -> CachePlace:
        key = _group_key(need, forced)
        arrays = members.setdefault(key, [])
        start = len(arrays)
        arrays += [PageArray(shape=page.shape, dtype=page.dtype.name) for page in need.pages]
        return CachePlace(list(members).index(key), slice(start, len(arrays)))

    places: list[dict[str, tuple[CachePlace, ...]]] = []
    for layer in layers:
        here = {}
        for name in layer.branches:
            lender = layer.plan.branches[name].cache_from
            if lender is None:
                here[name] = tuple(place(need) for need in layer.branches[name].cache_needs(devices))
            else:
                here[name] = places[lender][name]
        places.append(here)

    groups = []
    for (layout, window), arrays in members.items():
        page_size = max_context if layout == "state" else devices.profile.page_size
        width = math.ceil(max_context / page_size)
        if window is not None:  # One page more, since neither end of a window need fall on a page's edge.
            width = min(width, math.ceil((window + max_step_tokens) / page_size) + 1)
        groups.append(
            CacheGroup(layout=layout, page_size=page_size, table_width=width, window=window, arrays=tuple(arrays))
        )
    return CacheLayout(tuple(groups), tuple(places))


def _group_key(need: CacheNeed, forced: KvLayout | None) -> _GroupKey:
    if need.layout == "state":
        return _GroupKey("state")
    layout = forced or need.layout
    if layout != "ring":
        return _GroupKey(layout)
    return _GroupKey("ring", need.window) if need.window else _GroupKey("paged")
