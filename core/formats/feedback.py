"""Round a matrix to int4 so that its products with some inputs change least. This is GPTQ's idea.

Columns are rounded one at a time, and those that are still to come make up for each one's error, as far as their
inputs go together with its own. The result has the encoding of plain int4.
"""

import numpy as np
import scipy.linalg
from jaxtyping import Float, Float16, Float32, Int, Int8

from tomlm.core.formats import rounding
from tomlm.core.formats.encodings import CODECS
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.quantize import quantize

Rows = Float32[np.ndarray, "rows inputs"]
Columns = Float32[np.ndarray, "inputs outputs"]
Square = Float32[np.ndarray, "inputs inputs"]

LEVELS = 8
LONGEST_ROW = 4
"""A row of inputs is cut down to this many times the median length. A few tokens, such as a text's first, have
activations that are thousands of times the rest's, and the rounding would otherwise serve those alone."""
PRIOR_ROWS_PER_INPUT = 1.0
"""Beside the rows that were seen, this many are assumed in which the inputs are independent. The fewer were seen, the
nearer the rounding so stays to plain int4, and it does not fit their accidents."""
PRIOR_ROWS_FOR_SIZES = 16
"""Likewise, this many rows are assumed in which all inputs have the same size."""
BLOCK = 64
"""The columns that take the errors of all earlier ones in one matrix product."""
OUTPUTS_AT_A_TIME = 4096


class SeenInputs:
    """What one matrix was multiplied by. It holds the rows, until their Hessian `x.T @ x` takes less memory."""

    def __init__(self, width: int) -> None:
        self.count, self._width = 0, width
        self._rows: list[Rows] = []
        self._hessian: Square | None = None

    def add(self, x: Rows) -> None:
        """Raises ValueError if a row is not finite."""
        lengths = np.sqrt(np.einsum("ri,ri->r", x, x))
        if not np.isfinite(lengths).all():
            raise ValueError("its inputs hold NaN or infinity")
        if not lengths.any():
            return
        longest = LONGEST_ROW * np.median(lengths[lengths > 0])
        self._rows.append(x * (longest / np.maximum(lengths, longest))[:, None])
        self.count += len(x)
        if sum(map(len, self._rows)) >= self._width:
            self.hessian()

    def hessian(self) -> Square:
        if self._hessian is None:
            self._hessian = np.zeros((self._width, self._width), np.float32)
        if self._rows:
            rows = np.concatenate(self._rows) if len(self._rows) > 1 else self._rows[0]
            self._hessian += rows.T @ rows
            self._rows = []
        return self._hessian


def round_with_feedback(weight: Float[np.ndarray, "outputs inputs"], seen: SeenInputs) -> Matrix:
    """With no inputs seen, this is plain int4. Raises ValueError if int4 can't hold the weight."""
    if not seen.count:
        return quantize(weight, "int4")
    order, feedback, importance = _factor(seen.hessian(), seen.count)
    group, places = CODECS["int4"].group_size(len(order)), np.argsort(order)
    codes, scales = [], []
    for start in range(0, len(weight), OUTPUTS_AT_A_TIME):
        columns = weight[start : start + OUTPUTS_AT_A_TIME].T.astype(np.float32, order="C")
        with np.errstate(over="ignore", invalid="ignore"):  # Both end in a scale that is not finite.
            chosen = _scales(columns, importance[places], group)
        if not np.isfinite(chosen).all():
            raise ValueError("the weight holds NaN, infinity or a value too large for int4")
        codes.append(_sweep(columns[order], chosen.astype(np.float32), order // group, feedback)[places].T)
        scales.append(chosen.T)
    unsigned = (np.concatenate(codes) + LEVELS).view(np.uint8)
    values = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return Matrix.from_packed(values, weight.shape, "int4", group, scales=np.ascontiguousarray(np.concatenate(scales)))


def _factor(hessian: Square, count: int) -> tuple[Int[np.ndarray, " inputs"], Square, Float32[np.ndarray, " inputs"]]:
    """Sort the columns by the size of their inputs, and factor the Hessian as `feedback.T @ importance @ feedback`.

    `feedback[k, j]` is how much of column j's error an earlier column k takes on. `importance[k]` is the cost of the
    error that is then left in k.
    """
    squares = np.diag(hessian)
    sizes = (squares + PRIOR_ROWS_FOR_SIZES * squares.mean() / count) / (count + PRIOR_ROWS_FOR_SIZES)
    order = np.argsort(sizes, kind="stable")
    damped = hessian[np.ix_(order, order)]
    damped[np.diag_indices_from(damped)] += PRIOR_ROWS_PER_INPUT * len(sizes) * sizes[order]
    feedback = scipy.linalg.cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False).T
    pivots = np.diag(feedback).copy()
    feedback /= pivots[:, None]
    return order, feedback, (pivots / pivots.max()) ** 2


def _scales(
    columns: Columns, importance: Float32[np.ndarray, " inputs"], group: int
) -> Float16[np.ndarray, "groups outputs"]:
    """A group's scale is chosen before the sweep, since its columns are not rounded one after the other."""
    scales = [
        rounding.best_scales(columns[start : start + group], LEVELS, importance[start : start + group, None])
        for start in range(0, len(columns), group)
    ]
    return np.array(scales, np.float16)


def _sweep(
    columns: Columns,
    scales: Float32[np.ndarray, "groups outputs"],
    groups: Int[np.ndarray, " inputs"],
    feedback: Square,
) -> Int8[np.ndarray, "inputs outputs"]:
    """Round from the last column to the first, so that those with the largest inputs have most to make up for them."""
    codes, errors, inverses = np.empty(columns.shape, np.int8), np.empty_like(columns), rounding.inverse(scales)
    for stop in range(len(columns), 0, -BLOCK):
        start = max(stop - BLOCK, 0)
        targets = columns[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for k in reversed(range(start, stop)):
            target = targets[k - start] + feedback[k, k + 1 : stop] @ errors[k + 1 : stop]
            codes[k] = nearest = np.minimum(np.maximum(np.rint(target * inverses[groups[k]]), -LEVELS), LEVELS - 1)
            errors[k] = columns[k] - nearest * scales[groups[k]]
    return codes
