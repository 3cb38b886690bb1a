"""Sort the branches' caches into groups that can share a block table."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tomlm.compiler.layers.branch import CacheNeed
from tomlm.compiler.layers.layer import Layer
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.plan.layer import KvLayout
from tomlm.core.contract.manifest import CacheGroup, PageArray
from tomlm.core.errors import TomlmError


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


_Made = dict[tuple[int, str], list[tuple[CacheNeed, CachePlace]]]
"""The caches that each layer fills itself, by their labels."""


def lay_out(
    layers: Sequence[Layer],
    devices: Devices,
    forced: KvLayout | None,
    max_context: int,
    max_step_tokens: int,
    rollback: int = 0,
) -> CacheLayout:
    """Give each cache of each branch a place in a group.

    `forced` replaces the layouts that the spec asks for. Recurrent state gets room to roll back `rollback` tokens.
    """
    members: dict[_GroupKey, list[PageArray]] = {}

    def place(need: CacheNeed) -> CachePlace:
        key = _group_key(need, forced)
        arrays = members.setdefault(key, [])
        start = len(arrays)
        arrays += [PageArray(shape=page.shape, dtype=page.dtype.name) for page in need.pages]
        return CachePlace(list(members).index(key), slice(start, len(arrays)))

    places: list[dict[str, tuple[CachePlace, ...]]] = []
    made: _Made = defaultdict(list)
    for index, layer in enumerate(layers):
        here = {}
        for name, branch in layer.branches.items():
            if (lender := layer.plan.branches[name].cache_from) is not None:
                here[name] = places[lender][name]
                continue
            needs = [_with_rollback(need, rollback, name) for need in branch.cache_needs(devices)]
            borrowed = _borrow(needs, made, index)
            here[name] = tuple(borrowed[at] if at in borrowed else place(need) for at, need in enumerate(needs))
            for need, where in zip(needs, here[name], strict=True):
                if need.lender is None:
                    made[index, need.label].append((need, where))
        places.append(here)

    groups = []
    for (layout, window), arrays in members.items():
        page_size = max_context if layout == "state" else devices.profile.page_size
        width = math.ceil(max_context / page_size)
        if window is not None:  # One page more, since neither end of a window need fall on a page's edge.
            width = min(width, math.ceil((window + max_step_tokens) / page_size) + 1)
        group = CacheGroup(
            layout=layout,
            page_size=page_size,
            table_width=width,
            window=window,
            arrays=tuple(arrays),
            rollback=rollback if layout == "state" else 0,
        )
        groups.append(group)
    return CacheLayout(tuple(groups), tuple(places))


def _with_rollback(need: CacheNeed, tokens: int, branch: str) -> CacheNeed:
    if need.layout != "state" or not tokens:
        return need
    if need.with_rollback is None:
        raise TomlmError(f"The branch '{branch}' can't roll back its state, as drafting needs. Leave out --draft.")
    return dataclasses.replace(need, pages=need.with_rollback(tokens))


def _borrow(needs: Sequence[CacheNeed], made: _Made, layer: int) -> dict[int, CachePlace]:
    """The places of those needs that an earlier layer's caches meet."""
    wanted: dict[tuple[int, str], list[int]] = defaultdict(list)
    for at, need in enumerate(needs):
        if need.lender is not None:
            wanted[need.lender, need.label].append(at)
    places: dict[int, CachePlace] = {}
    for (lender, label), own in wanted.items():
        offered = made.get((lender, label), []) if lender < layer else []
        if [(need.pages, need.window) for need, _ in offered] != [(needs[at].pages, needs[at].window) for at in own]:
            raise TomlmError(
                f"Layer {layer} reads the cache of {label} from layer {lender}, which must come earlier, and fill one "
                "of its own in the same equation, with the same axes, window and kind of attention. Correct kv_from."
            )
        places |= {at: place for at, (_, place) in zip(own, offered, strict=True)}
    return places


def _group_key(need: CacheNeed, forced: KvLayout | None) -> _GroupKey:
    if need.layout == "state":
        return _GroupKey("state")
    layout = forced or need.layout
    if layout != "ring":
        return _GroupKey(layout)
    return _GroupKey("ring", need.window) if need.window else _GroupKey("paged")
