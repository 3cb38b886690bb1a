"""The compiler, end to end: find the spec, bind it, match the weights, and lower."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tomlm.compiler.drafter import DrafterSource, DraftTarget, check_drafter, match_drafter
from tomlm.compiler.drafter import is_drafter as is_drafter
from tomlm.compiler.layers.drafter import DrafterNetwork
from tomlm.compiler.layers.network import EMBEDDING, HEAD, Network
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.lower.ports import ExtraPorts
from tomlm.compiler.lower.programs import Provenance, lower
from tomlm.compiler.lower.tower import lower_tower
from tomlm.compiler.output import could_generate, with_pooler, with_pooler_weights
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.departures import departures
from tomlm.compiler.spec.lookup import find_spec, why_no_text
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.spec.reader import shipped_specs
from tomlm.compiler.spec.tower import tower_named
from tomlm.compiler.stored_plan import read_drafter_plan, read_plan, read_tower_plan
from tomlm.compiler.tower import compile_tower
from tomlm.compiler.weights.adapter_sites import adapter_sites
from tomlm.compiler.weights.match import Matcher, Matching
from tomlm.compiler.weights.sources import WeightSource, already_converted, at_random, from_store, unpacked
from tomlm.core.contract.compiled import CompiledSpec, WeightReader
from tomlm.core.contract.manifest import Identity, Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.published import Packing
from tomlm.core.formats.stores import Header, Store
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.machine import Dtype
from tomlm.core.kernels.profile import GPU, profile_of
from tomlm.core.options import CompileOptions

log = logging.getLogger(__name__)


def compile_model(
    source: Path | Source,
    options: CompileOptions | None = None,
    extra_ports: ExtraPorts | None = None,
    drafter: DrafterSource | None = None,
    draft_quantize: NamedEncoding | None = None,
) -> CompiledSpec:
    """Compile a `Source`, a checkpoint's folder, or a spec file with literal sizes. Weights are read only later."""
    options = options or CompileOptions()
    if isinstance(source, Path):
        if source.is_file():
            options = options.replace(spec=options.spec or source)
            source = Source({})
        else:
            source = Source.of(source)
    packing, bound = Packing.of(source.config), _bind_source(source, options)
    find_weights = _random_weights if options.random_weights else _stored_weights
    network, sources, fingerprint = find_weights(source, bound, packing, options)
    if options.quantize and (kept := {str(each.encoding) for each in sources.values()} - {"plain"}):
        log.warning(
            "--quantize %s applies only to the weights that are stored plain. Those packed as %s stay as they are.",
            options.quantize,
            ", ".join(sorted(kept)),
        )

    identity = Identity(spec=bound.scope.spec.digest, weights=fingerprint, tokenizer=source.tokenizer_identity())
    stop_ids = tuple(each for each in source.stop_ids(bound.scope.config) if 0 <= each < bound.plan.model.vocab)
    provenance = Provenance(identity, stop_ids, adapter_sites(bound, network))
    has_tower = bound.plan.pooler is None and tower_named(bound.scope.spec, source.config) is not None
    ports = dataclasses.replace(extra_ports or ExtraPorts(), images=has_tower)
    drafter_plan = None
    if drafter is not None:
        target = DraftTarget(network, sources, identity.tokenizer, source, bound.scope.spec)
        drafter_plan, drafter_sources = match_drafter(drafter, target, options.random_weights)
        sources |= drafter_sources
    compiled = lower(network, sources, provenance, options, ports, drafter_plan, draft_quantize)
    open_tower = functools.partial(compile_tower, source, bound, network.devices, options.random_weights)
    return dataclasses.replace(compiled, open_tower=open_tower) if has_tower else compiled


def check_config(
    source: Source,
    options: CompileOptions,
    drafter: DrafterSource | None = None,
    tensor_names: Collection[str] | None = None,
) -> None:
    """Refuse a checkpoint whose config alone shows that it cannot run, so that its weights need not be fetched.

    `tensor_names` come from its shard index, if it has one. They show whether its MTP layers were saved.
    """
    Packing.of(source.config)
    spec = _find_model_spec(source, options)
    bound = bind(spec, source.config)
    if drafter is not None:
        plan = bound.plan if could_generate(bound, source) else with_pooler(bound, source, options.task).plan
        check_drafter(drafter, DraftTarget(Network.plain(plan), {}, None, source, spec), tensor_names)
    if options.task is None and could_generate(bound, source):
        return
    generates = with_pooler(bound, source, options.task).plan.pooler is None
    if generates and spec.path in shipped_specs().values() and (reason := why_no_text(source.config)):
        raise TomlmError(f"This checkpoint cannot generate text: {reason}. Choose a causal language model.")


def relower(
    plan: str,
    manifest: Manifest,
    read_weight: WeightReader,
    options: CompileOptions,
    drafter: DrafterSource | None = None,
    draft_quantize: NamedEncoding | None = None,
) -> CompiledSpec:
    """Lower a compiled model again, for this machine and these options, from its plan and its canonical weights.

    It keeps the drafter that it has, unless it is given another.
    """
    if manifest.tower is not None:
        kernels = choose_kernels(options.dtype or manifest.kernels.dtype, options.target)
        devices = Devices(kernels, options.tp, options.ep)
        return lower_tower(read_tower_plan(plan), already_converted(manifest, read_weight), manifest.identity, devices)
    network = build_network(read_plan(plan), options, manifest.kernels.dtype)
    requests, drafter_plan = network.weight_requests(), read_drafter_plan(plan) if manifest.drafter else None
    own = {request.name for request in requests}
    if drafter_plan is not None:
        requests += DrafterNetwork.of(drafter_plan, network).weight_requests(len(network.layers))
    stored_shapes = {name: info.shape for name, info in manifest.weights.items()}
    if {each.name: each.slot.shape for each in requests} != stored_shapes:
        raise TomlmError("The stored plan and the stored weights do not belong together. Compile the model again.")
    sources = already_converted(manifest, read_weight)
    if drafter is not None:
        sources = {name: source for name, source in sources.items() if name in own}
        target = DraftTarget(network, sources, manifest.identity.tokenizer)
        drafter_plan, drafter_sources = match_drafter(drafter, target, options.random_weights)
        sources |= drafter_sources
    ports = ExtraPorts.of(manifest)
    return lower(network, sources, Provenance.of(manifest), options, ports, drafter_plan, draft_quantize)


def _find_model_spec(source: Source, options: CompileOptions) -> Spec:
    if options.spec is None and is_drafter(source):
        raise TomlmError("This checkpoint is a drafter, which cannot run alone. Load its target, with it as --draft.")
    spec = find_spec(source.config, options.spec, source.folder)
    if spec.drafter:
        raise TomlmError(f"The spec '{spec.name}' is a drafter's, which cannot run alone. Give it as --draft.")
    return spec


def _bind_source(source: Source, options: CompileOptions) -> Bound:
    spec = _find_model_spec(source, options)
    log.info("Using the spec %s.", spec.path)
    bound = with_pooler(bind(spec, source.config), source, options.task)
    if bound.unread_keys:
        log.warning(
            "The spec '%s' does not read these config keys: %s. If one changes the model, the output will be wrong; "
            "if none does, list them under `inert`.",
            spec.name,
            ", ".join(bound.unread_keys),
        )
    for warning in departures(bound.scope):
        log.warning("The spec '%s' departs from transformers. %s", spec.name, warning)
    return bound


class _NetworkAndWeights(NamedTuple):
    """These are found together, since the tensors decide the network's dtype and whether its head is tied."""

    network: Network
    sources: dict[str, WeightSource]
    fingerprint: str


def _stored_weights(source: Source, bound: Bound, packing: Packing, options: CompileOptions) -> _NetworkAndWeights:
    store = with_pooler_weights(source.open(), bound, source)
    network = _with_shared_weights(build_network(bound.plan, options, stored_dtype(store.headers)), bound)
    matching = Matcher(source.as_stored(bound), network.weight_requests()).match(store.headers, packing)
    if matching.problems:
        raise SpecError(matching.problems)
    network = _untie_if_needed(network, matching, store)
    sources = {each.name: from_store(store, matching.parts[each.name], each.slot) for each in network.weight_requests()}
    return _NetworkAndWeights(network, sources, store.fingerprint())


def _random_weights(source: Source, bound: Bound, packing: Packing, options: CompileOptions) -> _NetworkAndWeights:
    dtype = _likely_dtype([source.config, bound.scope.config], packing)
    network = _with_shared_weights(build_network(bound.plan, options, dtype), bound)
    matcher = Matcher(bound, network.weight_requests())
    sources = {each.name: at_random(each, *matcher.usual_form(each, packing)) for each in matcher.requests}
    return _NetworkAndWeights(network, sources, "random")


def _with_shared_weights(network: Network, bound: Bound) -> Network:
    """The network with one weight for all the places whose weights are stored in the same rows."""
    if not (shared := Matcher(bound, network.weight_uses()).shared_weights()):
        return network
    return network.with_plan(network.plan.model_copy(update={"shared_weights": shared}))


def build_network(plan: Plan, options: CompileOptions, stored: str) -> Network:
    """Build the modules, with the dtype and the kernels that suit the weights and the device."""
    profile = GPU if options.target else profile_of(jax.default_backend())
    # Rounding float16 to bfloat16 loses precision, which pays only on a device that computes in bfloat16.
    is_narrow = stored == "bfloat16" or (stored == "float16" and profile.narrow_activations)
    dtype: Dtype = options.dtype or ("bfloat16" if is_narrow else "float32")
    if options.dtype is None and stored != dtype:
        log.info("The weights are stored as %s, and run as %s.", stored, dtype)
    devices = Devices(choose_kernels(dtype, options.target), options.tp, options.ep)
    return Network(plan, devices, options.kv_dtype or dtype)


def _untie_if_needed(network: Network, matching: Matching, store: Store) -> Network:
    """The network with a head of its own, if the config ties the head and a different one is stored."""
    plan = network.plan
    if not plan.model.tied_head or HEAD not in matching.parts:
        return network
    head, embedding = (unpacked(matching.parts[name][0].tensors[0].read(store)) for name in (HEAD, EMBEDDING))
    if np.array_equal(head, embedding):
        return network
    log.warning("The config ties the head to the embedding, but the stored head differs. Using the stored head.")
    untied = plan.model.model_copy(update={"tied_head": False})
    return network.with_plan(plan.model_copy(update={"model": untied}))


def stored_dtype(headers: Mapping[str, Header]) -> str:
    """The dtype of most of the numbers that are not packed."""
    sizes: collections.Counter[str] = collections.Counter()
    for header in headers.values():
        if "float" in header.dtype.name and header.dtype.itemsize > 1:
            sizes[header.dtype.name] += math.prod(header.shape)
    return max(sizes, key=sizes.__getitem__, default="float32")


def _likely_dtype(configs: list[dict[str, Any]], packing: Packing) -> str:
    """The dtype that a checkpoint is stored in, judged from its configs alone."""
    for config in configs:
        if stated := config.get("dtype") or config.get("torch_dtype"):
            return str(stated)
    # Whoever packs a model's matrices to save space does not leave the rest in float32.
    return "bfloat16" if packing.schemes else "float32"
