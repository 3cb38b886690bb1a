"""`tomlm.as_function`: the goldens' log-probs, PyTorch's gradients, and JAX's transformations."""

import functools
import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import tomlm
from tests.support import GOLDENS, golden, tiny_checkpoint
from tomlm import TomlmError
from tomlm.authoring.compare import TOLERANCE

IDS = np.random.default_rng(0).integers(3, 200, (2, 9))


@functools.cache
def function(name="llama"):
    return tomlm.as_function(tiny_checkpoint(name), dtype="float32")


def logprobs(apply, params, ids):
    rows = jax.nn.log_softmax(apply(params, ids))
    return jnp.take_along_axis(rows[..., :-1, :], ids[..., 1:, None], axis=-1)[..., 0]


def with_gradients(name, ids):
    apply, params = function(name)

    def total(params):
        each = logprobs(apply, params, ids)
        return each.sum(), each

    return jax.jit(jax.grad(total, has_aux=True))(params)[::-1]


def decoders():
    for path in sorted(GOLDENS.glob("*.json")):
        keys = json.loads(path.read_text())
        if "greedy_ids" in keys and "images" not in keys and "." not in path.stem:
            yield pytest.param(path.stem, marks=[] if path.stem == "llama" else pytest.mark.full)


@pytest.mark.parametrize("name", list(decoders()))
def test_a_spec_matches_its_golden_and_has_finite_gradients(name):
    expected = golden(name)
    ours, gradients = with_gradients(name, np.array([expected.prompt_ids + expected.greedy_ids]))
    np.testing.assert_allclose(ours[0], expected.prompt_logprobs + expected.greedy_logprobs, atol=TOLERANCE)
    assert [name for name, gradient in gradients.items() if not np.isfinite(gradient).all()] == []
    assert np.any(gradients["embedding.matrix"])


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(name, marks=pytest.mark.full) for name in ("mixtral", "deepseek_v3", "qwen3_next"))],
)
def test_gradients_and_hidden_states_match_pytorchs(name, tmp_path):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_checkpoint(name), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    ids = torch.tensor(IDS)
    output = model.eval()(ids, output_hidden_states=True, use_cache=False)
    output.logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum().backward()
    apply, params = function(name)
    for ours, theirs in zip(apply(params, IDS, hidden_states=True)[1], output.hidden_states, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=TOLERANCE)

    # Saved as if they were weights, PyTorch's gradients are read into our names and shapes.
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    model.save_pretrained(tmp_path)
    expected, ours = tomlm.as_function(tmp_path, dtype="float32")[1], with_gradients(name, IDS)[1]
    for weight, gradient in expected.items():
        np.testing.assert_allclose(ours[weight], gradient, atol=1e-3 * np.abs(gradient).max(), err_msg=weight)


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_next", marks=pytest.mark.full)])
def test_padding_on_either_side_changes_nothing(name):
    apply, params = function(name)
    mask = np.array([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0]])
    padded = np.stack([np.roll(IDS[0], 2), IDS[0]])
    logits, alone = apply(params, np.where(mask, padded, -100), mask), apply(params, IDS)[0, :7]
    np.testing.assert_allclose(logits[0, 2:], alone, atol=1e-4)
    np.testing.assert_allclose(logits[1, :7], alone, atol=1e-4)
    assert not np.any(logits[mask == 0])


@pytest.mark.full
def test_vmap_over_rows_and_over_weights():
    apply, params = function("mixtral")
    expected = apply(params, IDS)
    np.testing.assert_allclose(jax.vmap(apply, (None, 0))(params, IDS), expected, atol=1e-4)
    two_models = jax.tree.map(lambda array: jnp.stack([array, 2 * array]), params)
    np.testing.assert_allclose(jax.vmap(apply, (0, None))(two_models, IDS)[0], expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_and_weights_give_the_same_gradients(axis_type):
    apply, params = function("mixtral")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)

    def shard(array, axis):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(axis)))

    gradient = jax.jit(jax.grad(lambda params, ids: jnp.square(apply(params, ids)).mean()))
    ours = gradient({name: shard(array, "model") for name, array in params.items()}, shard(IDS, "data"))
    for name, expected in gradient(params, IDS).items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.full
def test_bfloat16_has_gradients_for_the_keys():
    apply, params = tomlm.as_function(tiny_checkpoint(), dtype="bfloat16")
    gradients, exact = jax.grad(lambda each: logprobs(apply, each, IDS).sum())(params), with_gradients("llama", IDS)[1]
    for name, expected in exact.items():
        assert gradients[name].dtype == params[name].dtype
        assert np.corrcoef(np.ravel(gradients[name]).astype(np.float32), np.ravel(expected))[0, 1] > 0.98


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 2], [3]], None, "Pad them to one length"),
        ([[1.5]], None, "Give integers"),
        ([[1, 10**6]], None, "ids holds 1000000"),
        ([[1, 2]], [[1]], "Give it that of ids"),
        ([[1] * 10**6], None, "the context is"),
    ],
    ids=["ragged", "floats", "past the vocabulary", "mask", "too long"],
)
def test_bad_ids_are_refused(ids, mask, message):
    apply, params = function()
    with pytest.raises(TomlmError, match=message):
        apply(params, ids, mask)


def test_a_tree_that_lacks_a_weight_is_refused():
    apply, params = function()
    with pytest.raises(TomlmError, match=r"must hold 'embedding\.matrix'"):
        apply({name: array for name, array in params.items() if name != "embedding.matrix"}, IDS)


@pytest.mark.full
def test_the_example_raises_its_reward():
    with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to the power of its step count.
        rewards = runpy.run_path("examples/reinforce/train.py")["train"]()
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.5
