"""Shares a device's memory between the weights, a step's scratch and the KV cache."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.drafter import DRAFT_BEGIN
from tomlm.core.contract.manifest import Manifest, bytes_of
from tomlm.core.contract.programs import Counts
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.backends import XLA
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.schedule.cache.sizing import PoolSize, size_pool

logger = logging.getLogger(__name__)

ACTIVATIONS_SHARE = 1 / 8
"""The most of what the weights leave on a GPU that is set aside for one step's activations."""
ALWAYS_USED_TOKENS = 512
"""Buckets up to this size are used however little memory there is, since smaller steps would make prefill slow."""


def size_pools(models: Sequence[Manifest], kv_memory: int | None = None, free: int | None = None) -> list[PoolSize]:
    """Size the cache of a model, and of its draft model if that follows, so that both hold about as many tokens.

    `kv_memory` is the budget for all the caches on each device. `free` is what a device has before any weight is
    loaded, and is measured if it is not given.
    """
    target = models[0]
    if free is None:
        free = Placement(target).free_bytes()
    weights = sum(model.weight_bytes_per_device for model in models)
    left = free - weights
    if left < 0:
        raise TomlmError(f"The weights take {weights:,} bytes and {free:,} are free. {_how_to_fit(target)}")
    if kv_memory is not None and kv_memory > left:
        raise TomlmError(f"--kv-memory is {kv_memory:,} bytes, and the weights leave {left:,}. Lower it.")

    step_tokens = _affordable_step_tokens(target, min(int(left * ACTIVATIONS_SHARE), left - (kv_memory or 0)))
    budget = target.profile.cache_budget(left - scratch_bytes(target, step_tokens)) if kv_memory is None else kv_memory
    needs = [max(model.cache_bytes_for(target.max_context), 1) for model in models]  # A model may have no cache.
    return [
        dataclasses.replace(size_pool(model, budget * need // sum(needs)), max_step_tokens=step_tokens)
        for model, need in zip(models, needs, strict=True)
    ]


def with_affordable_buckets(pool: PoolSize, compiled: CompiledSpec) -> CompiledSpec:
    """The same model, less the prefill buckets for whose scratch the pool leaves no room."""
    manifest, most = compiled.manifest, pool.max_step_tokens
    if most is None:
        return compiled
    buckets = tuple(bucket for bucket in manifest.buckets if bucket.phase == "decode" or bucket.tokens <= most)
    return dataclasses.replace(compiled, manifest=manifest.model_copy(update={"buckets": buckets}))


def log_limits(pool: PoolSize, manifest: Manifest) -> None:
    """Say where the pool allows less than the model does."""
    if pool.max_context < manifest.max_context:
        message = "The cache has %s bytes, so the context is %s tokens and not %s. --kv-memory changes this."
        logger.info(message, f"{pool.bytes:,}", f"{pool.max_context:,}", f"{manifest.max_context:,}")
    if pool.max_step_tokens is not None:
        message = (
            "A step holds up to %s tokens and not %s, since a larger one would take too much memory from the cache."
        )
        logger.info(message, f"{pool.max_step_tokens:,}", f"{manifest.max_prefill_tokens:,}")


def pool_beside_tower(model: CompiledSpec, pool: PoolSize, tower: Manifest, free: int) -> PoolSize:
    """The pool that leaves room for an image tower. `free` is what the model and its present pool leave on a device."""
    assert tower.tower is not None
    manifest, buckets = model.manifest, tower.tower.buckets
    largest_tile = next((bucket for bucket in buckets if bucket.rows >= pool.max_context), buckets[-1])
    largest_step = Counts(tokens=manifest.max_prefill_tokens)
    rows = manifest.programs[IMAGE_PREFILL].inputs["image_rows"].abstract(largest_step)
    step_scratch = scratch_bytes(manifest) + bytes_of(rows)
    tower_scratch = largest_tile.tokens * _activation_bytes_per_token(tower)
    shortfall = tower.weight_bytes_per_device + max(step_scratch, tower_scratch) - free
    if shortfall <= 0:
        return pool
    budget = manifest.profile.cache_budget(pool.bytes - shortfall)
    if model.fixed_pages is not None:
        raise TomlmError(
            f"The image tower needs {shortfall:,} bytes more than the artifact's cache leaves. "
            f"Use --relower, or compile it with --kv-memory {budget}."
        )
    logger.info("The cache shrinks from %s to %s bytes, for the image tower.", f"{pool.bytes:,}", f"{budget:,}")
    return dataclasses.replace(size_pool(manifest, budget), max_step_tokens=pool.max_step_tokens)


def check_room_for_adapters(manifest: Manifest) -> None:
    """Refuse new adapter slots that do not fit beside all that the devices hold now."""
    placement = Placement(manifest)
    if placement.lockstep:  # Free memory is measured by all hosts together, and only the first is asked for slots.
        return
    if (needed := _adapter_bytes(manifest)) > (free := placement.free_bytes()):
        raise TomlmError(
            f"The adapter slots take {needed:,} bytes, and {free:,} are free. Load the model with --max-adapters and "
            "--adapter-rank, so that the cache leaves room for them."
        )


def scratch_bytes(manifest: Manifest, step_tokens: int | None = None) -> int:
    """Estimate, generously, the adapter slots and the temporaries of a step. By default that is the largest step."""
    tokens = step_tokens or max(bucket.tokens for bucket in manifest.buckets)
    rows = manifest.max_sequences
    sampling = 8 * 4 * rows * manifest.vocab_size  # Eight float32 arrays as large as the logits.
    if manifest.drafter is not None:  # Its state may hold a whole block's logits, and a loop may hold three copies.
        sampling += 3 * 4 * rows * math.prod(manifest.programs[DRAFT_BEGIN].outputs["state"].shape)
    weight_copy = 0 if manifest.profile.is_host else _weight_copy_bytes(manifest)
    return tokens * _activation_bytes_per_token(manifest) + sampling + _adapter_bytes(manifest) + weight_copy


def _adapter_bytes(manifest: Manifest) -> int:
    """The float32 factors of all the adapter slots."""
    factors = sum(site.inputs + site.outputs for site in manifest.slotted_sites.values())
    return 4 * manifest.adapter_slots * manifest.adapter_rank * factors


def _how_to_fit(manifest: Manifest) -> str:
    if manifest.expert_buffer_bytes:
        return "Free some memory, lower --expert-memory, or use --quantize."
    if any(info.encoding and len(info.shape) > 2 for info in manifest.weights.values()):
        return "Free some memory, keep most of the experts off the device with --expert-memory, or use --quantize."
    return "Free some memory, or use --quantize."


def _affordable_step_tokens(manifest: Manifest, room: int) -> int | None:
    """The largest prefill bucket whose activations fit in `room` bytes, or None if every bucket does."""
    sizes = [bucket.tokens for bucket in manifest.buckets if bucket.phase == "prefill"]
    most = max(room // _activation_bytes_per_token(manifest), ALWAYS_USED_TOKENS)
    if manifest.profile.is_host or max(sizes) <= most:
        return None
    return max((size for size in sizes if size <= most), default=min(sizes))


def _activation_bytes_per_token(manifest: Manifest) -> int:
    """Four float32 arrays as wide as the widest layer. A token in a stack of experts is counted for eight of them."""
    widths = [
        max(info.shape[-2:]) * (8 if len(info.shape) > 2 else 1)
        for info in manifest.weights.values()
        if info.encoding is not None and manifest.vocab_size not in info.shape
    ]
    return 4 * 4 * max(widths, default=manifest.hidden_size)


def _weight_copy_bytes(manifest: Manifest) -> int:
    """XLA may unpack a whole matrix that it multiplies by. It also tunes products on copies of their operands."""
    kernels = manifest.kernels.restore()
    shares = [info.share(manifest.tp, manifest.ep) for info in manifest.weights.values()]
    unpacked = [
        math.prod(band.shape[-2:]) * jnp.dtype(manifest.kernels.dtype).itemsize
        for share in shares
        if isinstance(share, Matrix)
        for band in share.bands
        if kernels is None or kernels.linear_verdict(band).backend == XLA.name
    ]
    stored = [bytes_of(leaf) for leaf in jax.tree.leaves(shares)]
    return max(unpacked + stored, default=0)
