"""The compiler, end to end: find the spec, bind it, match the weights, and lower."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from pydantic import ValidationError

from tomlm.compiler.layers.network import Network, layer_prefix
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.lower.programs import Provenance, lower
from tomlm.compiler.options import CompileOptions
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.weights.match import EMBEDDING, HEAD, Matcher, Matching
from tomlm.compiler.weights.sources import WeightSource, at_random, from_store, unpacked
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import AdapterSite, Identity, Manifest, Rows
from tomlm.core.errors import TomlmError
from tomlm.core.formats.published import Packing
from tomlm.core.formats.stores import Store
from tomlm.core.kernels.choice import Dtype, choose_kernels

log = logging.getLogger(__name__)


def compile_model(source: Path | Source, options: CompileOptions | None = None) -> CompiledSpec:
    """A path is a checkpoint's folder, or a spec file with literal sizes. Weights are read when asked for."""
    options = options or CompileOptions()
    if isinstance(source, Path):
        if source.is_file():
            options = dataclasses.replace(options, spec=options.spec or source)
            source = Source({})
        else:
            source = Source.of(source)
    bound, packing = _bind_source(source, options), Packing.of(source.config)

    if options.random_weights:
        stated = [config.get(key) for config in (source.config, bound.scope.config) for key in ("dtype", "torch_dtype")]
        network = build_network(bound.plan, options, str(next(filter(None, stated), "float32")))
        supplies = {each.name: at_random(each, packing) for each in network.wanted()}
        fingerprint = "random"
    else:
        store = source.open()
        network = build_network(bound.plan, options, _stored_dtype(store))
        matching = Matcher(bound, network.wanted()).match(store.headers, packing)
        if matching.problems:
            raise SpecError(matching.problems)
        network = _untie_if_needed(network, matching, store)
        supplies = {each.name: from_store(store, matching.pieces[each.name], each.slot) for each in network.wanted()}
        fingerprint = store.fingerprint()
    if options.quantize and packing.encoding != "plain":
        log.info("Weights stored as %s stay so; only the others become %s.", packing.encoding, options.quantize)

    identity = Identity(spec=bound.scope.spec.digest, weights=fingerprint, tokenizer=source.tokenizer_identity())
    stop_ids = tuple(each for each in source.stop_ids(bound.scope.config) if 0 <= each < bound.plan.model.vocab)
    return lower(network, supplies, Provenance(identity, stop_ids, _adapter_sites(bound, network)), options)


def relower(plan: str, manifest: Manifest, read_weight: Callable[[str], Any], options: CompileOptions) -> CompiledSpec:
    """Lower a compiled model again, for this machine and these options, from its plan and its durable weights."""
    try:
        network = build_network(Plan.model_validate_json(plan), options, manifest.kernels.dtype)
    except ValidationError as error:
        raise TomlmError(
            f"The stored plan is not valid ({error.errors()[0]['msg']}). Compile the model again."
        ) from None
    if {each.name: each.slot.shape for each in network.wanted()} != {n: i.shape for n, i in manifest.weights.items()}:
        raise TomlmError("The stored plan and the stored weights do not belong together. Compile the model again.")
    supplies = {
        name: WeightSource(functools.partial(read_weight, name), info.encoding or "plain", info.group)
        for name, info in manifest.weights.items()
    }
    return lower(network, supplies, Provenance(manifest.identity, manifest.stop_ids, manifest.adapter_sites), options)


def _bind_source(source: Source, options: CompileOptions) -> Bound:
    spec = find_spec(source.config, options.spec, source.folder)
    log.info("Using the spec %s.", spec.path)
    bound = bind(spec, source.config)
    if bound.unread_keys:
        log.warning(
            "The spec '%s' does not read these config keys: %s. If one changes the model, the output will be wrong; "
            "if none does, list them under `inert`.",
            spec.name,
            ", ".join(bound.unread_keys),
        )
    return bound


def build_network(plan: Plan, options: CompileOptions, stored_dtype: str) -> Network:
    on_cpu = options.target is None and jax.default_backend() == "cpu"
    dtype: Dtype = options.dtype or (
        "bfloat16" if stored_dtype == "bfloat16" or (stored_dtype == "float16" and not on_cpu) else "float32"
    )
    if options.dtype is None and stored_dtype != dtype:
        log.info("The weights are stored as %s, and run as %s.", stored_dtype, dtype)
    return Network(
        plan, Devices(choose_kernels(dtype, options.target), options.tp, options.ep), options.kv_dtype or dtype
    )


def _untie_if_needed(network: Network, matching: Matching, store: Store) -> Network:
    """The network with a head of its own, if the config ties the head and a different one is stored."""
    plan = network.plan
    if not plan.model.tied_head or HEAD not in matching.pieces:
        return network
    head, embedding = (unpacked(matching.pieces[name][0].tensors[0].read(store)) for name in (HEAD, EMBEDDING))
    if np.array_equal(head, embedding):
        return network
    log.warning("The config ties the head to the embedding, but the stored head differs. Using the stored head.")
    untied = plan.model_copy(update={"model": plan.model.model_copy(update={"tied_head": False})})
    return Network(untied, network.devices, network.cache_dtype)


def _stored_dtype(store: Store) -> str:
    sizes: collections.Counter[str] = collections.Counter()
    for header in store.headers.values():
        if "float" in header.dtype.name and header.dtype.itemsize > 1:
            sizes[header.dtype.name] += math.prod(header.shape)
    return max(sizes, key=sizes.__getitem__, default="float32")


def _adapter_sites(bound: Bound, network: Network) -> dict[str, AdapterSite]:
    matcher, sites = Matcher(bound, network.wanted()), {}
    for wanted in matcher.wanted:
        if wanted.layer is not None and wanted.slot.kind == "linear" and not wanted.slot.experts:
            for part in wanted.slot.parts:
                candidates = list(matcher.candidates(wanted.layer, part))
                modules = [module for each in candidates if each.rows == candidates[0].rows for module in each.modules]
                rows = candidates[0].rows if candidates else Rows(groups=1, stride=part.size, start=0, size=part.size)
                sites[layer_prefix(wanted.layer) + part.role] = AdapterSite(
                    modules=tuple(modules), rows=rows, inputs=wanted.slot.inputs
                )
    return sites
