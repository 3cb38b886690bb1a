import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.core.formats.encodings import AFFINE
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels

TWIN = Kernels("cpu", "float32")
WITHOUT_VNNI = ("avx2", "avx512")
# Runs of every length that has a tile of its own, an idle expert, several tiles, and several bands.
SIZES = np.array([1, 2, 0, 3, 4, 5, 6, 7, 8, 17, 61], np.int32)
FORMATS = [
    ("float32", 0, 37),
    ("bfloat16", 0, 1031),
    ("int8", 32, 77),
    ("int8", 32, 5),
    ("int8", 64, 64),
    ("int4", 32, 78),
    ("fp4", 32, 96),
    ("fp8", 128, 130),
    ("fp8", 3, 20),
    ("fp8", 4096, 45),
    pytest.param(*AFFINE["Q3_K"], 256, id="Q3_K"),
    pytest.param(*AFFINE["NVFP4"], 80, id="NVFP4", marks=pytest.mark.full),
    pytest.param(Affine(7, "bfloat16", offset="zero_point", ordered=True), 48, 77, id="ragged", marks=pytest.mark.full),
    *(pytest.param(*form, 768, id=f"{name}-768", marks=pytest.mark.full) for name, form in AFFINE.items()),
    pytest.param(*AFFINE["int7"], 5, id="short", marks=pytest.mark.full),
]


def draw_matrix(shape, format, group):
    """Every code appears, subnormals included."""
    random = np.random.RandomState(0)
    if not group:
        return Matrix.plain(random.standard_normal(shape).astype(jnp.dtype(format)))
    if isinstance(format, Affine):
        return Matrix.random(np.random.default_rng(0), shape, format, group, 0.1)
    like = Matrix.abstract(shape, "float32", format, group)
    codes = random.randint(0, 256, like.values.shape).astype(np.uint8)
    if format == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    scales = random.uniform(120, 130, like.scales.shape) if format == "fp4" else random.randn(*like.scales.shape) / 999
    return dataclasses.replace(like, values=codes.view(like.values.dtype), scales=scales.astype(like.scales.dtype))


def draw_inputs(rows, inputs):
    """With long tails, as activations have."""
    return np.random.RandomState(1).standard_t(3, (rows, inputs)).astype(np.float32)


def as_bfloat16(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


def outliers_of(x, times_rms):
    """Each slab of 2,048 inputs has its own."""
    slabs = np.split(x**2, range(2048, x.shape[1], 2048), axis=1)
    return np.concatenate([slab > times_rms**2 * slab.mean(1, keepdims=True) for slab in slabs], axis=1)


def as_rounded(kernels, matrix, x):
    """The inputs after the rounding that docs/guides/quantization.md describes."""
    if kernels.dtype == "bfloat16" == matrix.values.dtype and kernels.cpu_build.endswith("bf16"):
        is_outlier = outliers_of(x, 4)
        assert is_outlier.any()
        return as_bfloat16(x) + is_outlier * as_bfloat16(x - as_bfloat16(x))
    largest = largest_input(kernels, matrix)
    if not (largest and kernels.dtype == "bfloat16" and kernels.cpu_build != "portable"):
        return x
    if largest == 127 and matrix.encoding in ("int8", "fp4"):
        is_outlier = outliers_of(x, 5)
        assert is_outlier.any() or x.shape[1] < 5**2
        by_pairs = matrix.encoding == "int8" and kernels.cpu_build in WITHOUT_VNNI
        return np.where(is_outlier, x, as_integers(np.where(is_outlier, 0, x), largest, by_pairs))
    if matrix.order is None:
        return as_integers(x, largest)
    orders = matrix.order[np.repeat(np.arange(len(SIZES)), SIZES)]
    rounded = as_integers(np.take_along_axis(x[: len(orders)], orders, 1), largest)
    return np.take_along_axis(rounded, orders.argsort(), 1)


def largest_input(kernels, matrix):
    fine = 32767 if kernels.cpu_build.startswith("avx") else 127  # Arm has no dot product of 16 bits.
    has_vnni = kernels.cpu_build not in WITHOUT_VNNI
    if isinstance(matrix.encoding, Affine):
        return fine if matrix.encoding.bits >= 7 or (matrix.encoding.table and not has_vnni) else 127
    return 127 if matrix.group == 32 and matrix.encoding in ("int4", "int8", "fp4") else None


def as_integers(x, largest, by_pairs=False):
    groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peaks = np.abs(groups).max(-1, keepdims=True)
    if by_pairs:
        peaks = np.maximum(peaks, np.abs(groups[..., ::2] + groups[..., 1::2]).max(-1, keepdims=True))
    return (np.rint(groups * (largest / peaks)) * (peaks / largest)).reshape(len(x), -1)[:, : x.shape[1]]


def widened(matrix):
    """Or the twin would round the inputs again, to meet bfloat16 weights."""
    return Matrix.plain(matrix.values.astype(np.float32)) if matrix.encoding == "plain" else matrix


def assert_close(actual, expected):
    # Tight enough to tell whether the inputs were rounded to 16 bits.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("format", "group", "inputs"), FORMATS)
def test_grouped_linear_equals_its_twin(builds, format, group, inputs):
    matrix, live = draw_matrix((len(SIZES), 149, inputs), format, group), SIZES.sum()
    x, twin = draw_inputs(live + 3, inputs), jax.jit(TWIN.grouped_linear)
    tiled = builds[0].tile(matrix)
    assert builds[0].tile(jax.eval_shape(lambda: matrix)) == jax.eval_shape(lambda: tiled)
    for kernels in [*builds, dataclasses.replace(builds[0], dtype="float32")]:
        expected = twin(as_rounded(kernels, matrix, x), widened(matrix), SIZES)
        assert_close(np.asarray(jax.jit(kernels.grouped_linear)(x, tiled, SIZES))[:live], np.asarray(expected)[:live])


@pytest.mark.parametrize("pair", [(1, 1), (-1, -1), (1, -1), (1, 0), (63.5, 63.5), (0.5, 126.5)], ids=str)
def test_the_largest_weights_and_inputs_overflow_no_sum(builds, pair):
    x, like = np.tile(np.float32(pair), (1, 16)), draw_matrix((16, 32), "int8", 32)
    codes = np.resize(np.int8([127, 127, 127, -128, -128, -128]), (16, 32))
    matrix = dataclasses.replace(like, values=codes, scales=np.ones_like(like.scales))
    for kernels in builds:
        product = jax.jit(kernels.linear)(x, kernels.tile(matrix), np.int32(1))
        np.testing.assert_allclose(product, x @ codes.T, atol=0.01 * np.abs(x).sum() * 128)


@pytest.mark.parametrize(("format", "group", "inputs"), FORMATS)
def test_embed_equals_its_twin_exactly(builds, format, group, inputs):
    matrix, ids = draw_matrix((37, inputs), format, group), np.array([36, 0, 15, 16, 36], np.int32)
    expected = jax.jit(TWIN.embed)(matrix, ids)
    for kernels in builds:
        np.testing.assert_array_equal(jax.jit(kernels.embed)(kernels.tile(matrix), ids), expected)


@pytest.mark.parametrize(
    ("format", "group"), [("bfloat16", 0), ("int8", 32), ("int4", 32), ("fp8", 16), AFFINE["Q2_K"]], ids=str
)
def test_a_row_does_not_depend_on_its_neighbours_and_padding_stays_finite(builds, format, group):
    x, matrix = draw_inputs(16, 64), builds[0].tile(draw_matrix((130, 64), format, group))
    x[1, 40] = x[12:] = np.nan
    for linear in (jax.jit(kernels.linear) for kernels in builds):
        alone, together = (np.asarray(linear(x, matrix, np.int32(live))) for live in (1, 12))
        np.testing.assert_array_equal(alone[0], together[0])
        assert np.isnan(together[1]).all()
        assert np.isfinite(together[2:]).all()


@pytest.mark.parametrize(
    ("format", "group"),
    [("int8", 32), *(pytest.param(*form, marks=pytest.mark.full) for form in [("bfloat16", 0), ("fp8", 96)])],
)
def test_long_rows_are_summed_in_slabs_whatever_their_number(builds, format, group):
    x, matrix = draw_inputs(130, 2048 + 77), draw_matrix((330, 2048 + 77), format, group)
    for kernels in builds:
        linear, tiled = jax.jit(kernels.linear), kernels.tile(matrix)
        alone, together = (np.asarray(linear(x, tiled, np.int32(live))) for live in (1, 130))
        assert_close(together, jax.jit(TWIN.linear)(as_rounded(kernels, matrix, x), widened(matrix), np.int32(130)))
        np.testing.assert_array_equal(alone[0], together[0])


@pytest.mark.parametrize(
    ("format", "group", "half"), [("int4", 32, 96), ("float32", 0, 40), (*AFFINE["Q3_K"], 32)], ids=str
)
def test_swiglu_gates_the_halves_of_linear(builds, format, group, half):
    x, matrix = 9 * draw_inputs(9, 256), builds[0].tile(draw_matrix((2 * half, 256), format, group))
    for kernels, live in itertools.product(builds, np.int32([1, 8])):
        gate, up = np.split(np.asarray(jax.jit(kernels.linear)(x, matrix, live), np.float64), 2, axis=1)
        assert_close(jax.jit(kernels.swiglu)(x, matrix, live), gate * (1 + np.tanh(gate / 2)) / 2 * up)


def test_several_threads_may_call_at_once(builds):
    kernels, x = builds[0], draw_inputs(8, 256)
    matrix, linear = kernels.tile(draw_matrix((512, 256), "float32", 0)), jax.jit(kernels.linear)
    expected = np.asarray(linear(x, matrix, np.int32(8)))

    def agrees(power):
        return np.array_equal(linear(x * np.float32(2**power), matrix, np.int32(8)), expected * 2**power)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(agrees, list(range(8)) * 25))


def test_an_untiled_matrix_is_refused(builds):
    with pytest.raises(ValueError, match="tile"):
        jax.jit(builds[0].linear)(draw_inputs(1, 16), draw_matrix((16, 16), "float32", 0), np.int32(1))
