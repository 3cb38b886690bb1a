"""The general encoding, and the ways in which a matrix is cut and joined."""

import jax
import numpy as np
import pytest

from tests.core.formats.encodings import AFFINE
from tomlm.core.contract.manifest import Split, WeightInfo
from tomlm.core.formats import bits
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import select


@pytest.mark.parametrize("width", range(1, 9))
def test_codes_are_packed_end_to_end_from_the_lowest_bit(width):
    codes = np.random.default_rng(0).integers(0, 1 << width, (2, 3, 24), np.uint8)
    each_bit = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little").reshape(2, 3, -1)
    packed = bits.pack(codes, width)
    np.testing.assert_array_equal(packed, np.packbits(each_bit, axis=-1, bitorder="little"))
    np.testing.assert_array_equal(bits.unpack(packed, width), codes)
    np.testing.assert_array_equal(bits.unpack_traced(packed, width), codes)


def test_a_weight_is_its_code_times_its_scales_plus_its_offsets():
    matrix = Matrix.from_codes(
        np.arange(8, dtype=np.uint8)[None],
        Affine(3, "int8", zero=1, offset="added", factor_dtype="float16", block=4, ordered=True),
        group=2,
        scales=np.int8([1, 2, 3, -4]),
        offsets=np.int8([0, 1, 2, 3]),
        factors=np.float16([1, 0.5]),
        offset_factors=np.float16([10, 100]),
        order=np.int32([7, 0, 1, 2, 3, 4, 5, 6]),
    )
    expected = [[0, 12, 14, 204.5, 206, 290, 288, -1]]
    np.testing.assert_array_equal(matrix.to_numpy(), expected)
    np.testing.assert_array_equal(jax.jit(lambda matrix: matrix.unpack(np.float32))(matrix), expected)


@pytest.mark.parametrize("name", AFFINE)
def test_a_cut_through_groups_and_blocks_changes_no_weight(name):
    encoding, group = AFFINE[name]
    matrix = Matrix.random(np.random.default_rng(0), (2, 3, 768), encoding, group, 1)
    split = Split(axis=2, over="tp", parts=((768, 8),))
    info = WeightInfo(shape=matrix.shape, dtype="float32", encoding=encoding, group=group, splits=(split,))
    shares = [select(matrix, {2: columns}) for columns in np.split(np.arange(768), 8)]
    np.testing.assert_array_equal(np.concatenate([each.to_numpy() for each in shares], -1), matrix.to_numpy())
    assert jax.eval_shape(lambda: shares[-1]) == info.share(8, 1)
    assert WeightInfo.model_validate_json(info.model_dump_json()) == info


def test_each_band_of_a_mixed_matrix_is_cut_into_shares():
    random = np.random.default_rng(0)
    matrix = Matrix.of_bands(
        [Matrix.random(random, (4, 256), *AFFINE["Q4_K"], 1), Matrix.plain(np.ones((2, 256), "f"))]
    )
    split = Split(axis=0, over="tp", parts=((4, 2), (2, 1)))
    info = WeightInfo(shape=(6, 256), dtype="float32", encoding=matrix.encoding, splits=(split,))
    share = select(matrix, {0: np.arange(2, 6)})
    np.testing.assert_array_equal(share.to_numpy(), matrix.to_numpy()[2:])
    assert jax.eval_shape(lambda: share) == info.share(2, 1)
    assert WeightInfo.model_validate_json(info.model_dump_json()) == info
