import dataclasses
import logging
import math
import types

import jax
import psutil
import pytest

from tests.runtime.toy import CONTEXT, PAGE, ROWS, Toy, generate, prompt_of, toy_manifest
from tests.support import golden, tiny_compiled
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.contract.manifest import Bucket, PageArray
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.options import CompileOptions
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.host_memory import cgroup_headroom, free_host_bytes
from tomlm.runtime.execute.memory import scratch_bytes, size_pools
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.schedule.cache.sizing import PoolSize, capacity, size_pool

PAGE_BYTES = 4 * PAGE

MIB = 2**20


def with_pages_of(shape, dtype, context):
    manifest = toy_manifest(context=context)
    group = manifest.cache_groups[0].model_copy(update={"arrays": (PageArray(shape=shape, dtype=dtype),)})
    return manifest.model_copy(update={"cache_groups": (group,)})


def test_the_manifests_bytes_are_the_formulas_and_what_is_allocated():
    grouped, latent = golden("llama").config, golden("deepseek_v3").config
    floats = {
        "llama": grouped["num_hidden_layers"] * 2 * grouped["num_key_value_heads"] * grouped["head_dim"],
        "deepseek_v3": latent["num_hidden_layers"] * (latent["kv_lora_rank"] + latent["qk_rope_head_dim"]),
    }
    for name, count in floats.items():
        compiled = tiny_compiled(name, dtype="float32")
        assert compiled.manifest.kv_bytes_per_token == 4 * count
        engine = Engine(compiled, kv_memory=4 * count * 1024 + 1)
        allocated = sum(array.nbytes for array in jax.tree.leaves(engine._loop.runner._cache))
        assert allocated == engine.stats().cache_bytes == 4 * count * 1024
        assert engine.capacity(128) == 8


@pytest.mark.parametrize("layouts", [("paged",), ("ring",), ("state",), ("paged", "ring", "state")], ids="+".join)
def test_a_pool_stays_in_its_budget_and_holds_its_context(layouts):
    manifest = toy_manifest(layouts)
    whole = sum(group.pages_for(CONTEXT) * group.page_bytes for group in manifest.cache_groups)
    for budget in range(200, 12_000, 37):
        pool = size_pool(manifest, budget)
        assert pool.bytes <= budget
        assert capacity(manifest, pool, pool.max_context) >= 1
        assert (pool.max_context == CONTEXT) == (budget >= whole)
    assert ROWS <= capacity(manifest, size_pool(manifest, 2**40), CONTEXT) <= 4 * ROWS


@pytest.mark.parametrize(("layout", "held"), [("paged", 8), ("state", 10), ("contiguous", 5)])
def test_a_fork_takes_a_page_or_a_whole_run(layout, held):
    assert capacity(toy_manifest((layout,)), PoolSize((40,), 0, CONTEXT), 2 * PAGE, forks=3) == held


def test_a_context_that_does_not_fit_shrinks_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "tomlm"):
        assert Engine(Toy().compiled, kv_memory=3 * PAGE_BYTES).max_context == 48
    assert "context is 48 tokens and not 128" in caplog.text


@pytest.mark.parametrize(("size", "message"), [(10, "at least 64 bytes, and 10 are"), (2**60, "the weights leave")])
def test_an_impossible_budget_is_refused_with_the_numbers(size, message):
    with pytest.raises(TomlmError, match=message):
        Engine(Toy().compiled, kv_memory=size)


def test_a_short_run_does_not_touch_a_large_pool():
    compiled = tiny_compiled("llama", dtype="float32", max_context=2**16)
    before = psutil.Process().memory_info().rss
    engine = Engine(compiled, kv_memory=2**30)
    generate(engine, [1, 2, 3], 1)
    assert engine.stats().cache_bytes == 2**30
    assert psutil.Process().memory_info().rss - before < 2**29


def test_a_gpus_pool_is_the_allocators_limit_less_weights_and_scratch():
    manifest = with_pages_of((2**18,), "float32", context=2**20)
    placement = Placement(manifest)
    placement.is_cpu = False
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 9000 * MIB, "bytes_in_use": 1000 * MIB})
    placement.replicated = types.SimpleNamespace(addressable_devices=[device])
    assert placement.free_bytes() == 8000 * MIB
    on_gpu = manifest.model_copy(update={"kernels": dataclasses.replace(manifest.kernels, platform="cuda")})
    left = 8000 * MIB - on_gpu.weight_bytes - size_pools([on_gpu], free=8000 * MIB)[0].bytes
    assert scratch_bytes(on_gpu) <= left <= scratch_bytes(on_gpu) + 64 * MIB


def test_a_gpu_keeps_room_to_unpack_its_largest_matrix_only_if_xla_multiplies_by_it(monkeypatch):
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    config = golden("llama").config | {"vocab_size": 2**16}
    options = CompileOptions(random_weights=True, target="a100", dtype="bfloat16", quantize="int4", max_sequences=1)
    manifest = compile_model(Source(config), options.replace(max_step_tokens=1)).manifest
    unpacked = 2 * 2**16 * config["hidden_size"]
    assert scratch_bytes(manifest) > unpacked
    monkeypatch.setattr(Kernels, "linear_verdict", lambda *_: types.SimpleNamespace(backend="triton"))
    assert scratch_bytes(manifest) < unpacked


def test_a_small_card_leaves_out_the_buckets_whose_scratch_would_crowd_its_cache():
    config = golden("llama").config | {"intermediate_size": 2**14, "max_position_embeddings": 2**20}
    manifest = compile_model(Source(config), CompileOptions(random_weights=True, target="a100")).manifest
    pools = [size_pools([manifest], free=gib * 2**30)[0] for gib in (1, 6, 80)]
    assert [pool.max_step_tokens for pool in pools] == [512, 1024, None]
    assert pools[1].bytes > 5 * 2**30 > 6 * 2**30 - scratch_bytes(manifest)
    assert size_pools([manifest], kv_memory=79 * 2**30, free=80 * 2**30)[0].max_step_tokens == 1024


def test_an_engine_keeps_to_the_buckets_that_its_pool_has_room_for(caplog):
    toy, prompt = Toy(), prompt_of(30)
    buckets = (Bucket(phase="prefill", tokens=ROWS, sequences=ROWS), *toy.compiled.manifest.buckets)
    compiled = dataclasses.replace(toy.compiled, manifest=toy.compiled.manifest.model_copy(update={"buckets": buckets}))
    with caplog.at_level(logging.INFO, "tomlm"):
        engine = Engine(compiled, pools=[PoolSize((8,), 8 * PAGE_BYTES, CONTEXT, max_step_tokens=ROWS)])
    assert "up to 8 tokens and not 32" in caplog.text
    engine.replace_functions(compiled)
    assert generate(engine, prompt, 1) == toy.greedy(prompt, 1)
    assert engine.stats().steps == 4


def test_a_device_that_reports_no_memory_is_refused():
    placement = Placement(toy_manifest())
    placement.is_cpu = False
    placement.replicated = types.SimpleNamespace(addressable_devices=[types.SimpleNamespace(memory_stats=lambda: None)])
    with pytest.raises(TomlmError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        placement.free_bytes()


def test_a_cpus_pool_is_the_same_when_free_memory_moves_a_little():
    manifest = with_pages_of((2**18,), "float32", context=2**20)
    assert [size_pools([manifest], free=free * MIB)[0].bytes for free in (5000, 7000)] == [2048 * MIB] * 2


def test_no_array_reaches_two_to_the_31_elements():
    shape = (16, 8, 256)
    (pages,) = size_pool(with_pages_of(shape, "bfloat16", context=2**20), 2**40).pages
    assert pages * math.prod(shape) < 2**31 == (pages + 1) * math.prod(shape)


def test_page_cache_is_free_memory_and_a_soft_limit_counts(tmp_path):
    files = {"cgroup": "0::/", "memory.max": "16", "memory.high": "14", "memory.current": "11"}
    for name, text in (files | {"memory.stat": "active_file 10\ninactive_file 0"}).items():
        (tmp_path / name).write_text(text)
    assert cgroup_headroom(tmp_path / "cgroup", tmp_path) == [15, 13]


def test_container_limits_are_found_in_both_versions_and_in_parents(tmp_path):
    files = {
        "cgroup": "0::/outer/inner\n4:memory:/old\n3:cpu:/old\n",
        "outer/inner/memory.max": "max",
        "outer/memory.max": "1000",
        "outer/memory.current": "700",
        "outer/memory.stat": "anon 1\ninactive_file 200",
        "memory/old/memory.limit_in_bytes": "900",
        "memory/old/memory.usage_in_bytes": "100",
        "memory/old/memory.stat": "total_inactive_file 10",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_headroom(tmp_path / "cgroup", tmp_path) == [500, 810]


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="this system has no limit on address space")
def test_free_memory_is_within_the_limit_on_address_space(monkeypatch):
    limit = psutil.Process().memory_info().vms + 256 * MIB
    monkeypatch.setattr(psutil.Process, "rlimit", lambda process, resource: (limit, limit))
    assert 0 < free_host_bytes() < 512 * MIB
