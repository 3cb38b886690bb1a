"""A small model run through the interpreted Hopper kernels, against the same model on plain XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.core.kernels.cuda.interpreter import interpreting
from tests.tools.gpu.programs import real_model
from tomlm.core.contract.compiled import StepInput
from tomlm.runtime.execute.placement import Placement

# Every expert is active, so that rounding cannot flip a routing decision.
SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 40}


def logprobs(name):
    """Two sequences prefilled in one step, one across a page edge, then one token each."""
    model = real_model("gpt-oss-20b", layers=2, changes=SMALL, quantize="int8", max_context=128)
    assert model.manifest.kernels.name == name
    placement = Placement(model.manifest)
    weights = placement.weights(model.read_weight, lambda *_: None)
    shapes = placement.abstract_cache((4,) * len(model.manifest.cache_groups))
    cache = jax.tree.map(lambda leaf: jnp.full(leaf.shape, jnp.nan, leaf.dtype), shapes)
    tables = tuple(jnp.array([[2, 0], [3, 1]]) for _ in cache)

    rows = []
    for forward, tokens, offsets, lengths in [
        (model.prefill, 80, [0, 70, 75], [70, 5]),
        (model.decode, 2, [0, 1, 2], [71, 6]),
    ]:
        ids, lengths = jnp.arange(tokens) * 37 % 256, jnp.array(lengths)
        given = StepInput(ids, jnp.array(offsets), lengths, lengths, tables, jnp.full(2, -1))
        hidden, cache = jax.jit(forward)(weights, {}, cache, given)
        rows.append(np.asarray(hidden)[: offsets[-1]])
    hidden = np.concatenate(rows)
    return np.asarray(jax.nn.log_softmax(jax.jit(model.head)(weights, hidden, jnp.int32(len(hidden)))))


@pytest.mark.cuda
def test_a_whole_model_runs_through_the_kernels(monkeypatch):
    with interpreting() as races:
        ours = logprobs("hopper")
    assert not races
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    twins = logprobs("xla")
    # Logits of about 4 are made from bfloat16 activations, whose step is 1/128 of their size.
    np.testing.assert_allclose(ours, twins, atol=8 / 128)
    assert twins.std() > 0.5
