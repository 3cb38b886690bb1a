"""Lower a model that pools. Its one program takes whole texts, so whatever cache it needs lasts for a single call."""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array, Int

from tomlm.compiler.layers.cache_layout import CacheLayout, CachePlace
from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.step import StepContext
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Function, Weights
from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.core.contract.pooling import pool_program
from tomlm.core.contract.programs import Program, block_table
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.operands import Batch
from tomlm.core.kernels.scratch_pages import pages_for_step
from tomlm.core.options import CompileOptions


def lower_pooling(
    network: Network, manifest: Manifest, options: CompileOptions, hidden_states: tuple[str, ...]
) -> tuple[Manifest, dict[str, Function]]:
    """Turn the manifest that the network would have as a generator into that of its `pool` program."""
    model, pooler = network.plan.model, network.plan.pooler
    assert pooler is not None
    if options.max_adapters:
        raise TomlmError("A model that embeds or scores takes no LoRA adapters. Merge the adapter into its weights.")
    if options.kv_layout or options.kv_dtype:
        raise TomlmError("A model that embeds or scores keeps no KV cache. Leave out kv_layout and kv_dtype.")
    max_context = options.max_context or min(pooler.info.text.max_tokens or model.context, model.context)
    program = pool_program(pooler.info.width, bool(model.token_types), pooler.skips_prompt)
    states = {name: manifest.programs["prefill"].outputs[name] for name in hidden_states}
    program = program.model_copy(update={"outputs": program.outputs | states})
    changes = {
        "pooler": pooler.info,
        "max_context": max_context,
        "stop_ids": (),
        "programs": {"pool": program},
        "buckets": _buckets(manifest, max_context),
        "cache_groups": (),
        "adapter_sites": {},
        "attention_kernels": {"pool": manifest.attention_kernels["prefill"]},
    }
    layout = reusing_pages(network.cache_layout("paged", max_context, max_context))
    return manifest.model_copy(update=changes), {"pool": functools.partial(_pool, network, layout, program)}


def _buckets(manifest: Manifest, max_context: int) -> tuple[Bucket, ...]:
    """The prefill buckets, and after them ever larger ones, each for a single text that is too long to share a step."""
    buckets = [each.model_copy(update={"phase": "pool"}) for each in manifest.buckets if each.phase == "prefill"]
    while buckets[-1].tokens < max_context:
        buckets.append(Bucket(phase="pool", tokens=min(2 * buckets[-1].tokens, max_context), sequences=1))
    return tuple(buckets)


def reusing_pages(layout: CacheLayout) -> CacheLayout:
    """Let layers with caches of one shape write over each other's pages, since no later step reads them.

    XLA drops the arrays that are left unused. Recurrent state, and pages that a later layer reads, stay as they are.
    """
    everywhere = [place for layer in layout.places for own in layer.values() for place in own]
    firsts: dict[object, CachePlace] = {}

    def reused(branch: str, index: int, place: CachePlace) -> CachePlace:
        group = layout.groups[place.group]
        if group.layout == "state" or everywhere.count(place) > 1:
            return place
        return firsts.setdefault((branch, index, place.group, group.arrays[place.arrays]), place)

    places = tuple(
        {branch: tuple(reused(branch, *each) for each in enumerate(own)) for branch, own in layer.items()}
        for layer in layout.places
    )
    return dataclasses.replace(layout, places=places)


def _pool(
    network: Network,
    layout: CacheLayout,
    program: Program,
    weights: Weights,
    adapters: Adapters,
    cache: Cache,
    inputs: Arrays,
) -> tuple[Arrays, Cache]:
    ids, lengths = inputs["tokens"], jnp.diff(inputs["offsets"])
    batch = Batch.of(inputs["offsets"], lengths, ids.size, decoding=False)
    step_inputs = {name: inputs[name] for name in program.inputs} | {"lengths": lengths, "total_lengths": lengths}
    if network.plan.model.padding_id is not None:
        step_inputs["positions"] = _positions_past_padding(ids == network.plan.model.padding_id, batch)
    scratch = []
    for index, group in enumerate(layout.groups):
        if group.layout == "state":
            pages, table = lengths.size, jnp.arange(lengths.size)[:, None]
        else:
            pages, table = pages_for_step(batch, group.page_size)
        step_inputs[block_table(index)] = table
        scratch.append(tuple(jnp.zeros((pages, *array.shape), array.dtype) for array in group.arrays))

    states, _ = network.forward(layout, False, weights, {}, tuple(scratch), step_inputs)
    assert network.pooler is not None
    step, logits = StepContext(network.devices, batch), functools.partial(network.logits, weights)
    states["pooled"] = network.pooler.fill(weights)(states["hidden"], ids, inputs.get("prompt_lengths"), step, logits)
    return {name: states[name] for name in program.outputs}, cache


def _positions_past_padding(is_padding: Array, batch: Batch) -> Int[Array, " tokens"]:
    """Each token's place among those of its text that are not padding. Padding is at -1."""
    skipped = jnp.cumsum(is_padding, dtype=jnp.int32) - is_padding.astype(jnp.int32)
    positions = batch.slots - (skipped - skipped[batch.offsets[batch.owners]])
    return jnp.where(is_padding | ~batch.is_live, -1, positions)
