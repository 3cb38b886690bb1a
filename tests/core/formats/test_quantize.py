import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.formats.encodings import CODECS
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.quantize import quantize

ENCODINGS = ["int8", "int4", "fp8"]


def draw(*shape):
    return np.random.RandomState(0).standard_normal(shape).astype(np.float32)


def error(matrix, weight):
    return np.sqrt(np.mean((np.asarray(jax.jit(lambda m: m.unpack(jnp.float32))(matrix)) - weight) ** 2))


@pytest.mark.parametrize(("encoding", "bound"), [("int8", 0.006), ("int4", 0.09), ("fp8", 0.03)])
def test_a_ragged_stack_has_the_abstract_shapes_and_a_small_error(encoding, bound):
    weight = draw(3, 21, 70)
    weight[1, 4] = 0
    matrix = quantize(weight, encoding)
    abstract = Matrix.abstract(weight.shape, weight.dtype, encoding, CODECS[encoding].group_size(70))
    assert jax.eval_shape(lambda: matrix) == abstract
    assert error(matrix, weight) < bound


def test_the_int4_search_beats_scaling_by_the_largest_weight():
    weight = draw(512, 32)
    scales = np.take_along_axis(weight, np.abs(weight).argmax(-1)[:, None], -1) / -8
    plain = np.clip(np.rint(weight / scales), -8, 7) * scales
    assert error(quantize(weight, "int4"), weight) < 0.96 * np.sqrt(np.mean((plain - weight) ** 2))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_bits_do_not_depend_on_how_the_work_is_cut(encoding, monkeypatch):
    weight = draw(300, 32).astype(jnp.bfloat16)
    whole = quantize(weight, encoding)
    monkeypatch.setattr("tomlm.core.formats.bits.CHUNK", 1)
    by_row = quantize(weight, encoding)
    assert (whole.values.tobytes(), whole.scales.tobytes()) == (by_row.values.tobytes(), by_row.scales.tobytes())


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_refused(encoding, bad):
    weight = draw(4, 64)
    weight[2, 40] = bad
    with pytest.raises(ValueError, match="NaN, infinity"):
        quantize(weight, encoding)


def test_int4_refuses_an_odd_width():
    with pytest.raises(ValueError, match="in pairs"):
        quantize(draw(4, 33), "int4")
