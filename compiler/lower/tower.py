"""Lower an image tower to a compiled result of its own, with one program."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping

from tomlm.compiler.layers.step import Devices
from tomlm.compiler.layers.tower import TowerNetwork
from tomlm.compiler.lower.shard import shard
from tomlm.compiler.lower.weights import checked_kernels, weight_reader
from tomlm.compiler.plan.tower import ImageSettings, TowerPlan
from tomlm.compiler.weights.canonical import describe
from tomlm.compiler.weights.sources import WeightSource
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, CompiledSpec, Weights
from tomlm.core.contract.manifest import Identity, Manifest, WeightInfo
from tomlm.core.contract.programs import Counts, Port
from tomlm.core.contract.tower import TOWER, TowerInfo, tower_program
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.choice import KernelChoice

log = logging.getLogger(__name__)

FEWEST_PATCHES = 256
"""The smallest bucket, unless the spec says otherwise."""


def lower_tower(
    plan: TowerPlan, sources: Mapping[str, WeightSource], identity: Identity, devices: Devices
) -> CompiledSpec:
    """Lower a tower, with its weights as stored: it is small beside its decoder, and quantising it costs more."""
    try:
        network = TowerNetwork(plan, devices)
        weights = _describe(network, sources)
    except TomlmError as error:
        log.info("Each device runs the whole image tower, since it can't be shared out: %s", error)
        network = TowerNetwork(plan, Devices(devices.kernels))
        weights = _describe(network, sources)
    shapes = network.attention_shapes()
    kernels = checked_kernels(devices, shapes, weights.values())
    if kernels != devices.kernels:
        network = TowerNetwork(plan, dataclasses.replace(network.devices, kernels=kernels))

    image, width = plan.image, plan.projector.out_width
    rows = Port(per="row", shape=(1 + len(image.taps), width), dtype=devices.profile.activation_dtype(kernels.dtype))
    manifest = Manifest(
        identity=identity,
        vocab_size=0,
        hidden_size=width,
        max_context=0,
        stop_ids=(),
        prefill_again_past=None,
        programs={TOWER: tower_program(image.layout, rows)},
        buckets=(),
        cache_groups=(),
        weights=weights,
        adapter_sites={},
        adapter_slots=0,
        adapter_rank=0,
        kernels=KernelChoice.of(kernels),
        attention_kernels={"prefill": tuple(dict.fromkeys(kernels.explain_attention(each, False) for each in shapes))},
        tp=devices.tp,
        ep=devices.ep,
        tower=tower_info(plan),
    )
    return CompiledSpec(
        manifest=manifest,
        plan=plan.model_dump_json(),
        functions={TOWER: shard(functools.partial(_tower, network), manifest)},
        read_weight=weight_reader(sources, weights),
    )


def tower_info(plan: TowerPlan) -> TowerInfo:
    return TowerInfo(preprocessing=plan.preprocessing, layout=plan.image.layout, buckets=_buckets(plan.image))


def _describe(network: TowerNetwork, sources: Mapping[str, WeightSource]) -> dict[str, WeightInfo]:
    requests = network.weight_requests()
    return {each.name: describe(each.slot, sources[each.name], network.devices, None) for each in requests}


def _tower(
    network: TowerNetwork, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays
) -> tuple[Arrays, Cache]:
    return {"rows": network.forward(weights, inputs)}, cache


def _buckets(image: ImageSettings) -> tuple[Counts, ...]:
    """Sizes that double, up to a last one that holds the largest tile."""
    fewest = image.min_rows or math.ceil(FEWEST_PATCHES / image.merge**2)
    doublings = (fewest << power for power in range(image.max_rows.bit_length()))

    def bucket(rows: int) -> Counts:
        windows = 1
        if image.window:
            # A tile of one line has the most windows. It is rare, so only the last bucket has room for it.
            windows = math.ceil(rows / image.window) if rows == image.max_rows else 2 * rows // image.window**2 + 2
        return Counts(tokens=rows * image.merge**2, sequences=windows, rows=rows)

    return (*(bucket(rows) for rows in doublings if rows < image.max_rows), bucket(image.max_rows))
