"""Shipped specs with blocks, under everything that must work with no word in the spec."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tomlm
from tests.loading.test_lora import write_adapter
from tests.support import GOLDENS, golden, tiny_checkpoint, tiny_compiled
from tomlm.authoring import check_golden
from tomlm.authoring.compare import SMALL_PROGRAMS, TOLERANCE
from tomlm.compiler.spec.block_checks import block_names
from tomlm.compiler.spec.reader import read_spec, shipped_specs
from tomlm.core.contract.manifest import Manifest
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.runtime.execute.memory import PoolSize


@pytest.fixture(params=sorted(path.stem for path in GOLDENS.glob("*.json")))
def name(request):
    if not block_names(read_spec(shipped_specs()[request.param.partition(".")[0]])):
        pytest.skip("the spec has no block")
    return request.param


def continuations(model, prompts, tokens):
    return model.generate(prompts, max_new_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True)


def assert_is_golden(completion, recipe):
    count = len(recipe.greedy_ids)
    assert tuple(completion.token_ids[:count]) == recipe.greedy_ids
    np.testing.assert_allclose(completion.token_logprobs[:count], recipe.greedy_logprobs, atol=TOLERANCE)


@pytest.mark.full
def test_a_golden_passes_on_two_devices(name):
    check_golden(golden(name), tp=2)


@pytest.mark.full
def test_a_golden_passes_from_an_artifact(name, tmp_path):
    recipe = golden(name)
    save_artifact(
        str(tiny_checkpoint(name)), tmp_path / "artifact", LoadOptions.parse(**SMALL_PROGRAMS), lambda *_: None
    )
    with tomlm.load(tmp_path / "artifact") as model:
        assert_is_golden(continuations(model, [list(recipe.prompt_ids)], len(recipe.greedy_ids))[0], recipe)


@pytest.mark.full
def test_a_golden_passes_after_preemption(name, monkeypatch):
    """The pool holds two prompts, but not both with all that follows them."""
    recipe = golden(name)
    page = tiny_compiled(name).manifest.profile.page_size
    prompt_pages = -(-(len(recipe.prompt_ids) + 1) // page)
    context = (prompt_pages + 2) * page

    def size_pool(*given):
        groups = next(each for each in given if isinstance(each, Manifest)).cache_groups
        pages = tuple(3 * group.table_width if group.is_bounded else 2 * prompt_pages + 2 for group in groups)
        return PoolSize(pages, 0, context)

    monkeypatch.setattr("tomlm.runtime.execute.memory.size_pool", size_pool)
    prompts = [list(recipe.prompt_ids[::-1]), list(recipe.prompt_ids)]
    with tomlm.load(tiny_checkpoint(name), **SMALL_PROGRAMS | {"max_sequences": 2, "max_context": context}) as model:
        _, alone = (continuations(model, [prompt], context - len(prompt))[0] for prompt in prompts)
        _, crowded = continuations(model, prompts, context - len(recipe.prompt_ids))
        grows = any(not group.is_bounded for group in model._frontend.manifest.cache_groups)
        assert (model._frontend.engine.stats().preemptions > 0) == grows
    assert_is_golden(crowded, recipe)
    np.testing.assert_allclose(crowded.token_logprobs, alone.token_logprobs, atol=TOLERANCE)


def test_a_blocks_maps_are_quantised_and_its_arrays_are_not():
    weights = tiny_compiled("mamba", quantize="int8").manifest.weights
    encodings = {name: weights[f"layers.0.mamba.{name}"].encoding for name in ("wide.matrix", "A_log", "u.matrix")}
    assert encodings == {"wide.matrix": "int8", "A_log": None, "u.matrix": None}


@pytest.mark.full
def test_an_adapter_on_a_block_equals_the_merged_weights(tmp_path):
    base, prompt = tiny_checkpoint("mamba"), list(golden("mamba").prompt_ids)
    updates = write_adapter(tmp_path / "adapter", base, ["in_proj", "x_proj", "dt_proj", "out_proj"])
    merged = shutil.copytree(base, tmp_path / "merged")
    weights = {
        name: weight + 2 * updates.get(name, 0) for name, weight in load_file(base / "model.safetensors").items()
    }
    save_file(weights, merged / "model.safetensors")
    with tomlm.load(merged, **SMALL_PROGRAMS) as model:
        (expected,) = model.generate([prompt], max_new_tokens=0, logprobs=True)
    with tomlm.load(base, max_adapters=1, adapter_rank=4, tp=2, **SMALL_PROGRAMS) as model:
        (adapted,) = model.generate([prompt], max_new_tokens=0, logprobs=True, adapter=tmp_path / "adapter")
    np.testing.assert_allclose(adapted.prompt_logprobs, expected.prompt_logprobs, atol=TOLERANCE)
    assert np.abs(np.subtract(expected.prompt_logprobs, golden("mamba").prompt_logprobs)).max() > 0.01
