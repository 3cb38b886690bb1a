"""A part of a weight, such as one host's shard or a few experts of a stack."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from tomlm.core.formats.matrix import Matrix

Selection = Mapping[int, np.ndarray]
"""The ascending indices to keep along some axes. A packed matrix's columns must be one run of whole groups."""

WHOLE: Selection = MappingProxyType({})


def select(weight: Any, selection: Selection) -> Any:
    """Cut an array or an untiled `Matrix`. Nothing outside the selection is touched, and the result may be a view."""
    if not selection:
        return weight
    if not isinstance(weight, Matrix):
        return _select_array(weight, selection)
    column_axis = weight.values.ndim - 1
    if column_axis in selection:
        weight = _columns(weight, int(selection[column_axis][0]), int(selection[column_axis][-1]) + 1)
    leading = {axis: indices for axis, indices in selection.items() if axis != column_axis}
    weight = jax.tree.map(lambda leaf: _select_array(leaf, leading), weight)
    return dataclasses.replace(weight, shape=(*weight.values.shape[:-1], weight.shape[-1]))


def _columns(matrix: Matrix, start: int, stop: int) -> Matrix:
    inputs, stored, group = matrix.shape[-1], matrix.values.shape[-1], matrix.group
    values = matrix.values[..., start * stored // inputs : stop * stored // inputs]
    # Every other leaf has an entry for each group.
    by_group = dataclasses.replace(matrix, values=None)
    by_group = jax.tree.map(lambda leaf: leaf[..., start // group : -(-stop // group)], by_group)
    shape = (*matrix.shape[:-1], stop - start)
    return dataclasses.replace(by_group, values=values, shape=shape, group=stop - start if group == inputs else group)


def _select_array(array: np.ndarray, selection: Selection) -> np.ndarray:
    runs = {axis: slice(kept[0], kept[-1] + 1) for axis, kept in selection.items() if kept[-1] - kept[0] < len(kept)}
    array = array[tuple(runs.get(axis, slice(None)) for axis in range(array.ndim))]
    for axis in selection.keys() - runs.keys():
        # `take` would first copy the whole of an array that is not contiguous.
        array = array[(*[slice(None)] * axis, selection[axis])]
    return array
