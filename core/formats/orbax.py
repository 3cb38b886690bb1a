"""An Orbax folder, checked from its metadata and read one tensor at a time.

Orbax itself restores a tree whole and takes seconds to import, so its storage library does the reading.
"""

import contextlib
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorstore

from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json
from tomlm.core.formats.stores import Header, Store, leaf_name, without_random_streams

logger = logging.getLogger(__name__)

METADATA = "_METADATA"
MAX_EXPANSION, MIN_ALLOWANCE = 64, 2**28
"""Orbax compresses, so a small file can claim any size. Real weights shrink by less than 3 times."""
MAX_CHUNKS = 2**16
WEIGHT_ITEMS = ("params", "model", "default", "state")
"""What people call the item with the weights, where a step holds several."""


def is_orbax(folder: Path) -> bool:
    return (folder / METADATA).is_file()


def find_tree(folder: Path) -> Path | None:
    """The Orbax tree that a folder stands for: itself, a CheckpointManager's step, or that manager's latest step."""
    if is_orbax(folder):
        return folder
    if any(folder.glob("*.safetensors*")):
        return None
    if steps := [path for path in folder.glob("[0-9]*/") if path.name.isdecimal()]:
        folder = member(folder, max(steps, key=lambda path: int(path.name)).name)
        logger.info("Using the latest step, %s.", folder)
        if is_orbax(folder):
            return folder
    items = sorted(path.parent.name for path in folder.glob(f"*/{METADATA}"))
    likely = items if len(items) == 1 else [item for item in items if item in WEIGHT_ITEMS]
    if items and len(likely) != 1:
        raise TomlmError(f"{folder} holds several trees: {', '.join(items)}. Name the folder of the weights' one.")
    return member(folder, likely[0]) if likely else None


class OrbaxStore(Store):
    """The tensors of an Orbax folder. Unless `may_be_compressed`, a compressed one is an error."""

    def __init__(self, folder: Path, may_be_compressed: bool = True) -> None:
        self._folder = folder
        files = {member(folder, str(path.relative_to(folder))).resolve() for path in folder.rglob("*")}
        self._stored_bytes = sum(file.stat().st_size for file in files if file.is_file())
        with self._explained():
            self._arrays = dict(_open_arrays(folder, may_be_compressed))
            self.headers = without_random_streams({name: _header(name, array) for name, array in self._arrays.items()})
        self._claimed_bytes = sum(header.nbytes for header in self.headers.values())

    def read(self, name: str) -> np.ndarray:
        if self._claimed_bytes > max(MAX_EXPANSION * self._stored_bytes, MIN_ALLOWANCE):
            raise TomlmError(
                f"{self._folder} claims {self._claimed_bytes:,} bytes of tensors, over {MAX_EXPANSION} times the "
                f"{self._stored_bytes:,} of its files. Download it again, or save it without compression."
            )
        if (size := self.headers[name].nbytes) > (free := psutil.virtual_memory().available):
            raise TomlmError(f"'{name}' in {self._folder} has {size:,} bytes, and {free:,} are free. Free some memory.")
        with self._explained():
            return np.asarray(self._arrays[name].read().result())

    def mapped(self) -> Store:
        return _MappedOrbaxStore(self)

    def raw_file(self, name: str) -> Path | None:
        """The file that holds a tensor's bytes and nothing else, as it does in an artifact."""
        array, header = self._arrays[name], self.headers[name]
        metadata = array.spec().to_json()["metadata"]
        is_raw = metadata.get("order") == "C" and metadata["compressor"] is None and metadata["dtype"][0] != ">"
        file = self._folder / name / ".".join("0" * len(header.shape))
        is_whole = is_raw and tuple(metadata["chunks"]) == header.shape and file.is_file()
        return file if is_whole and file.stat().st_size == header.nbytes else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TomlmError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = re.split(r" \[[\w ]+='", str(error))[0]  # tensorstore appends its spec and its source lines.
            raise TomlmError(
                f"Cannot read the Orbax checkpoint in {self._folder} ({type(error).__name__}: {cause}). Save it again."
            ) from None


class _MappedOrbaxStore(Store):
    def __init__(self, store: OrbaxStore) -> None:
        self.headers, self._store = store.headers, store

    def read(self, name: str) -> np.ndarray:
        file, header = self._store.raw_file(name), self.headers[name]
        if file is None:
            return self._store.read(name)
        return np.asarray(np.memmap(file, np.uint8, "r")).view(header.dtype).reshape(header.shape)


def _open_arrays(folder: Path, may_be_compressed: bool) -> Iterator[tuple[str, Any]]:
    metadata = read_json(folder / METADATA)
    # An OCDBT database names its own files. The file driver puts this path before each, and refuses any `..` in it.
    files = {"driver": "file", "path": f"{folder.resolve()}/"}
    is_database = (folder / "manifest.ocdbt").exists()
    root = tensorstore.KvStore.open({"driver": "ocdbt", "base": files} if is_database else files).result()
    spec: dict[str, Any] = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "fill_missing_data_reads": False,
    }
    if not may_be_compressed:
        spec["metadata"] = {"compressor": None}
    for leaf in metadata["tree_metadata"].values():
        path, kind = ".".join(str(each["key"]) for each in leaf["key_metadata"]), leaf["value_metadata"]["value_type"]
        if kind == "string":
            raise TomlmError(f"{folder} holds a string at '{path}'. Save a tree of arrays alone.")
        if kind not in ("None", "Dict", "List", "Tuple", "NamedTuple"):  # These stand for empty nodes.
            member(folder, path)
            yield leaf_name(path), tensorstore.open(spec, kvstore=root / f"{path}/", read=True).result()


def _header(name: str, array: Any) -> Header:
    """Chunks are unpacked whole, so they may not be larger than their tensor."""
    sides = list(zip(array.shape, array.chunk_layout.write_chunk.shape or (), strict=True))
    if any(chunk > max(size, 1) for size, chunk in sides):
        raise ValueError(f"'{name}' has chunks that are larger than itself")
    if math.prod(-(-size // chunk) for size, chunk in sides) > MAX_CHUNKS:
        raise ValueError(f"'{name}' has over {MAX_CHUNKS:,} chunks")
    return Header(tuple(array.shape), array.dtype.numpy_dtype)
