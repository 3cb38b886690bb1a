"""Named tensors whose shapes are known before any is read, and the simplest such store: a pytree."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.matrix import Matrix

SAMPLE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Header:
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _: dataclasses.KW_ONLY
    encoding: NamedEncoding | Affine = "plain"
    """For a file that packs its own tensors, what `Store.read_packed` gives. `shape` then counts weights."""
    group: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Store:
    """Named tensors that are read one at a time. Each file format is a subclass, and `opening.py` picks among them."""

    headers: Mapping[str, Header]

    def read(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def mapped(self) -> "Store":
        """The same tensors, of which only the pages that get used are read, if the format allows that."""
        return self

    def read_packed(self, name: str) -> Matrix:
        """A tensor whose header names an encoding."""
        raise NotImplementedError

    def sample(self, name: str) -> bytes:
        """A few bytes from the middle of a tensor."""
        flat = self.read(name).reshape(-1)
        return flat[flat.size // 2 :][: SAMPLE_BYTES // flat.itemsize].tobytes()

    def fingerprint(self) -> str:
        """A hash that tells one set of weights from another without reading them whole. It won't show tampering."""
        digest = hashlib.sha256()
        for name, header in sorted(self.headers.items()):
            digest.update(f"{name} {header.shape} {header.dtype}".encode() + self.sample(name))
        return digest.hexdigest()


class TreeStore(Store):
    """A tensor's name is its path in the tree, joined by dots."""

    def __init__(self, tree: Any) -> None:
        self._leaves = {}
        keys = set()
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not hasattr(leaf, "shape"):
                raise TomlmError(f"The weights hold a {type(leaf).__name__} at '{name}'. Pass a tree of arrays alone.")
            if jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                keys.add(leaf_name(name))
            else:
                self._leaves[leaf_name(name)] = leaf
        headers = {name: Header(tuple(leaf.shape), np.dtype(leaf.dtype)) for name, leaf in self._leaves.items()}
        self.headers = without_random_streams(headers, keys)

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._leaves[name])


def leaf_name(path: str) -> str:
    return path.removesuffix(".value")  # NNX keeps each array in a variable.


def without_random_streams(headers: Mapping[str, Header], typed_keys: Collection[str] = ()) -> dict[str, Header]:
    """Leave out NNX's random streams, such as a Dropout's. Each is a `key` and a `count`, and neither is a weight."""
    unsigned = {name for name, header in headers.items() if header.dtype == np.uint32}
    streams = set()
    for name in (*unsigned, *typed_keys):
        count = name.removesuffix("key") + "count"
        if name.rpartition(".")[2] == "key" and count in unsigned:
            streams |= {name, count}
    return {name: header for name, header in headers.items() if name not in streams}
