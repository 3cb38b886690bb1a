import random

import jax
import numpy as np

from tomlm.runtime.execute.cache_misses import calling_on_miss


def test_only_a_program_that_is_not_in_the_cache_counts_as_compiled(caplog):
    new, misses = np.frombuffer(random.randbytes(8), np.int32), []
    for attempt in ("cold", "warm"):
        lowered = jax.jit(lambda x: x + new).lower(new)
        with calling_on_miss(lambda attempt=attempt: misses.append(attempt)):
            lowered.compile()
    assert misses == ["cold"]
    assert not caplog.records
