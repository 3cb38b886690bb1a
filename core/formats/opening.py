"""Choose the store for a checkpoint."""

from pathlib import Path
from typing import Any

from tomlm.core.formats.orbax import OrbaxStore, find_tree
from tomlm.core.formats.safetensors import SafetensorsStore
from tomlm.core.formats.stores import Store, TreeStore


def open_store(weights: Path | Any) -> Store:
    """`weights` is a folder of safetensors, a folder that Orbax wrote, or a tree of arrays."""
    if not isinstance(weights, Path):
        return TreeStore(weights)
    tree = find_tree(weights)
    return OrbaxStore(tree) if tree else SafetensorsStore.in_folder(weights)
