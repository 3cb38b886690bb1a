import numpy as np
import pytest

from tomlm.core.formats import feedback
from tomlm.core.formats.feedback import SeenInputs, round_with_feedback
from tomlm.core.formats.quantize import quantize

INPUTS = 100  # Its last group and its last block are short.
random = np.random.default_rng(0)
WEIGHT = random.standard_normal((48, INPUTS), np.float32)
MIXING = random.standard_normal((INPUTS, INPUTS), np.float32) * np.float32(0.9) ** np.arange(INPUTS, dtype="f")[:, None]


def rows(count, seed):
    return np.random.default_rng(seed).standard_normal((count, INPUTS), np.float32) @ MIXING


def rounded(*batches, weight=WEIGHT):
    seen = SeenInputs(INPUTS)
    for batch in batches:
        seen.add(batch)
    return round_with_feedback(weight, seen)


def share_of_plain_error(matrix):
    """On inputs that it has not seen."""
    ours, plain = (rows(2000, 99) @ (each.to_numpy() - WEIGHT).T for each in (matrix, quantize(WEIGHT, "int4")))
    return np.square(ours).sum() / np.square(plain).sum()


@pytest.mark.parametrize(("count", "most"), [(1, 1.05), (8, 1), (60, 0.7), (2000, 0.3)])
def test_more_inputs_leave_less_error_and_few_do_no_harm(count, most):
    assert share_of_plain_error(rounded(rows(count, 1))) < most


def test_it_is_the_textbook_algorithm():
    """After each column, all the rest move to their least-squares optimum, by the inverse of the Hessian."""
    x = rows(500, 1).astype(float)
    matrix, hessian = rounded(x.astype(np.float32)), x.T @ x
    sizes = (np.diag(hessian) + 16 * np.diag(hessian).mean() / 500) / 516
    inverse = np.linalg.inv(hessian + np.diag(INPUTS * sizes))
    weight, scales = WEIGHT.astype(float), matrix.scales.astype(float).repeat(32, axis=1)
    for column in np.argsort(-sizes):
        nearest = np.clip(np.rint(weight[:, column] / scales[:, column]), -8, 7) * scales[:, column]
        weight -= np.outer(weight[:, column] - nearest, inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
    np.testing.assert_allclose(matrix.to_numpy(), weight, atol=1e-5)


def test_a_few_huge_rows_do_not_take_over():
    x = rows(2000, 1)
    x[::100, 7] = 1e4
    assert share_of_plain_error(rounded(x)) < 0.35


@pytest.mark.parametrize("batches", [[], [np.zeros((5, INPUTS), np.float32)]])
def test_with_no_inputs_it_is_plain_int4(batches):
    np.testing.assert_array_equal(rounded(*batches).to_numpy(), quantize(WEIGHT, "int4").to_numpy())


def test_inputs_and_outputs_may_come_in_pieces(monkeypatch):
    x = rows(500, 1)
    whole = rounded(x).to_numpy()
    monkeypatch.setattr(feedback, "OUTPUTS_AT_A_TIME", 20)
    assert (rounded(x[:30], x[30:60], x[60:450], x[450:]).to_numpy() == whole).mean() > 0.99


def test_dead_inputs_and_groups_of_zeros_are_rounded():
    x, weight = rows(500, 1), WEIGHT.copy()
    x[:, 40:], weight[:, :32] = 0, 0
    result = rounded(x, weight=weight).to_numpy()
    assert not result[:, :32].any()
    assert np.abs(result - weight).max() < 1


def test_what_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="its inputs hold NaN"):
        rounded(np.full((2, INPUTS), np.nan, np.float32))
    with pytest.raises(ValueError, match="too large for int4"):
        rounded(rows(8, 1), weight=WEIGHT * 1e7)
