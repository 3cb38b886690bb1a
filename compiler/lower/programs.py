"""From a plan and a supply of weights to the compiled result: a manifest and three functions."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

import chex
from jaxtyping import Array

from tomlm.compiler.layers.cache_layout import CacheLayout
from tomlm.compiler.layers.network import Network
from tomlm.compiler.lower.shard import spread_forward, spread_head
from tomlm.compiler.options import CompileOptions
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.position import DynamicScaling, Learned
from tomlm.compiler.weights.canonical import convert, describe
from tomlm.compiler.weights.sources import WeightSource
from tomlm.core.contract.compiled import Adapters, Cache, CompiledSpec, StepInput, Weights
from tomlm.core.contract.manifest import AdapterSite, Bucket, Identity, Manifest, Phase
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.choice import KernelChoice, check_kernels

log = logging.getLogger(__name__)

# The CPU kernels skip padding rows, so a few far-apart buckets serve there.
CPU_BUCKETS = {"prefill": (8, 32, 128, 512), "decode": (1, 4, 16, 32)}
# On a GPU, fewer than 8 rows are no faster, and one row takes more launches.
GPU_BUCKETS = {"prefill": (16, 128, 512, 2048), "decode": (8, 16, 32, 64, 128, 256)}


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What the manifest takes from the checkpoint and the spec, and not from the plan."""

    identity: Identity
    stop_ids: tuple[int, ...]
    adapter_sites: dict[str, AdapterSite]


def lower(
    network: Network, supplies: Mapping[str, WeightSource], provenance: Provenance, options: CompileOptions
) -> CompiledSpec:
    plan, devices = network.plan, network.devices
    if options.ep > 1 and not any(layer.moe for layer in plan.layers):
        raise TomlmError("--ep spreads experts over devices, and this model has none. Use --tp.")
    weights = {
        each.name: describe(each.slot, supplies[each.name], devices, options.quantize) for each in network.wanted()
    }
    shapes = network.attention_shapes()
    shares = (info.share(options.tp, options.ep) for info in weights.values())
    kernels = check_kernels(devices.kernels, shapes, [each for each in shares if isinstance(each, Matrix)])
    if kernels != devices.kernels:
        network = Network(plan, dataclasses.replace(devices, kernels=kernels), network.cache_dtype)

    max_context = _max_context(plan, options.max_context)
    buckets = _buckets(kernels.platform, options)
    longest_step = max(bucket.tokens for bucket in buckets if bucket.phase == "prefill")
    layout = network.cache_layout(options.kv_layout, max_context, longest_step)
    if options.kv_layout == "ring" and not any(shape.window for shape in shapes):
        log.warning("No layer of this model has a window, so the ring layout has no effect: its cache stays paged.")
    phases: tuple[Phase, ...] = ("prefill", "decode")
    manifest = Manifest(
        identity=provenance.identity,
        vocab_size=plan.model.vocab,
        hidden_size=plan.model.embedding_width or plan.model.hidden,
        max_context=max_context,
        stop_ids=provenance.stop_ids,
        prefill_again_past=min(plan.rope_thresholds, default=None),
        buckets=buckets,
        cache_groups=layout.groups,
        weights=weights,
        adapter_sites=provenance.adapter_sites,
        adapter_slots=options.max_adapters,
        adapter_rank=options.adapter_rank,
        kernels=KernelChoice.of(kernels),
        attention_kernels={
            phase: tuple(dict.fromkeys(kernels.explain_attention(shape, phase == "decode") for shape in shapes))
            for phase in phases
        },
        tp=options.tp,
        ep=options.ep,
    )
    return CompiledSpec(
        manifest=manifest,
        plan=plan.model_dump_json(),
        prefill=spread_forward(functools.partial(_step, network, layout, False), manifest),
        decode=spread_forward(functools.partial(_step, network, layout, True), manifest),
        head=spread_head(network.head, manifest),
        read_weight=lambda name: convert(name, supplies[name].read(), weights[name]),
    )


def _step(
    network: Network,
    layout: CacheLayout,
    decoding: bool,
    weights: Weights,
    adapters: Adapters,
    cache: Cache,
    given: StepInput,
) -> tuple[Array, Cache]:
    stages, updated = network.forward(layout, decoding, weights, adapters, cache, given)
    # A cache that changed its form could not be donated, and would be copied at every step.
    chex.assert_trees_all_equal_shapes_and_dtypes(cache, updated)
    return stages["final_norm"], updated


def _max_context(plan: Plan, asked: int | None) -> int:
    trained = plan.model.context
    if asked is not None and asked > trained:
        if isinstance(plan.added_position, Learned):
            raise TomlmError(f"--max-context is {asked:,}, but the model has learned only {trained:,} positions.")
        if any(layer.rotation and isinstance(layer.rotation[0].scaling, DynamicScaling) for layer in plan.layers):
            raise TomlmError(
                f"--max-context is {asked:,}, but dynamic RoPE is supported only up to its original {trained:,} "
                "tokens: past them, every token would change all cached keys."
            )
        log.warning("A context of %d tokens is past the %d that the model was made for.", asked, trained)
    return asked or trained


def _buckets(platform: str, options: CompileOptions) -> tuple[Bucket, ...]:
    ladders = CPU_BUCKETS if platform == "cpu" else GPU_BUCKETS
    sequences = options.max_sequences or ladders["decode"][-1]
    tops: dict[Phase, int] = {"prefill": options.max_step_tokens or ladders["prefill"][-1], "decode": sequences}
    return tuple(
        Bucket(phase=phase, tokens=tokens, sequences=min(tokens, sequences))
        for phase, top in tops.items()
        for tokens in (*(size for size in ladders[phase] if size < top), top)
    )
