"""Round a weight to int8, int4 or fp8.

This is NumPy, and every sum runs in a fixed order, so a checkpoint gives the same bits on every machine.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float16, Float32, Integer, Shaped

from tomlm.core.formats.matrix import Matrix

Quantization = Literal["int8", "int4", "fp8"]
Rows = Float32[np.ndarray, "rows inputs"]
Groups = Float32[np.ndarray, "size groups"]
PerGroup = Float32[np.ndarray, " groups"]

GROUP = 32
FP8_MAX = 448
INT4_REACHES = (7.0, 7.4, 7.8, 8.2, 8.6)
"""The levels that a group's largest weight is tried at. Past 8 it is clipped, which gives the rest finer steps."""
CHUNK = 1 << 17
"""Weights rounded at a time, so that the temporaries stay in cache."""


def group_size(encoding: Quantization, inputs: int) -> int:
    """How many inputs of a row share a scale. A row's last group may be shorter."""
    return inputs if encoding == "fp8" else GROUP


def quantize(weight: Float[np.ndarray, "*experts outputs inputs"], encoding: Quantization) -> Matrix:
    """Quantise an `[*experts, out, in]` weight. Raises ValueError if the encoding can't hold it."""
    inputs = weight.shape[-1]
    if encoding == "int4" and inputs % 2:
        raise ValueError(f"int4 packs inputs in pairs, and this weight has {inputs}")
    group = group_size(encoding, inputs)
    like = Matrix.abstract(weight.shape, weight.dtype, encoding, group)
    rows = weight.reshape(-1, inputs)
    values, scales = (np.empty((len(rows), leaf.shape[-1]), leaf.dtype) for leaf in (like.values, like.scales))
    step = max(CHUNK // inputs, 1)

    def convert(start: int) -> None:
        chunk = slice(start, start + step)
        with np.errstate(over="ignore", invalid="ignore"):  # Both end in a scale that is not finite.
            floats = rows[chunk].astype(np.float32)
            values[chunk], scales[chunk] = _to_fp8(floats) if encoding == "fp8" else _to_integers(floats, encoding)

    with ThreadPoolExecutor() as threads:
        list(threads.map(convert, range(0, len(rows), step)))
    if not np.isfinite(scales).all():
        raise ValueError(f"the weight holds NaN, infinity or a value too large for {encoding}")
    return Matrix(values.reshape(like.values.shape), scales.reshape(like.scales.shape), like.shape, encoding, group)


def _to_fp8(rows: Rows) -> tuple[Shaped[np.ndarray, "rows inputs"], Float32[np.ndarray, "rows 1"]]:
    scales = np.abs(rows).max(-1, keepdims=True) / np.float32(FP8_MAX)
    return np.clip(rows * _inverse(scales), -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn), scales


def _to_integers(
    rows: Rows, encoding: Quantization
) -> tuple[Integer[np.ndarray, "rows packed"], Float16[np.ndarray, "rows groups"]]:
    count, inputs = rows.shape
    # One group a column, so that a sum over a group is a few whole-vector additions.
    groups = np.pad(rows, ((0, 0), (0, -inputs % GROUP))).reshape(-1, GROUP).T.copy()
    low, high = groups.min(0), groups.max(0)
    # The negative side has one more level, so the scale takes the sign that puts the largest weight there.
    peaks = np.where(high > -low, -high, -low)
    levels = 128 if encoding == "int8" else 8
    scales = (peaks / levels if encoding == "int8" else _search(groups, peaks)).astype(np.float16)
    codes = _round(groups, scales.astype(np.float32), levels).astype(np.int8).T.reshape(count, -1)[:, :inputs]
    if encoding == "int4":
        nibbles = (codes + 8).view(np.uint8)
        return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales.reshape(count, -1)
    return codes, scales.reshape(count, -1)


def _search(groups: Groups, peaks: PerGroup) -> PerGroup:
    """The int4 scale of each group with the least squared error, among a few roundings refitted by least squares."""
    best: np.ndarray = peaks / np.float32(8)
    best_gain = np.zeros_like(peaks)
    for reach in INT4_REACHES:
        codes = _round(groups, peaks / np.float32(reach), 8)
        overlap = (codes * groups).sum(0)
        fitted = overlap / np.maximum((codes * codes).sum(0), 1)
        gain = overlap * fitted
        best, best_gain = np.where(gain > best_gain, fitted, best), np.maximum(gain, best_gain)
    return best


def _round(groups: Groups, scales: PerGroup, levels: int) -> Groups:
    codes: np.ndarray = groups * _inverse(scales)
    np.clip(np.rint(codes, out=codes), -levels, levels - 1, out=codes)
    return codes


def _inverse(scales: Float32[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    inverse: np.ndarray = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
    return inverse
