"""A model without its weights: the config, and the name and shape of each tensor."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tomlm.authoring import patterns
from tomlm.authoring.golden import Normal, read_golden
from tomlm.compiler.layers.network import Network
from tomlm.compiler.output import with_pooler
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.weights.match import Matcher, Matching
from tomlm.core.files import read_json
from tomlm.core.formats.orbax import find_tree
from tomlm.core.formats.published import Packing
from tomlm.core.formats.stores import Header
from tomlm.loading import hub
from tomlm.loading.locating import locate


@dataclasses.dataclass(frozen=True)
class Outline:
    config: dict[str, Any]
    headers: Mapping[str, Header] | None
    """None if only the config is known."""

    def match(self, bound: Bound) -> Matching:
        """Match the spec's weight map to the tensors. With no headers, every weight is missing."""
        bound = with_pooler(bound, Source(self.config))
        packing = Packing() if self.headers is None else Packing.of(self.config)
        return Matcher(bound, Network.plain(bound.plan).weight_requests()).match(self.headers or {}, packing)

    def describe(self, names: Iterable[str]) -> list[str]:
        """These tensors with their shapes, a line for each that repeats across layers and experts."""
        by_shape = defaultdict(list)
        for name in names:
            by_shape[(self.headers or {})[name].shape].append(name)
        return sorted(f"{each} {list(shape)}" for shape, alike in by_shape.items() for each in patterns.compress(alike))


def is_golden(name: str | Path) -> bool:
    return Path(name).suffix == ".json" and not read_json(Path(name)).keys().isdisjoint({"greedy_ids", "pooled"})


def read_source(name: str) -> Source:
    """The config of a hub id, a folder, a golden or a config file. No weight is fetched."""
    if is_golden(name):
        return Source(read_golden(name).config)
    if name.endswith(".json"):
        return Source(read_json(Path(name)))
    return Source.of(locate(name, weights=False))


def read_outline(name: str, config: str | None = None) -> Outline:
    """Outline a hub id, a folder, a golden or a config file. `config` is for a folder that has none of its own."""
    headers: Mapping[str, Header] | None = None
    if is_golden(name):
        headers = {
            tensor: Header(recipe.shape, np.dtype("float32" if isinstance(recipe, Normal) else "int64"))
            for pattern, recipe in read_golden(name).tensors.items()
            for tensor in patterns.expand(pattern)
        }
    elif not name.endswith(".json"):
        folder = locate(name, weights=False)
        if not os.path.exists(os.path.expanduser(name)):  # noqa: PTH110, PTH111 - As `locate` decides.
            headers = hub.fetch_headers(name)
        elif find_tree(folder) or any(folder.glob("*.safetensors*")):
            headers = Source({}, folder).open().headers
    return Outline(read_source(config or name).config, headers)
