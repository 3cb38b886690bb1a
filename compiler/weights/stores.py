"""Where tensors are stored: a pytree, an Orbax folder, or safetensors files. Each is read one tensor at a time."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tomlm.runtime.contract.errors import TomlmError
from tomlm.runtime.contract.files import member

SAMPLE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Store:
    headers: Mapping[str, Header]

    def read(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def sample(self, name: str) -> bytes:
        """A few bytes from the middle of a tensor."""
        flat = self.read(name).reshape(-1)
        return flat[flat.size // 2 :][: SAMPLE_BYTES // flat.itemsize].tobytes()

    def fingerprint(self) -> str:
        """Tells one set of weights from another without reading all of either. It is no guard against tampering."""
        digest = hashlib.sha256()
        for name, header in sorted(self.headers.items()):
            digest.update(f"{name} {header.shape} {header.dtype}".encode() + self.sample(name))
        return digest.hexdigest()


class TreeStore(Store):
    """A tensor's name is its path in the tree, joined by dots."""

    def __init__(self, tree: Any) -> None:
        self._leaves = {}
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not hasattr(leaf, "shape"):
                raise TomlmError(f"The weights hold a {type(leaf).__name__} at '{name}'. Pass a tree of arrays alone.")
            self._leaves[name.removesuffix(".value")] = leaf  # NNX keeps each array in a variable.
        self.headers = {name: Header(tuple(leaf.shape), np.dtype(leaf.dtype)) for name, leaf in self._leaves.items()}

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._leaves[name])


def is_orbax(folder: Path) -> bool:
    return (folder / "_METADATA").is_file()


def open_orbax(folder: Path) -> TreeStore:
    import orbax.checkpoint as ocp  # Slow to import, and rarely needed.

    for path in folder.rglob("*"):
        member(folder, str(path.relative_to(folder)))
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.metadata(folder.resolve()).item_metadata.tree
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return TreeStore(checkpointer.restore(folder.resolve(), restore_args=on_host))
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise TomlmError(f"Cannot read the Orbax checkpoint in {folder}: {error}. Save it again.") from None
