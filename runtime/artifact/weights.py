"""An artifact's weights: a row of Orbax checkpoints, each small enough to hold in memory while it is written."""

import dataclasses
import errno
import functools
import logging
import resource
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.orbax import OrbaxStore
from tomlm.core.formats.selection import WHOLE, Selection, select
from tomlm.core.formats.stores import Header, Store
from tomlm.runtime.artifact.folder import COMPILE_AGAIN

WEIGHTS = "weights"
PART_BYTES = 128 * 2**20
_BYTES_BESIDE_A_WEIGHT = 32 * 2**10  # Its folders, headers and last blocks.


def write_weights(artifact: Path, compiled: CompiledSpec, advance: Callable[[int, int], None]) -> None:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_about_us)
    parts = list(_parts(compiled.manifest.weights))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_compression=False)) as checkpointer:
        for index, names in enumerate(parts):
            advance(index, len(parts))
            _check_space(artifact, [compiled.manifest.weights[name] for part in parts[index:] for name in part])
            tree = {name: _arrays(compiled.read_weight(name)) for name in names}
            _check_file_size(tree)
            part = artifact / WEIGHTS / f"{index:04}"
            checkpointer.save(part, tree)
            (part / "commit_success.txt").write_text("Committed.\n")  # Orbax's own note gives away our path.
    advance(len(parts), len(parts))


class StoredWeights:
    """Reads one weight at a time, and checks it against the manifest."""

    def __init__(self, artifact: Path, files: Sequence[str], weights: Mapping[str, WeightInfo]) -> None:
        for name, info in weights.items():
            try:
                info.abstract()
            except (ArithmeticError, IndexError, TypeError, ValueError):
                raise TomlmError(f"The manifest in {artifact} gives {name} no valid form. {COMPILE_AGAIN}") from None
        self._artifact = artifact
        self._weights = weights
        self._listed = frozenset(files)

    def __call__(self, name: str, selection: Selection = WHOLE) -> Any:
        if name not in self._weights:
            raise TomlmError(f"{self._artifact} lacks the weight {name}. {COMPILE_AGAIN}")
        expected = self._weights[name].abstract()
        if not isinstance(expected, Matrix):
            return select(self._read(name, expected, selection), selection)
        bands = []
        for prefix, band in _prefixed_bands(expected):
            arrays: dict[str, Any] = {
                part: self._read(f"{name}.{prefix}{part}", shape, selection) for part, shape in band.arrays().items()
            }
            bands.append(dataclasses.replace(band, **arrays))
        return select(Matrix.of_bands(bands), selection)

    @functools.cached_property
    def _stores(self) -> dict[str, Store]:
        """The part that holds each array."""
        stores: dict[str, Store] = {}
        for part in sorted((self._artifact / WEIGHTS).glob("[0-9]*")):
            for path in part.glob("*/*"):  # The chunks, which would change a weight.
                is_listed = path.relative_to(self._artifact).as_posix() in self._listed
                if path.name[0].isdigit() and not is_listed:
                    raise TomlmError(f"{path} was added after the artifact was made. Remove it.")
            # We never compress, and a stranger's small file could unpack to any size.
            store = OrbaxStore(part, may_be_compressed=False)
            stores |= dict.fromkeys(store.headers, store)
        return stores

    def _read(self, name: str, expected: jax.ShapeDtypeStruct, selection: Selection) -> np.ndarray:
        store = self._stores.get(name)
        if store is None or store.headers[name] != Header(expected.shape, expected.dtype):
            raise TomlmError(f"{self._artifact} does not hold {name} as its manifest describes it. {COMPILE_AGAIN}")
        return (store.mapped() if selection else store).read(name)


def _check_file_size(tree: Mapping[str, Any]) -> None:
    """Each array becomes one file. Orbax leaves its other writes running when one fails, so find out before."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and any(array.nbytes > limit for array in jax.tree.leaves(tree)):
        raise OSError(errno.EFBIG, "A weight is larger than a file may be")


def _parts(weights: Mapping[str, WeightInfo]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, info in weights.items():
        if names and size + info.nbytes > PART_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += info.nbytes
    yield names


def _check_space(artifact: Path, unwritten: Sequence[WeightInfo]) -> None:
    """A write that fails inside Orbax also prints tracebacks from its threads."""
    size, free = sum(info.nbytes + _BYTES_BESIDE_A_WEIGHT for info in unwritten), shutil.disk_usage(artifact).free
    if size > free:
        raise TomlmError(
            f"The weights need {size / 1e6:,.1f} MB on the disk, and {free / 1e6:,.1f} MB is free. "
            "Free some space, or name a folder on a larger disk."
        )


def _arrays(weight: Any) -> Any:
    if not isinstance(weight, Matrix):
        return weight
    return {prefix + part: array for prefix, band in _prefixed_bands(weight) for part, array in band.arrays().items()}


def _prefixed_bands(matrix: Matrix) -> list[tuple[str, Matrix]]:
    """Each band, and what the names of its arrays begin with."""
    return [(f"band{index}_" if index else "", band) for index, band in enumerate(matrix.bands)]


def _is_about_us(record: logging.LogRecord) -> bool:
    """Orbax warns that a format we turned off is not there, and logs the errors that it then raises."""
    return not any(text in str(record.msg) for text in ("Skipping merge of OCDBT", "_SignalingThread.run() raised"))
