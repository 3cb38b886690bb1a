"""Lower a network and the sources of its weights to the compiled result: a manifest, and its functions."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

import chex
import jax.numpy as jnp

from tomlm.compiler.layers.cache_layout import CacheLayout
from tomlm.compiler.layers.drafter import DrafterNetwork
from tomlm.compiler.layers.network import Network
from tomlm.compiler.lower.drafter import LoweredDrafter, join_caches, lower_drafter
from tomlm.compiler.lower.limits import context_length, rollback_tokens, step_buckets
from tomlm.compiler.lower.offload import offload_experts
from tomlm.compiler.lower.pooling import lower_pooling
from tomlm.compiler.lower.ports import ExtraPorts, image_prefill
from tomlm.compiler.lower.shard import shard
from tomlm.compiler.lower.weights import checked_kernels, describe_weights, is_rounded, weight_reader
from tomlm.compiler.plan.drafter import DrafterPlan
from tomlm.compiler.stored_plan import write_plan
from tomlm.compiler.weights.sources import WeightSource
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, CompiledSpec, Function, Weights
from tomlm.core.contract.drafter import TAPS
from tomlm.core.contract.manifest import AdapterSite, Identity, Manifest, Phase
from tomlm.core.contract.programs import Program, text_programs, with_settled_lengths
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.kernels.choice import KernelChoice
from tomlm.core.options import CompileOptions

log = logging.getLogger(__name__)

PHASES: tuple[Phase, ...] = ("prefill", "decode")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What the manifest takes from the checkpoint and the spec, and not from the plan."""

    identity: Identity
    stop_ids: tuple[int, ...]
    adapter_sites: dict[str, AdapterSite]

    @classmethod
    def of(cls, manifest: Manifest) -> "Provenance":
        return cls(manifest.identity, manifest.stop_ids, manifest.adapter_sites)


def lower(
    network: Network,
    sources: Mapping[str, WeightSource],
    provenance: Provenance,
    options: CompileOptions,
    extra_ports: ExtraPorts,
    drafter_plan: DrafterPlan | None = None,
    draft_quantize: NamedEncoding | None = None,
) -> CompiledSpec:
    """Make the manifest and the functions. No weight is read yet, and nothing is traced.

    `sources` has a drafter's weights too. Without `draft_quantize`, they are quantised as the model's are.
    """
    plan = network.plan
    requests = network.weight_requests()
    if options.ep > 1 and not any(request.slot.experts for request in requests):
        raise TomlmError("--ep spreads experts over devices, and this model has none. Use --tp.")
    weights = describe_weights(requests, sources, network, options.quantize)
    shapes = network.attention_shapes()
    drafter = DrafterNetwork.of(drafter_plan, network) if drafter_plan else None
    if drafter is not None:
        own = drafter.weight_requests(len(plan.layers))
        weights |= describe_weights(own, sources, network, draft_quantize or options.quantize)
        requests, shapes = requests + own, list(dict.fromkeys([*shapes, *drafter.body.attention_shapes()]))
    kernels, profile = checked_kernels(network.devices, shapes, weights.values()), network.devices.profile
    if kernels != network.devices.kernels:
        network = Network(plan, dataclasses.replace(network.devices, kernels=kernels), network.cache_dtype)
        drafter = DrafterNetwork.of(drafter_plan, network) if drafter_plan else None

    max_context = context_length(plan, options.max_context)
    offload = offload_experts(weights, requests, network.devices, options.expert_memory)
    buckets = step_buckets(profile, options, is_offloading=offload.buffer_bytes > 0)
    longest_step = max(bucket.tokens for bucket in buckets if bucket.phase == "prefill")
    layout = network.cache_layout(options.kv_layout, max_context, longest_step, rollback_tokens(options, drafter_plan))
    if options.kv_layout == "ring" and not any(group.layout == "ring" for group in layout.groups):
        log.warning("No layer of this model has a window, so the ring layout has no effect: its cache stays paged.")
    drafting = None
    if drafter is not None:
        layout, own_layout = join_caches(layout, drafter, options.kv_layout, max_context, longest_step)
        drafting = lower_drafter(drafter, own_layout, plan, weights)
    programs = _model_programs(network, layout, extra_ports, drafting)
    manifest = Manifest(
        identity=provenance.identity,
        vocab_size=plan.model.vocab,
        hidden_size=plan.model.head_width,
        max_context=max_context,
        stop_ids=provenance.stop_ids,
        prefill_again_past=min(plan.rope_thresholds, default=None),
        programs=programs | (drafting.programs if drafting else {}),
        buckets=buckets,
        cache_groups=layout.groups,
        weights=offload.weights,
        expert_buffer_bytes=offload.buffer_bytes,
        adapter_sites=provenance.adapter_sites,
        adapter_slots=options.max_adapters,
        adapter_rank=options.adapter_rank,
        adapter_experts=options.adapter_experts,
        kernels=KernelChoice.of(kernels),
        attention_kernels={
            phase: tuple(dict.fromkeys(kernels.explain_attention(shape, phase == "decode") for shape in shapes))
            for phase in PHASES
        },
        tp=options.tp,
        ep=options.ep,
        drafter=drafting.info if drafting else None,
    )
    taps = drafting.info.taps if drafting else ()
    functions: dict[str, Function] = {
        name: functools.partial(_step, network, layout, program, taps, name == "decode")
        for name, program in programs.items()
        if program.stateful
    } | {"head": functools.partial(_head, network)}
    functions |= drafting.functions if drafting else {}
    if plan.pooler is not None:
        manifest, functions = lower_pooling(network, manifest, options, extra_ports.hidden_states)
    return CompiledSpec(
        manifest=manifest,
        plan=write_plan(plan, drafter_plan),
        functions={name: shard(function, manifest) for name, function in functions.items()},
        read_weight=weight_reader(sources, weights),
        unrounded={name: source.read_part for name, source in sources.items() if is_rounded(source, weights[name])},
    )


def _model_programs(
    network: Network, layout: CacheLayout, extra_ports: ExtraPorts, drafting: LoweredDrafter | None
) -> dict[str, Program]:
    """The signatures of the model's own programs, with every port that the options and a drafter add."""
    plan, devices = network.plan, network.devices
    table_widths = [group.table_width for group in layout.groups]
    dtype = devices.profile.activation_dtype(devices.kernels.dtype)
    programs = text_programs(table_widths, plan.model.head_width, plan.model.vocab, dtype)
    for phase in PHASES:
        step = programs[phase]
        if any(group.rollback for group in layout.groups):
            step = with_settled_lengths(step)
        step = extra_ports.added_to(step, plan)
        programs[phase] = drafting.with_taps(step) if drafting else step
    if extra_ports.images:
        programs[IMAGE_PREFILL] = image_prefill(programs["prefill"], plan)
    return programs


def _step(
    network: Network,
    layout: CacheLayout,
    program: Program,
    taps: tuple[str, ...],
    decoding: bool,
    weights: Weights,
    adapters: Adapters,
    cache: Cache,
    inputs: Arrays,
) -> tuple[Arrays, Cache]:
    declared = {name: inputs[name] for name in program.inputs}
    states, updated = network.forward(layout, decoding, weights, adapters, cache, declared)
    # A cache that changed its form could not be donated, and would be copied at every step.
    chex.assert_trees_all_equal_shapes_and_dtypes(cache, updated)
    if taps:
        states[TAPS] = jnp.concatenate([states[name].astype(program.outputs[TAPS].dtype) for name in taps], axis=1)
    return {name: states[name] for name in program.outputs}, updated


def _head(network: Network, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
    return {"logits": network.logits(weights, inputs["hidden"], inputs["live"])}, cache
