"""On a CPU, offloaded experts live in a file, already tiled, which the kernels read through a bounded cache."""

import mmap
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.manifest import bytes_of
from tomlm.core.errors import TomlmError
from tomlm.core.files import cache_folder
from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.cpu.tiling import LINE


class ExpertFile:
    """A file with no name, so that it is never stale and goes when its last array does, however the process ends."""

    def __init__(self, stacks: Any, budget: int, cpu_build: str) -> None:
        """Make room for `stacks`, a tree of shapes. At most `budget` bytes of them will be in memory."""
        size = sum(_padded_bytes(leaf) for leaf in jax.tree.leaves(stacks))
        self._folder = cache_folder()  # The system's temporary folder may itself be in memory.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(self._folder).free) < size:
                raise OSError(f"they take {size:,} bytes and {free:,} are free")
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - `close` closes it.
            self._file.truncate(size)
            mapping = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self._refusal(error) from None
        self._bytes, self._used = np.frombuffer(mapping, np.uint8), 0
        address = self._bytes.ctypes.data
        library.watch_experts(cpu_build, address, size, budget)
        weakref.finalize(self._bytes, _forget, cpu_build, address, mapping)

    def add(self, form: Any, pieces: Iterable[Any]) -> Any:
        """Write a stack of this form from runs of its experts, and return it as views of the file."""
        starts = jax.tree.map(self._reserve, form)
        ends = jax.tree.leaves(starts)
        for piece in pieces:
            ends = [self._write(leaf, end) for leaf, end in zip(jax.tree.leaves(piece), ends, strict=True)]
        return jax.tree.map(self._view, form, starts)

    def close(self) -> None:
        """End the writing. The views stay valid."""
        self._file.close()

    def _reserve(self, leaf: jax.ShapeDtypeStruct) -> int:
        start = self._used
        self._used += _padded_bytes(leaf)
        return start

    def _write(self, array: np.ndarray, start: int) -> int:
        try:
            self._file.seek(start)
            self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise self._refusal(error) from None
        return start + array.nbytes

    def _view(self, leaf: jax.ShapeDtypeStruct, start: int) -> np.ndarray:
        view: np.ndarray = self._bytes[start : start + bytes_of(leaf)].view(leaf.dtype).reshape(leaf.shape)
        return view

    def _refusal(self, error: OSError) -> TomlmError:
        return TomlmError(
            f"Cannot keep the experts in {self._folder}: {error}. Set TOMLM_CACHE to a folder on a disk with room."
        )


def _forget(cpu_build: str, address: int, mapping: mmap.mmap) -> None:
    """This holds the mapping until the kernels have forgotten it, so that nothing else gets its address first."""
    library.forget_experts(cpu_build, address)


def _padded_bytes(leaf: jax.ShapeDtypeStruct) -> int:
    """Each array starts on a cache line, since JAX would copy one that does not."""
    return -(-bytes_of(leaf) // LINE) * LINE
