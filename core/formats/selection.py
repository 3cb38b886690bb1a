"""A part of a weight, such as one host's shard or a few experts of a stack."""

import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import Mixed
from tomlm.core.formats.matrix import BLOCK_ARRAYS, GROUP_ARRAYS, ROW_ARRAYS, Matrix, code_bits

Selection = Mapping[int, np.ndarray]
"""The ascending indices to keep along some axes. A packed matrix's columns must be one run."""

WHOLE: Selection = MappingProxyType({})


def select(weight: Any, selection: Selection) -> Any:
    """Cut an array or an untiled `Matrix`, or their abstract shapes.

    Nothing outside the selection is touched, and the result may be a view.
    """
    if not selection:
        return weight
    if not isinstance(weight, Matrix):
        return _select_array(weight, selection)
    if weight.encoding == "plain":
        return Matrix.plain(_select_array(weight.values, selection))
    if isinstance(weight.encoding, Mixed):
        return _select_bands(weight, selection)
    row_axis, column_axis = len(weight.shape) - 2, len(weight.shape) - 1
    if column_axis in selection:
        weight = _columns(weight, int(selection[column_axis][0]), int(selection[column_axis][-1]) + 1)
    leading = {axis: indices for axis, indices in selection.items() if axis <= row_axis}
    experts = {axis: indices for axis, indices in selection.items() if axis < row_axis}
    shape = tuple(len(leading[axis]) if axis in leading else size for axis, size in enumerate(weight.shape))
    cut = weight.remade(ROW_ARRAYS, lambda name: _select_array(getattr(weight, name), leading), shape)
    return cut.remade(["order"], lambda name: _select_array(weight.order, experts), shape)


def within(indices: np.ndarray, start: int, size: int) -> np.ndarray:
    """The indices that fall in a run, counted from its start."""
    inside: np.ndarray = indices[(start <= indices) & (indices < start + size)] - start
    return inside


def regroup(matrix: Matrix, group: int, block: int, columns: range) -> Matrix:
    """The scales and factors of some columns, for groups and blocks that each lie within one of the matrix's own."""

    def entries(name: str, span: int, own_span: int) -> Any:
        chosen = np.arange(columns.start, columns.stop, span) // own_span
        return _select_array(getattr(matrix, name), {len(matrix.shape) - 1: chosen})

    inputs, encoding = matrix.shape[-1], matrix.encoding
    regrouped = matrix.remade(GROUP_ARRAYS, lambda name: entries(name, group, matrix.group), matrix.shape)
    if isinstance(encoding, Affine):
        spans = block or inputs, encoding.block or inputs
        regrouped = regrouped.remade(BLOCK_ARRAYS, lambda name: entries(name, *spans), matrix.shape)
        encoding = dataclasses.replace(encoding, block=block)
    return dataclasses.replace(regrouped, encoding=encoding, group=group)


def _select_bands(matrix: Matrix, selection: Selection) -> Matrix:
    row_axis = len(matrix.shape) - 2
    rows = selection.get(row_axis, np.arange(matrix.shape[row_axis]))
    bands, first_row = [], 0
    for band in matrix.bands:
        if (own_rows := within(rows, first_row, band.shape[row_axis])).size:
            bands.append(select(band, {**selection, row_axis: own_rows}))
        first_row += band.shape[row_axis]
    return Matrix.of_bands(bands)


def _columns(matrix: Matrix, start: int, stop: int) -> Matrix:
    """An affine group or block that the cut goes through becomes smaller ones. Other groups must be whole."""
    group, block, width = matrix.group, 0, code_bits(matrix.encoding)
    if isinstance(matrix.encoding, Affine):
        group = math.gcd(group, start, stop)
        block = math.gcd(matrix.encoding.block, start, stop) if matrix.encoding.block else 0
    if matrix.group == matrix.shape[-1]:  # One scale a row stays one scale a row.
        group = stop - start
    regrouped, shape = regroup(matrix, group, block, range(start, stop)), (*matrix.shape[:-1], stop - start)
    kept = {"values": np.arange(start * width // 8, stop * width // 8), "order": np.arange(start, stop)}
    arrays = matrix.arrays()
    return regrouped.remade(
        list(kept), lambda name: _select_array(arrays[name], {arrays[name].ndim - 1: kept[name]}), shape
    )


def _select_array(array: Any, selection: Selection) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        shape = [len(selection[axis]) if axis in selection else size for axis, size in enumerate(array.shape)]
        return jax.ShapeDtypeStruct(shape, array.dtype)
    runs = {axis: slice(kept[0], kept[-1] + 1) for axis, kept in selection.items() if (np.diff(kept) == 1).all()}
    array = array[tuple(runs.get(axis, slice(None)) for axis in range(array.ndim))]
    for axis in selection.keys() - runs.keys():
        # `take` would first copy the whole of an array that is not contiguous.
        array = array[(*[slice(None)] * axis, selection[axis])]
    return array
