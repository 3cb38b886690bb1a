import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import tiny_checkpoint, tiny_compiled
from tomlm import TomlmError
from tomlm.compiler.layers import position
from tomlm.compiler.layers.layer import Layer
from tomlm.compiler.pipeline import compile_model, relower
from tomlm.compiler.plan.position import Rope
from tomlm.compiler.source import Source
from tomlm.core.contract.manifest import Manifest
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import lower_step


def at_full_size(model_type, **config):
    source = Source({"model_type": model_type} | config)
    return compile_model(source, CompileOptions(dtype="bfloat16", random_weights=True)).manifest


def test_kv_bytes_equal_the_formulas():
    assert at_full_size("deepseek_v3").kv_bytes_per_token == 61 * (512 + 64) * 2 == 70_272
    assert at_full_size("llama", num_key_value_heads=8).kv_bytes_per_token == 32 * 2 * 8 * 128 * 2
    half_windowed = at_full_size("gpt_oss")
    assert half_windowed.kv_bytes_per_token == 18 * 2 * 8 * 64 * 2
    assert half_windowed.state_bytes_per_sequence == half_windowed.kv_bytes_per_token * (128 + 512 + 16)


@pytest.mark.parametrize(("name", "per_token"), [("llama", 2 * 2 * 2 * 32 * 4), ("deepseek_v3", 4 * (32 + 8) * 4)])
def test_kv_bytes_equal_the_bytes_allocated(name, per_token):
    manifest = tiny_compiled(name).manifest
    allocated = sum(array.nbytes for array in jax.tree.leaves(Placement(manifest).cache((5,))))
    assert allocated == 5 * manifest.cache_groups[0].page_size * manifest.kv_bytes_per_token
    assert manifest.kv_bytes_per_token == per_token


def test_layers_with_one_plan_are_traced_once(monkeypatch):
    compiled, traced, run = compile_model(tiny_checkpoint("gpt_oss")), [], Layer.__call__
    monkeypatch.setattr(Layer, "__call__", lambda self, *rest: traced.append(self.plan) or run(self, *rest))
    lower_step(compiled, compiled.manifest.buckets[0], (4, 4), Placement(compiled.manifest))
    assert [plan.branches["attention"].window for plan in traced] == [8, None]


def test_the_manifest_describes_the_weights_and_survives_json():
    compiled = tiny_compiled("qwen3_next", quantize="int4")
    weights = {name: compiled.read_weight(name) for name in compiled.manifest.weights}
    described = {name: info.abstract() for name, info in compiled.manifest.weights.items()}
    chex.assert_trees_all_equal_shapes_and_dtypes(weights, described)
    assert Manifest.model_validate_json(compiled.manifest.model_dump_json()) == compiled.manifest


@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "ep": 2, "kv_layout": "contiguous"}])
def test_lowering_again_equals_compiling_afresh(options):
    first = tiny_compiled("gpt_oss")
    again = relower(first.plan, first.manifest, first.read_weight, CompileOptions(**options))
    assert again.manifest == tiny_compiled("gpt_oss", **options).manifest


def test_angles_are_formed_in_float32():
    positions = jnp.array([4095])
    cos, sin = position.rotation(Rope(scheme="rope", pairing="halves"), 128, positions, positions)
    angles = 4095 * 10_000.0 ** (-np.arange(64) / 64)
    np.testing.assert_allclose(np.concatenate([cos, sin]), [np.cos(angles), np.sin(angles)], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "config", "options", "message"),
    [
        ("gpt2", {}, {"max_context": 257}, "learned only 256 positions"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {"max_context": 257}, "dynamic RoPE"),
        ("llama", {}, {"tp": 3}, "--tp 3 does not divide the 4 heads"),
        ("llama", {"hidden_act": "softmax"}, {"tp": 2}, "`softmax.x.` reads together"),
        ("llama", {}, {"ep": 2}, "this model has none"),
        ("gpt_oss", {}, {"ep": 3}, "does not divide the 8 experts"),
        ("gpt_oss", {}, {"tp": 2, "quantize": "int4"}, "cut through the groups of 32.*--ep"),
        ("llama", {}, {"kv_layout": "pagd"}, "Did you mean 'paged'"),
        ("llama", {}, {"max_context": 0}, "from 1 up"),
    ],
)
def test_impossible_options_are_refused(name, config, options, message):
    with pytest.raises(TomlmError, match=message):
        compile_model(tiny_checkpoint(name, **config), CompileOptions(**options))
