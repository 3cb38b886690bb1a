"""The runtime on compiled models with each kind of cache: paged, ring, latent, compressed and recurrent."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.runtime.toy import ask, generate, prompt_of, run
from tests.support import golden, tiny_checkpoint, tiny_compiled
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.step import abstract_last_tokens, lower_step
from tomlm.runtime.request import Continuation, Probe, Sampling
from tomlm.runtime.schedule.cache.sizing import PoolSize
from tomlm.runtime.speculation.costs import StepCost

COMPRESSED = pytest.param("deepseek_v4", marks=pytest.mark.full)
every_cache = pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v3", "qwen3_next", COMPRESSED])


def compiled_for(name, **options):
    """With one bucket a phase, to compile little."""
    compiled = tiny_compiled(name, dtype="float32", max_context=128, max_step_tokens=64, max_sequences=4, **options)
    largest = {bucket.phase: bucket for bucket in compiled.manifest.buckets}
    manifest = compiled.manifest.model_copy(update={"buckets": tuple(largest.values())})
    return dataclasses.replace(compiled, manifest=manifest)


def tight_engine(name, **options):
    """Its pool holds four sequences' rings and state, but only 256 tokens."""
    compiled = compiled_for(name)
    manifest = compiled.manifest
    groups = manifest.cache_groups
    pages = tuple(4 * group.table_width if group.is_bounded else 256 // group.page_size for group in groups)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tomlm.runtime.execute.memory.size_pool", lambda *_: PoolSize(pages, 0, manifest.max_context))
        return Engine(compiled, **options)


@every_cache
def test_tokens_are_the_same_alone_batched_chunked_warm_and_preempted(name):
    recipe = golden(name)
    seeded = Sampling(temperature=0.8, top_k=40, top_p=0.95, seed=1)
    requests = [
        ask(prompt_of(21, 1, 256), 70, seeded),
        ask(recipe.prompt_ids, 40),
        ask(prompt_of(40, 2, 256), 50, dataclasses.replace(seeded, repetition_penalty=1.3)),
        ask(prompt_of(33, 3, 256), 60, seeded),
    ]
    alone = [run(tight_engine(name), request)[0].ids for request in requests]
    assert alone[1][: len(recipe.greedy_ids)] == list(recipe.greedy_ids)

    crowded = tight_engine(name)
    assert [sample.ids for sample in run(crowded, *requests)] == alone
    assert crowded.stats().preemptions > 0

    warm = tight_engine(name)
    generate(warm, recipe.prompt_ids, 1)
    samples = run(warm, dataclasses.replace(requests[1], n=2))
    assert [(sample.ids, sample.last.cached_tokens) for sample in samples] == [(alone[1], 48)] * 2
    assert warm.stats().reused_tokens == 48


@every_cache
def test_nan_in_unused_pages_and_padding_rows_changes_nothing(name):
    requests = [ask(prompt_of(length, length, 256), 6) for length in (3, 17, 30)]
    dirty = tight_engine(name)
    runner = dirty._loop.runner
    runner._cache = jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), runner._cache)
    clean = tight_engine(name)
    clean._loop.runner._cache = jax.tree.map(jnp.zeros_like, clean._loop.runner._cache)
    assert [sample.tokens for sample in run(dirty, *requests)] == [sample.tokens for sample in run(clean, *requests)]


def test_padding_alters_no_live_page():
    engine = tight_engine("llama")
    generate(engine, prompt_of(16, 0, 256), 1)
    before = [np.array(array[0]) for array in jax.tree.leaves(engine._loop.runner._cache)]
    generate(engine, prompt_of(3, 1, 256), 5)
    for page, array in zip(before, jax.tree.leaves(engine._loop.runner._cache), strict=True):
        np.testing.assert_array_equal(array[0], page)


@every_cache
def test_a_probe_gives_the_log_probs_of_the_whole_text(name):
    recipe = golden(name)
    ids, others = tuple(recipe.prompt_ids), tuple(Continuation((token, 1), ((1, (2,)),)) for token in range(5))
    branch = Continuation(ids[37:44], tuple((index, (ids[38 + index],)) for index in range(7)))
    result = tight_engine(name).score(Probe(ids[:37], (*others, branch))).result()
    np.testing.assert_allclose(np.ravel(result.logprobs[-1]), recipe.prompt_logprobs[37:44], atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "deepseek_v3", COMPRESSED])
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_greedy_output_is_the_same_with_and_without_drafting(name, drafter):
    prompt = golden(name).prompt_ids
    requests = [ask(prompt, 60), ask(prompt[:9] * 3, 60, Sampling(temperature=0, logit_bias={5: 6, 7: 6}))]
    drafting = tight_engine(name, drafter="ngram" if drafter == "ngram" else compiled_for(name))
    if drafter == "model":  # It is the model itself, which would never pay.
        drafting._loop.speculator.drafter.cost = StepCost(0, 0)
    for request in requests:
        assert run(drafting, request)[0].ids == run(tight_engine(name), request)[0].ids
    assert drafting.stats().accepted_tokens > 0


@pytest.mark.reference
def test_greedy_output_with_penalties_equals_transformers():
    import torch
    import transformers

    prompt = golden("llama").prompt_ids[:20]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(), dtype=torch.float32, use_kernels=False)
    engine, outputs = tight_engine("llama"), []
    for options in ({"repetition_penalty": 1.3, "no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 2}, {}):
        theirs = model.generate(
            torch.tensor([prompt]), max_new_tokens=100, do_sample=False, eos_token_id=None, **options
        )
        outputs.append(tuple(generate(engine, prompt, 100, Sampling(temperature=0, **options))))
        assert list(outputs[-1]) == theirs[0, len(prompt) :].tolist()
    assert len(set(outputs)) == 3


@pytest.mark.parametrize("length", [8192, pytest.param(327_680, marks=pytest.mark.full)])
def test_a_windowed_model_runs_a_long_prompt_in_a_constant_cache(length):
    folder = tiny_checkpoint("mistral", max_position_embeddings=2**19)
    compiled = compile_model(folder, CompileOptions(dtype="float32", max_sequences=1))
    manifest = compiled.manifest
    assert manifest.kv_bytes_per_token == 0
    engine, prompt = Engine(compiled, kv_memory=manifest.state_bytes_per_sequence), prompt_of(length, 0, 256)
    # Rotary attention sees only distances, so the end of the prompt alone gives the same up to rounding.
    whole, end = (run(engine, ask(each, 1, top_logprobs=3))[0].tokens[0] for each in (prompt, prompt[-512:]))
    assert dict(whole.top) == pytest.approx(dict(end.top), abs=0.05)
    assert engine.stats().cache_bytes == manifest.state_bytes_per_sequence


@pytest.mark.full
def test_deepseek_v4_runs_327680_tokens_in_the_cache_that_its_manifest_counts():
    length = 327_680
    changes = {"max_position_embeddings": 2**19, "index_n_heads": 1, "index_head_dim": 8}
    changes |= {"compress_rate_csa": 4, "compress_rate_hca": 128}
    options = CompileOptions(dtype="float32", random_weights=True, max_sequences=1)
    compiled = compile_model(Source(golden("deepseek_v4").config | changes), options)
    # A page of 16 tokens has four keys and index keys of one layer, and a key of another.
    assert compiled.manifest.kv_bytes_per_token == 4 * (4 * (32 + 8) + 32) // 16
    engine = Engine(compiled, kv_memory=2 * compiled.manifest.cache_bytes_for(length + 32))
    prompt = prompt_of(length, 0, 256)
    (decoded,) = run(engine, ask(prompt, 9, top_logprobs=3))
    # The same tokens again, as a prefill from the prefix cache.
    (prefilled,) = run(engine, ask([*prompt, *decoded.ids[:-1]], 1, top_logprobs=3))
    assert prefilled.last.cached_tokens == length
    assert dict(prefilled.tokens[0].top) == pytest.approx(dict(decoded.tokens[-1].top), abs=1e-3)


def test_scratch_does_not_grow_with_the_context_or_the_pool():
    def scratch(context):
        folder = tiny_checkpoint(max_position_embeddings=context)
        compiled = compile_model(folder, CompileOptions(dtype="float32", max_sequences=1))
        placement, bucket = Placement(compiled.manifest), max(compiled.manifest.buckets, key=lambda each: each.tokens)
        memory = placement.compile(lower_step(compiled, bucket, (context // 16,), placement)).memory_analysis()
        last_tokens = abstract_last_tokens(placement)
        donated = context * compiled.manifest.kv_bytes_per_token + last_tokens.size * last_tokens.dtype.itemsize
        assert memory.alias_size_in_bytes == donated
        return memory.temp_size_in_bytes

    assert scratch(32_768) < 1.1 * scratch(1024)


@pytest.mark.full
def test_full_attention_runs_32768_tokens():
    folder = tiny_checkpoint(max_position_embeddings=32_769)
    prompt = prompt_of(32_768, 0, 256)
    engines = (
        Engine(compile_model(folder, CompileOptions(dtype="float32", max_step_tokens=size))) for size in (512, 300)
    )
    first, second = (run(engine, ask(prompt, 1, top_logprobs=3))[0].tokens[0] for engine in engines)
    assert dict(first.top) == pytest.approx(dict(second.top), abs=1e-3)
