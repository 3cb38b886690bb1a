"""Every spec, at its golden's size, compiled for an H100."""

import re
from pathlib import Path

import jax
import pytest

from tests.support import GOLDENS, golden, tiny_compiled
from tests.tools.gpu.programs import buffers, largest_constant
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import lower_step
from tomlm.tools.gpu.report import pool_on
from tomlm.tools.gpu.steps import bucket_for, cache_bytes, no_compilation_cache

SPECS = sorted(path.stem for path in (Path(__file__).parents[3] / "model_specs").glob("*.toml"))
CORE = ("llama", "gpt2", "gpt_neox", "deepseek_v3", "gpt_oss")
SMALL = {"target": "h100", "max_step_tokens": 16, "max_sequences": 8}


@pytest.mark.cuda
@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in CORE else pytest.mark.full)
        for name in SPECS
        if (GOLDENS / f"{name}.json").exists()
    ],
)
def test_the_cache_is_updated_in_place_and_no_weight_is_a_constant(name, phase):
    model = tiny_compiled(name, dtype="bfloat16", **SMALL)
    manifest = model.manifest
    placement, bucket = Placement(manifest, TARGETS["h100"].mesh()), bucket_for(manifest, phase)
    pages = (101,) * len(manifest.cache_groups)
    inputs = manifest.programs[phase].abstract_inputs(bucket.counts)
    # The sampler takes longer to compile than these models do, and the real sizes cover it.
    lowered = placement.lower(
        jax.jit(model.functions[phase], donate_argnums=2),
        placement.abstract_weights(),
        {},
        placement.abstract_cache(pages),
        {name: placement.abstract(array.shape, array.dtype) for name, array in inputs.items()},
    )
    with no_compilation_cache():
        program = placement.compile(lowered)
    hlo = program.as_text()
    assert program.memory_analysis().alias_size_in_bytes == cache_bytes(manifest, pages)
    assert not [shape for opcode, shape in buffers(hlo) if opcode == "copy" and 101 in shape]
    assert largest_constant(hlo) < 256, "the smallest matrix has more elements"


def lowered_for_h100(name, **config):
    """StableHLO, which needs no CUDA."""
    options = CompileOptions(random_weights=True, dtype="float32", **SMALL)
    model = compile_model(Source(golden(name).config | config), options)
    placement = Placement(model.manifest, TARGETS["h100"].abstract_mesh())
    placement.lower = lambda function, *arguments: function.trace(*arguments).lower(lowering_platforms=("cuda",))
    return lower_step(model, model.manifest.buckets[0], pool_on("h100", model.manifest).pages, placement).as_text()


@pytest.mark.filterwarnings("error:A large amount of constants")
def test_a_program_does_not_grow_with_the_vocabulary():
    limit = jax.config.jax_captured_constants_warn_bytes
    jax.config.update("jax_captured_constants_warn_bytes", 4096)
    try:
        small, large = (len(lowered_for_h100("llama", vocab_size=size)) for size in (2048, 8192))
    finally:
        jax.config.update("jax_captured_constants_warn_bytes", limit)
    assert abs(large - small) < 1000


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
def test_no_float32_product_may_use_tf32(name):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered_for_h100(name))
    assert len(products) > 5
    assert [product for product in products if "HIGHEST" not in product] == []
