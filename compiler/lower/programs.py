"""Lower a network and the sources of its weights to the compiled result: a manifest, and its functions."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping

import chex
import jax.numpy as jnp

from tomlm.compiler.layers.cache_layout import CacheLayout
from tomlm.compiler.layers.drafter import DrafterNetwork
from tomlm.compiler.layers.network import EMBEDDING, Network, WeightRequest
from tomlm.compiler.lower.drafter import join_caches, lower_drafter
from tomlm.compiler.lower.offload import offload_experts
from tomlm.compiler.lower.pooling import lower_pooling
from tomlm.compiler.lower.ports import ExtraPorts, image_prefill
from tomlm.compiler.lower.shard import shard
from tomlm.compiler.plan.drafter import DrafterPlan
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.position import DynamicScaling, Learned
from tomlm.compiler.stored_plan import write_plan
from tomlm.compiler.weights.canonical import convert, describe
from tomlm.compiler.weights.sources import Tensor, WeightSource
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, CompiledSpec, Function, Weights
from tomlm.core.contract.drafter import TAPS
from tomlm.core.contract.manifest import AdapterSite, Bucket, Identity, Manifest, Phase, WeightInfo
from tomlm.core.contract.programs import Program, text_programs, with_settled_lengths
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import WHOLE, Selection, select
from tomlm.core.kernels.choice import KernelChoice, check_kernels
from tomlm.core.kernels.operands import AttentionShape
from tomlm.core.kernels.profile import DeviceProfile
from tomlm.core.options import MAX_ROLLBACK, CompileOptions

log = logging.getLogger(__name__)

STEPPING_DRAFTER_ROLLBACK = 7
"""A drafter that guesses a token at a time is seldom right for longer, and each token's room takes memory."""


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
    """`sources` has those of a drafter's weights too. They are quantised as the model's are, unless told otherwise."""
    plan = network.plan
    requests = network.weight_requests()
    if options.ep > 1 and not any(request.slot.experts for request in requests):
        raise TomlmError("--ep spreads experts over devices, and this model has none. Use --tp.")
    weights = _describe(requests, sources, network, options.quantize)
    shapes = network.attention_shapes()
    drafter = DrafterNetwork.of(drafter_plan, network) if drafter_plan else None
    if drafter is not None:
        own = drafter.weight_requests(len(plan.layers))
        weights |= _describe(own, sources, network, draft_quantize or options.quantize)
        requests, shapes = requests + own, list(dict.fromkeys([*shapes, *drafter.body.attention_shapes()]))
    network = _with_checked_kernels(network, shapes, weights.values())
    if drafter is not None and drafter.devices != network.devices:
        drafter = DrafterNetwork.of(drafter.plan, network)
    kernels, profile = network.devices.kernels, network.devices.profile

    max_context = _max_context(plan, options.max_context)
    offload = offload_experts(weights, requests, network.devices, options.expert_memory)
    buckets = _buckets(profile, options, is_offloading=offload.buffer_bytes > 0)
    longest_step = max(bucket.tokens for bucket in buckets if bucket.phase == "prefill")
    layout = network.cache_layout(options.kv_layout, max_context, longest_step, _rollback(options, drafter_plan))
    if options.kv_layout == "ring" and not any(group.layout == "ring" for group in layout.groups):
        log.warning("No layer of this model has a window, so the ring layout has no effect: its cache stays paged.")
    drafting = None
    if drafter is not None:
        layout, own_layout = join_caches(layout, drafter, options.kv_layout, max_context, longest_step)
        drafting = lower_drafter(drafter, own_layout, plan, weights)
    phases: tuple[Phase, ...] = ("prefill", "decode")
    hidden_size = plan.model.embedding_width or plan.model.hidden
    table_widths = [group.table_width for group in layout.groups]
    usual = text_programs(table_widths, hidden_size, plan.model.vocab, profile.activation_dtype(kernels.dtype))
    if any(group.rollback for group in layout.groups):
        usual |= {phase: with_settled_lengths(usual[phase]) for phase in phases}
    programs = usual | {phase: extra_ports.added_to(usual[phase], plan) for phase in phases}
    if drafting is not None:
        programs |= {phase: drafting.with_taps(programs[phase]) for phase in phases}
    if extra_ports.images:
        programs[IMAGE_PREFILL] = image_prefill(programs["prefill"], plan)
    manifest = Manifest(
        identity=provenance.identity,
        vocab_size=plan.model.vocab,
        hidden_size=hidden_size,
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
            for phase in phases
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
        read_weight=lambda name, selection=WHOLE: read_weight(name, sources[name], weights[name], selection),
        unrounded={name: source.read_part for name, source in sources.items() if _is_rounded(source, weights[name])},
    )


def read_weight(name: str, source: WeightSource, info: WeightInfo, selection: Selection) -> Tensor:
    # A row that is quantised here is read whole, so that its rounding does not depend on how it is sharded.
    is_rounded, column_axis = _is_rounded(source, info), len(info.shape) - 1
    after = {axis: kept for axis, kept in selection.items() if is_rounded and axis == column_axis}
    before = {axis: kept for axis, kept in selection.items() if axis not in after}
    weight: Tensor = select(convert(name, source.read_part(before), info), after)
    return weight


def _is_rounded(source: WeightSource, info: WeightInfo) -> bool:
    return info.encoding not in (None, "plain", source.encoding)


def _describe(
    requests: Iterable[WeightRequest],
    sources: Mapping[str, WeightSource],
    network: Network,
    quantize: NamedEncoding | None,
) -> dict[str, WeightInfo]:
    def active_share(request: WeightRequest) -> float:
        slot = request.slot
        if slot.experts:
            return slot.active_experts / slot.experts
        is_head = slot.parts[0].role == "head" or (request.name == EMBEDDING and network.plan.model.tied_head)
        return float(slot.kind != "table" or is_head)

    return {
        each.name: describe(each.slot, sources[each.name], network.devices, quantize).model_copy(
            update={"active_share": active_share(each)}
        )
        for each in requests
    }


def _with_checked_kernels(network: Network, shapes: list[AttentionShape], weights: Iterable[WeightInfo]) -> Network:
    """The network without any kernel that fails its check at the shapes that one device will give it."""
    devices = network.devices
    shares = (info.share(devices.tp, devices.ep) for info in weights)
    matrices = [share for share in shares if isinstance(share, Matrix)]
    kernels = check_kernels(devices.kernels, shapes, matrices)
    if kernels == devices.kernels:
        return network
    return Network(network.plan, dataclasses.replace(devices, kernels=kernels), network.cache_dtype)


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


def _rollback(options: CompileOptions, drafter: DrafterPlan | None) -> int:
    """How many tokens recurrent state must be able to take back."""
    if options.max_rollback or drafter is None:
        return options.max_rollback
    block = drafter.settings.block
    return min(block.drafts, MAX_ROLLBACK) if block else STEPPING_DRAFTER_ROLLBACK


def _max_context(plan: Plan, asked: int | None) -> int:
    trained = plan.model.context
    if asked is not None and asked > trained:
        if isinstance(plan.added_position, Learned):
            raise TomlmError(f"--max-context is {asked:,}, but the model has learned only {trained:,} positions.")
        if any(isinstance(rope.scaling, DynamicScaling) for rope, _ in plan.rotations):
            raise TomlmError(
                f"--max-context is {asked:,}, but dynamic RoPE is supported only up to its original {trained:,} "
                "tokens: past them, every token would change all cached keys."
            )
        log.warning("A context of %d tokens is past the %d that the model was made for.", asked, trained)
    return asked or trained


def _buckets(profile: DeviceProfile, options: CompileOptions, is_offloading: bool) -> tuple[Bucket, ...]:
    """The profile's sizes, up to a last one that is exactly the limit that the options set."""
    usual_sequences = profile.offloading_sequences if is_offloading else profile.decode_buckets[-1]
    usual_tokens = profile.offloading_step_tokens if is_offloading else profile.prefill_buckets[-1]
    max_sequences, max_tokens = options.max_sequences or usual_sequences, options.max_step_tokens or usual_tokens

    def up_to(limit: int, phase: Phase, sizes: tuple[int, ...]) -> list[Bucket]:
        kept = [size for size in sizes if size < limit] + [limit]
        return [Bucket(phase=phase, tokens=size, sequences=min(size, max_sequences)) for size in kept]

    return (
        *up_to(max_tokens, "prefill", profile.prefill_buckets),
        *up_to(max_sequences, "decode", profile.decode_buckets),
    )
