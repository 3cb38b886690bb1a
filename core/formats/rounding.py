"""Round groups of weights to integers that share a scale.

This is NumPy, and every sum runs in a fixed order, so a checkpoint gives the same bits on every machine.
"""

import numpy as np
from jaxtyping import Float16, Float32, Int8

Groups = Float32[np.ndarray, "size *#groups"]
PerGroup = Float32[np.ndarray, "*groups"]

INT4_REACHES = (7.0, 7.4, 7.8, 8.2, 8.6)
"""The levels that a group's largest weight is tried at. Past 8 it is clipped, which gives the rest finer steps."""


def to_integers(
    rows: Float32[np.ndarray, "rows inputs"], group: int, levels: int, search: bool
) -> tuple[Int8[np.ndarray, "rows inputs"], Float16[np.ndarray, "rows groups"]]:
    """Codes from `-levels` to `levels - 1`, and their scales. `search` tries several scales, which pays at 4 bits."""
    count, inputs = rows.shape
    # One group a column, so that a sum over a group is a few whole-vector additions.
    groups = np.pad(rows, ((0, 0), (0, -inputs % group))).reshape(-1, group).T.copy()
    scales = (best_scales(groups, levels) if search else _peaks(groups) / levels).astype(np.float16)
    codes = _round(groups, scales.astype(np.float32), levels).astype(np.int8)
    return codes.T.reshape(count, -1)[:, :inputs], scales.reshape(count, -1)


def inverse(scales: Float32[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    """One over each scale, and 0 for a group of zeros."""
    inverses: np.ndarray = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-37)
    return inverses


def best_scales(groups: Groups, levels: int, importance: Groups | None = None) -> PerGroup:
    """The scale of each group with the least squared error, among a few roundings refitted by least squares.

    `importance` is what each weight's squared error counts for.
    """
    peaks = _peaks(groups)
    best: np.ndarray = peaks / np.float32(levels)
    best_gain = np.zeros_like(peaks)
    for reach in INT4_REACHES:
        codes = _round(groups, peaks / np.float32(reach), levels)
        weighted = codes if importance is None else codes * importance
        overlap = (weighted * groups).sum(0)
        fitted = overlap / np.maximum((weighted * codes).sum(0), np.finfo(np.float32).tiny)
        gain = overlap * fitted
        best, best_gain = np.where(gain > best_gain, fitted, best), np.maximum(gain, best_gain)
    return best


def _peaks(groups: Groups) -> PerGroup:
    """The negative side has one more level, so the scale takes the sign that puts the largest weight there."""
    low, high = groups.min(0), groups.max(0)
    peaks: np.ndarray = np.where(high > -low, -high, -low)
    return peaks


def _round(groups: Groups, scales: PerGroup, levels: int) -> Groups:
    codes: np.ndarray = groups * inverse(scales)
    np.clip(np.rint(codes, out=codes), -levels, levels - 1, out=codes)
    return codes
