"""Schemes whose codes are integers, with a scale and perhaps a zero point for each group."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from jaxtyping import UInt8

from tomlm.core.formats import bits
from tomlm.core.formats.affine import Affine, FloatName
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.schemes.scheme import (
    Form,
    Grid,
    Headers,
    Scheme,
    Stored,
    activation_order,
    companion,
    expect,
    float_name,
    module_of,
    present,
)
from tomlm.core.formats.stores import Store

WORD_BITS = 32
AWQ_PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}
"""Where in its word AWQ puts each output."""


@dataclasses.dataclass(frozen=True)
class IntegerScheme(Scheme):
    """The settings are the config's. A tensor's own shapes overrule them where they can, as a layer may differ."""

    bits: int
    group: int
    """0 for a whole row."""
    has_zero_points: bool = True

    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        return _encoding(self.bits, "float16", self.has_zero_points), min(self.group or inputs, inputs)


@dataclasses.dataclass(frozen=True)
class TransposedScheme(IntegerScheme):
    """What GPTQ and AWQ share: `qweight`, `scales` and `qzeros` are `[in, out]`, with the zero points in words."""

    def find(self, name: str, headers: Headers) -> Stored | None:
        if not name.endswith(".qweight"):
            return None
        module = module_of(name)
        scales = companion(name, headers, f"{module}.scales")
        zeros, groups_of_inputs = f"{module}.qzeros", f"{module}.g_idx"
        has_zeros = self.has_zero_points or zeros in headers
        for each in present(headers, name, scales, zeros):
            if len(headers[each].shape) != 2 or 0 in headers[each].shape:
                raise ValueError(f"'{each}' has the shape {list(headers[each].shape)}, but a matrix was expected.")
        groups, outputs = headers[scales].shape
        width = WORD_BITS * headers[zeros].shape[1] // outputs if zeros in headers else self.bits
        inputs = self.count_inputs(name, headers, outputs, width)
        if has_zeros:
            expect(zeros, headers, (groups, math.ceil(outputs * width / WORD_BITS)), "int32")
        if groups_of_inputs in headers:
            expect(groups_of_inputs, headers, (inputs,), "int32", "int64")
        is_declared = self.group > 0 and math.ceil(inputs / self.group) == groups
        group = min(self.group, inputs) if is_declared else inputs // groups
        expect(scales, headers, (math.ceil(inputs / max(group, 1)), outputs))
        encoding, shape = _encoding(width, float_name(scales, headers), has_zeros), (outputs, inputs)
        order = functools.partial(activation_order, name=groups_of_inputs, group=group)

        def repack(store: Store) -> Matrix:
            arrays = {"scales": store.read(scales).T}
            if has_zeros:
                arrays["offsets"] = self.zero_points(store.read(zeros), width)[:, :outputs].T
            return _matrix(self.rows(store.read(name), width), shape, encoding, group, order(store), arrays)

        # AutoGPTQ gave every map a bias, of zeros if the model has none.
        companions = present(headers, scales, zeros, groups_of_inputs, f"{module}.bias")
        return Stored(name, shape, encoding, group, companions, repack, keeps_transposition=False, order=order)

    def count_inputs(self, name: str, headers: Headers, outputs: int, width: int) -> int:
        """Check the tensor of codes, and return the inputs that it has."""
        raise NotImplementedError

    def rows(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "outputs bytes"]:
        """Each output's codes, end to end."""
        raise NotImplementedError

    def zero_points(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "groups outputs"]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class GptqScheme(TransposedScheme):
    """A word of `qweight` holds neighbouring inputs. `g_idx` may give each input a group out of turn."""

    WIDTHS = (2, 3, 4, 8)

    zeros_are_lowered: bool = True
    """The first format stores each zero point less one. `gptq_v2` stores it as it is."""
    lowered_by_word: bool = False
    """GPTQModel lowers a whole word at once, so a zero point of 0 borrows from its neighbour."""

    def count_inputs(self, name: str, headers: Headers, outputs: int, width: int) -> int:
        if width not in self.WIDTHS:
            raise ValueError(f"'{name}' has codes of {width} bits, but GPTQ is read with 2, 3, 4 or 8.")
        expect(name, headers, (headers[name].shape[0], outputs), "int32")
        return headers[name].shape[0] * WORD_BITS // width

    def rows(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "outputs bytes"]:
        return _as_bytes(words.T)

    def zero_points(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "groups outputs"]:
        largest = (1 << width) - 1
        if self.zeros_are_lowered and self.lowered_by_word and WORD_BITS % width == 0:
            one_in_each_code = np.uint32(0xFFFFFFFF // largest)
            return _unpack_words(words.view(np.uint32) + one_in_each_code, width)
        zeros: np.ndarray = (_unpack_words(words, width) + np.uint8(self.zeros_are_lowered)) & np.uint8(largest)
        return zeros


@dataclasses.dataclass(frozen=True)
class AwqScheme(TransposedScheme):
    """A word of `qweight` or `qzeros` holds neighbouring outputs, the even ones first."""

    def count_inputs(self, name: str, headers: Headers, outputs: int, width: int) -> int:
        if width not in AWQ_PLACES:
            raise ValueError(f"'{name}' has codes of {width} bits, but AWQ is read with 4 or 8.")
        expect(name, headers, (headers[name].shape[0], outputs * width // WORD_BITS), "int32")
        return headers[name].shape[0]

    def rows(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "outputs bytes"]:
        inputs, places = len(words), AWQ_PLACES[width]
        rows = np.empty((words.shape[1], len(places), bits.packed_bytes(inputs, width)), np.uint8)

        def convert(chunk: slice) -> None:
            own = np.ascontiguousarray(words[:, chunk].T)
            for output, place in enumerate(places):
                codes = (own >> (width * place)).astype(np.uint8) & np.uint8((1 << width) - 1)
                rows[chunk, output] = bits.pack(codes, width)

        bits.in_chunks(convert, len(rows), inputs)
        return rows.reshape(-1, rows.shape[-1])

    def zero_points(self, words: np.ndarray, width: int) -> UInt8[np.ndarray, "groups outputs"]:
        by_word = _unpack_words(words, width).reshape(*words.shape, -1)
        return by_word[..., AWQ_PLACES[width]].reshape(len(words), -1)


@dataclasses.dataclass(frozen=True)
class CompressedScheme(IntegerScheme):
    """compressed-tensors' signed integers: in the words of `weight_packed`, or a byte each in `weight`."""

    block_rows: int = 1

    def find(self, name: str, headers: Headers) -> Stored | None:
        header, module = headers[name], module_of(name)
        in_words = name.endswith(".weight_packed") and header.dtype == np.int32
        if not (in_words or header.dtype == np.int8) or len(header.shape) < 2:
            return None
        *stack, rows, stored_columns = header.shape
        width = self.bits if in_words else 8
        inputs = stored_columns * WORD_BITS // width if in_words else stored_columns
        shape, scales = (*stack, rows, inputs), companion(name, headers, f"{module}.weight_scale")
        blocks = [(self.block_rows, self.group)] if self.group else [(1, inputs), (rows, inputs)]
        grid = Grid.fitting(scales, headers, shape, blocks)
        zeros, groups_of_inputs = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
        has_zeros = self.has_zero_points or zeros in headers
        zeros_in_words = zeros in headers and headers[zeros].dtype == np.int32 and in_words
        if zeros_in_words:
            expect(zeros, headers, (*stack, math.ceil(rows * width / WORD_BITS), grid.size[-1]))
        elif has_zeros:
            expect(zeros, headers, headers[scales].shape, "int8", "int32")
        if groups_of_inputs in headers:
            expect(groups_of_inputs, headers, (inputs,), "int32", "int64")
        encoding = _encoding(width, float_name(scales, headers), has_zeros)
        order = functools.partial(activation_order, name=groups_of_inputs, group=grid.columns)

        def repack(store: Store) -> Matrix:
            # Words hold each integer raised by half its range, and bytes hold it signed.
            middle, codes = np.uint8(1 << (width - 1)), _as_bytes(store.read(name))
            arrays = {"scales": grid.by_row(store.read(scales))}
            if zeros_in_words:
                arrays["offsets"] = _unpack_words(store.read(zeros).mT, width)[..., :rows].mT
            elif has_zeros:
                arrays["offsets"] = grid.by_row(store.read(zeros).astype(np.uint8)) + middle
            return _matrix(codes if in_words else codes + middle, shape, encoding, grid.columns, order(store), arrays)

        companions = present(headers, scales, zeros, groups_of_inputs, f"{module}.weight_shape")
        return Stored(name, shape, encoding, grid.columns, companions, repack, order=order)


def _encoding(width: int, scale_dtype: FloatName, has_zero_points: bool) -> Affine:
    if has_zero_points:
        return Affine(width, scale_dtype, offset="zero_point")
    return Affine(width, scale_dtype, zero=1 << (width - 1))


def _matrix(
    rows: np.ndarray, shape: tuple[int, ...], encoding: Affine, group: int, order: Any, arrays: dict[str, np.ndarray]
) -> Matrix:
    """The matrix with these packed rows. With an activation order, its columns are sorted into their groups."""
    size = bits.packed_bytes(shape[-1], encoding.bits)
    rows = bits.widened(rows[..., :size], size)
    if order is None:
        return Matrix.from_packed(rows, shape, encoding, group, **arrays)
    codes = bits.unpack(rows, encoding.bits).take(order, axis=-1)
    return Matrix.from_codes(codes, dataclasses.replace(encoding, ordered=True), group, order=order, **arrays)


def _as_bytes(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint8)


def _unpack_words(words: np.ndarray, width: int) -> np.ndarray:
    packed = _as_bytes(words)
    return bits.unpack(bits.widened(packed, packed.shape[-1] + -packed.shape[-1] % width), width)
