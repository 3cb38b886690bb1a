"""Sort the layers' caches into groups that can share a page table."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

import jax

from tomlm.compiler.layers.attention import AttentionModule
from tomlm.compiler.layers.layer import Layer
from tomlm.compiler.layers.recurrent import RecurrentModule
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.plan.attention import KvLayout
from tomlm.core.contract.manifest import CacheGroup, PageArray

_Kind = tuple[KvLayout | Literal["state"], int | None]


@dataclasses.dataclass(frozen=True)
class Place:
    group: int
    arrays: slice


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    places: tuple[dict[str, Place], ...]
    """For each layer, where each of its branches keeps its arrays."""


def lay_out(
    layers: Sequence[Layer], devices: Devices, forced: KvLayout | None, max_context: int, max_step_tokens: int
) -> CacheLayout:
    members: dict[_Kind, list[PageArray]] = {}
    places: list[dict[str, Place]] = []
    for layer in layers:
        here = {}
        for name, kind, pages in _needs(layer, devices, forced):
            arrays = members.setdefault(kind, [])
            here[name] = Place(list(members).index(kind), slice(len(arrays), len(arrays) + len(pages)))
            arrays += [PageArray(shape=page.shape, dtype=page.dtype.name) for page in pages]
        if layer.plan.kv_from is not None:
            here["attention"] = places[layer.plan.kv_from]["attention"]
        places.append(here)

    groups = []
    for (layout, window), arrays in members.items():
        page_size = max_context if layout == "state" else devices.kernels.page_size
        width = -(-max_context // page_size)
        if window is not None:  # One page more, since neither end of a window need fall on a page's edge.
            width = min(width, -(-(window + max_step_tokens) // page_size) + 1)
        groups.append(
            CacheGroup(layout=layout, page_size=page_size, table_width=width, window=window, arrays=tuple(arrays))
        )
    return CacheLayout(tuple(groups), tuple(places))


def _needs(
    layer: Layer, devices: Devices, forced: KvLayout | None
) -> Iterator[tuple[str, _Kind, tuple[jax.ShapeDtypeStruct, ...]]]:
    for name, branch in layer.branches.items():
        if isinstance(branch, RecurrentModule):
            yield name, ("state", None), branch.page_shapes(devices)
        elif isinstance(branch, AttentionModule) and layer.plan.kv_from is None:
            layout, window = forced or layer.plan.kv.layout, branch.shape.window
            kind: _Kind = (layout, None) if layout != "ring" else ("ring", window) if window else ("paged", None)
            yield name, kind, devices.kernels.page_shapes(branch.shape)
