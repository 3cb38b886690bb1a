"""Hidden states as outputs and positions as an input, against a Llama that is written out in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from tests.support import golden, tiny_checkpoint
from tomlm import TomlmError
from tomlm.authoring.golden import draw
from tomlm.compiler.lower.ports import ExtraPorts
from tomlm.compiler.pipeline import compile_model, relower
from tomlm.core.contract.programs import block_table
from tomlm.core.options import CompileOptions
from tomlm.runtime.artifact import Artifact, Build, write_artifact
from tomlm.runtime.execute.placement import Placement

IDS = [7, 3, 11, 200, 45, 9, 101, 64, 18]
STATES = ("layers.1", "layers.0.attention", "embedding", "layers.0")
SMALL = {"max_step_tokens": 8, "max_sequences": 1, "max_context": 16}


def reference_states(positions):
    recipe = golden("llama")
    config, tensors = recipe.config, draw(recipe.tensors, recipe.seed)
    width, heads = config["head_dim"], config["num_attention_heads"]
    angles = np.outer(positions, config["rope_parameters"]["rope_theta"] ** (-np.arange(0, width, 2) / width))

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def by_head(x):
        x = x.reshape(len(IDS), -1, width).swapaxes(0, 1)
        return np.repeat(x, heads // len(x), axis=0)

    def rotate(x):
        turned = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = tensors["model.embed_tokens.weight"][IDS].astype(np.float64)
    states = {"embedding": x}
    for layer in range(2):
        at = f"model.layers.{layer}"
        normed = norm(x, f"{at}.input_layernorm")
        q, k, v = (by_head(linear(normed, f"{at}.self_attn.{name}_proj")) for name in "qkv")
        scores = np.where(np.tri(len(IDS)), rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(width), -np.inf)
        mixed = (softmax(scores, axis=-1) @ v).swapaxes(0, 1).reshape(len(IDS), -1)
        x = states[f"layers.{layer}.attention"] = x + linear(mixed, f"{at}.self_attn.o_proj")
        normed = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (linear(normed, f"{at}.mlp.{name}_proj") for name in ("gate", "up"))
        x = states[f"layers.{layer}"] = x + linear(gate * expit(gate) * up, f"{at}.mlp.down_proj")
    return states


def prefill_then_decode(compiled, positions):
    """Each output for all of `IDS`, of which the last is decoded. Only a program that asks is given `positions`."""
    placement = Placement(compiled.manifest)
    weights, cache = placement.weights(compiled.read_weight, lambda *_: None), placement.cache((1,))
    steps = []
    for phase, start, end in [("prefill", 0, 8), ("decode", 8, 9)]:
        known = {
            "tokens": IDS[start:end],
            "positions": positions[start:end],
            "offsets": [0, end - start],
            "lengths": [end],
            "total_lengths": [end],
            block_table(0): [[0]],
            "adapter_slots": [-1],
        }
        inputs = {name: np.array(known[name], np.int32) for name in compiled.manifest.programs[phase].inputs}
        with placement.tracing():
            outputs, cache = jax.jit(compiled.functions[phase])(weights, {}, cache, placement.put(inputs))
        declared = compiled.manifest.programs[phase].outputs
        assert {name: (each.shape[1:], each.dtype.name) for name, each in outputs.items()} == {
            name: (port.shape, port.dtype) for name, port in declared.items()
        }
        steps.append(outputs)
    return {name: np.concatenate([outputs[name] for outputs in steps]) for name in steps[0]}


def assert_states_are_right(compiled, positions):
    actual, expected = prefill_then_decode(compiled, positions), reference_states(positions)
    assert actual.keys() == {"hidden", *STATES}
    for name in STATES:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


def compiled_with(ports, **options):
    return compile_model(tiny_checkpoint("llama"), CompileOptions(**SMALL, **options), ports)


@pytest.mark.parametrize("tp", [1, 2])
def test_hidden_states_are_outputs_of_prefill_and_decode(tp):
    assert_states_are_right(compiled_with(ExtraPorts(STATES), tp=tp), positions=range(len(IDS)))


def test_an_artifacts_exported_functions_take_positions_and_give_hidden_states(tmp_path):
    compiled, folder = compiled_with(ExtraPorts(STATES, positions=True)), tmp_path / "artifact"
    write_artifact(folder, compiled, Build(model_type="llama", options={}), {}, None, lambda *_: None)
    assert_states_are_right(Artifact(folder).compiled(), positions=[0, 0, 0, 40, 41, 7, 90, 91, 3])


def test_lowering_again_keeps_the_ports():
    first = compiled_with(ExtraPorts(STATES, positions=True))
    again = relower(first.plan, first.manifest, first.read_weight, CompileOptions(**SMALL, tp=2))
    assert ExtraPorts.of(again.manifest) == ExtraPorts(STATES, positions=True)


@pytest.mark.parametrize(
    ("name", "hint"), [("layers.0.atention", "Did you mean 'layers.0.attention'"), ("7", "layers.0 to layers.1")]
)
def test_an_unknown_hidden_state_is_refused(name, hint):
    with pytest.raises(TomlmError, match=f"no hidden state called '{name}'.*{hint}"):
        compiled_with(ExtraPorts((name,)))
