"""Every recurrence kernel against the definition, run a token at a time in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch

HEADS, KEY_DIM, VALUE_DIM, TOKENS, SEQUENCES = 2, 12, 83, 200, 40
STEPS = {  # Each sequence's new tokens.
    "one_long": [200],
    "edges_of_chunks": [64, 63, 2, 66],
    "mixed": [1, 1, 70, 1, 3, 1, 90, 2],
    "more_decoding_rows_than_a_block": [1] * 39 + [100],
    "nothing": [],
}


@pytest.fixture(params=["xla", *library.BUILDS])
def kernels(request):
    if request.param == "xla":
        return Kernels("cpu", "float32")
    chosen = Kernels("cpu", "float32", only=None)
    if not chosen.backends or request.param not in library.runnable_builds():
        pytest.skip(f"this machine lacks the {request.param} build")
    chosen = Kernels("cpu", "float32", cpu_build=request.param, only=None)
    assert chosen.recurrence_verdict(KEY_DIM, VALUE_DIM, False).backend == "cpu"
    return chosen


def draw(counts, delta, tokens=TOKENS):
    random = np.random.default_rng(0)
    counts = np.pad(np.array(counts, np.int32), (0, SEQUENCES - len(counts)))
    before = np.where((counts > 0) & (np.arange(SEQUENCES) % 3 != 2), 5, 0)
    pages = random.permutation(SEQUENCES + 3)[:SEQUENCES].astype(np.int32)
    states = np.full((SEQUENCES + 3, HEADS, KEY_DIM, VALUE_DIM), np.nan)
    states[pages[before > 0]] = random.normal(size=states[pages[before > 0]].shape)
    keys = random.normal(size=(tokens, HEADS, KEY_DIM))
    arrays = {
        "queries": random.normal(size=keys.shape),
        "keys": keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        "values": random.normal(size=(tokens, HEADS, VALUE_DIM)),
        "log_decay": -random.exponential([0.01, 3], (tokens, HEADS)),
        "strength": random.uniform(0, 2, (tokens, HEADS)) if delta else None,
        "states": states,
    }
    arrays = jax.tree.map(lambda array: array.astype(np.float32), arrays)
    offsets = np.pad(np.cumsum(counts), (1, 0)).astype(np.int32)
    return arrays | {"pages": pages, "offsets": offsets, "lengths": (before + counts).astype(np.int32)}


def draw_uneven(form, counts, tokens=TOKENS):
    """A step whose decay differs within a head. Some channels decay enough to overflow a quotient of decays."""
    step, random = draw(counts, form == "delta_rule", tokens), np.random.default_rng(1)
    rates = -(random.exponential(size=(HEADS, KEY_DIM, VALUE_DIM)).astype(np.float32) ** 3)
    if form != "selective_scan":
        return step | {"log_decay": step["log_decay"][..., None] * -rates[None, :, :, 0]}
    del step["log_decay"], step["strength"]
    return step | {"steps": random.uniform(size=step["values"].shape).astype(np.float32), "rates": rates}


def by_definition(queries, keys, values, states, pages, offsets, lengths, strength=None, **decay):
    out, states = np.zeros(values.shape), states.astype(np.float64)
    if "rates" in decay:
        log_decay = decay["steps"][:, :, None, :] * decay["rates"]
    else:
        log_decay = decay["log_decay"].reshape(len(keys), HEADS, -1, 1)
    for page, start, stop, length in zip(pages, offsets, offsets[1:], lengths, strict=False):
        if stop - start == length > 0:
            states[page] = 0
        for row in range(start, stop):
            state, written = states[page] * np.exp(log_decay[row]), values[row]
            if strength is not None:
                written = strength[row][:, None] * (written - np.einsum("hk,hkv->hv", keys[row], state))
            states[page] = state + np.einsum("hk,hv->hkv", keys[row], written)
            out[row] = np.einsum("hk,hkv->hv", queries[row], states[page])
    return out, states


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(kernels, decoding, offsets, lengths, **arrays):
    operation = kernels.selective_scan if "rates" in arrays else kernels.linear_recurrence
    return operation(**arrays, batch=Batch.of(offsets, lengths, len(arrays["keys"]), decoding))


def assert_right(kernels, step, decoding=False):
    (out, states), (expected, expected_states) = run(kernels, decoding, **step), by_definition(**step)
    live = step["offsets"][-1]
    np.testing.assert_allclose(out[:live], expected[:live], atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(states, expected_states, atol=2e-4, rtol=1e-4)
    assert np.isfinite(out[live:]).all()


@pytest.mark.parametrize("delta", [False, True], ids=["decay", "delta_rule"])
@pytest.mark.parametrize("counts", STEPS.values(), ids=STEPS)
def test_prefill(kernels, counts, delta):
    assert_right(kernels, draw(counts, delta))


@pytest.mark.parametrize("delta", [False, True], ids=["decay", "delta_rule"])
def test_decode(kernels, delta):
    assert_right(kernels, draw([1] * 7, delta, tokens=SEQUENCES), decoding=True)


@pytest.mark.parametrize("form", [pytest.param("decay", marks=pytest.mark.full), "delta_rule", "selective_scan"])
def test_a_decay_that_differs_within_a_head(kernels, form):
    for counts in STEPS.values():
        assert_right(kernels, draw_uneven(form, counts))
    assert_right(kernels, draw_uneven(form, [1] * 7, tokens=SEQUENCES), decoding=True)


def test_a_repeated_key_loses_no_precision(kernels):
    step = draw([200], delta=True)
    step["keys"][:], step["log_decay"][:], step["strength"][:] = step["keys"][0], 0, 0.99
    assert_right(kernels, step)


def test_a_nan_spoils_its_own_sequence_and_no_other(kernels):
    step = draw([10, 10, 10], delta=True)
    step["keys"][14] = np.nan
    assert_right(kernels, step)


def test_prefill_has_no_triangular_solve_which_would_leave_a_cuda_graph():
    step = jax.tree.map(jnp.asarray, draw([200], delta=True))
    assert "triangular" not in str(run.trace(Kernels("cuda", "float32"), False, **step).jaxpr)


@pytest.mark.parametrize(("taps", "gap", "ring_rows"), [(3, 2, 6), pytest.param(4, 1, 3, marks=pytest.mark.full)])
def test_a_convolution_in_steps_equals_one_over_whole_sequences(kernels, taps, gap, ring_rows):
    random, channels = np.random.default_rng(0), 531
    x, weights = (random.normal(size=size).astype(np.float32) for size in [(3, 14, channels), (channels, taps)])
    padded = np.pad(x, ((0, 0), ((taps - 1) * gap, 0), (0, 0)))
    expected = sum(padded[:, tap * gap :][:, :14] * weights[:, tap] for tap in range(taps))

    @jax.jit
    def convolve(rows, weights, tails, offsets, lengths):
        return kernels.convolve(rows, weights, gap, tails, jnp.array([3, 0, 2]), Batch.of(offsets, lengths, 16, False))

    tails, lengths = np.full((4, ring_rows, channels), np.nan, np.float32), np.zeros(3, np.int32)
    for counts in np.array([[1, 0, 9], [2, 11, 1], [8, 0, 1], [1, 3, 3]], np.int32):
        is_new = (np.arange(14) >= lengths[:, None]) & (np.arange(14) < (lengths + counts)[:, None])
        lengths = lengths + counts
        rows = np.pad(x[is_new], ((0, 16 - counts.sum()), (0, 0)))
        out, tails = convolve(rows, weights, tails, np.cumsum([0, *counts], dtype=np.int32), lengths)
        np.testing.assert_allclose(np.asarray(out)[: counts.sum()], expected[is_new], atol=1e-5)
