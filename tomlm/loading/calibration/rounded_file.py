"""Calibration rounds weights in the order of the layers. They wait in a file, since loading asks in another order."""

import os
import tempfile
import weakref
from collections.abc import Mapping

import jax
import numpy as np

from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.files import cache_folder
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import Selection, select


class RoundedFile:
    """The file has no name, so it goes when this does, however the process ends."""

    def __init__(self, weights: Mapping[str, WeightInfo]) -> None:
        self._weights = weights
        self._starts: dict[tuple[str, int], int] = {}
        self._folder = cache_folder()  # The system's temporary folder may itself be in memory.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - The finaliser closes it.
        except OSError as error:
            raise self._refusal(error) from None
        weakref.finalize(self, self._file.raw.close)

    def add(self, name: str, expert: int, matrix: Matrix) -> None:
        """A matrix that is not a stack counts as expert 0."""
        self._starts[name, expert] = self._file.tell()
        try:
            self._file.writelines([matrix.values.tobytes(), matrix.scales.tobytes()])
            self._file.flush()
        except OSError as error:
            raise self._refusal(error) from None

    def read(self, name: str, selection: Selection) -> Matrix:
        """Only the selected experts of a stack are read."""
        info = self._weights[name]
        if len(info.shape) == 2:
            weight = self._read_experts(name, [0]).take(0)
        else:
            weight = self._read_experts(name, selection.get(0, np.arange(info.shape[0])).tolist())
            selection = {axis: indices for axis, indices in selection.items() if axis}
        part: Matrix = select(weight, selection)
        return part

    def _read_experts(self, name: str, experts: list[int]) -> Matrix:
        info = self._weights[name]
        form = Matrix.abstract((len(experts), *info.shape[-2:]), info.dtype, "int4", info.group)
        stack: Matrix = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), form)
        for place, expert in enumerate(experts):
            os.preadv(self._file.fileno(), [stack.values[place], stack.scales[place]], self._starts[name, expert])
        return stack

    def _refusal(self, error: OSError) -> TomlmError:
        return TomlmError(
            f"Cannot keep the calibrated weights in {self._folder}: {error.strerror}. "
            "Set TOMLM_CACHE to a folder on a disk with room."
        )
