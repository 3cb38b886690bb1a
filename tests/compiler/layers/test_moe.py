import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.compiler.layers.dispatch import MOST_TO_COUNT, sort_ranks


@pytest.mark.parametrize("rows", [1, MOST_TO_COUNT, MOST_TO_COUNT + 1])
def test_counting_and_sorting_both_rank_as_a_stable_sort(rows):
    keys = np.random.RandomState(0).randint(0, 9, rows).astype(np.int32)
    np.testing.assert_array_equal(sort_ranks(jnp.asarray(keys)), np.argsort(np.argsort(keys, kind="stable")))
