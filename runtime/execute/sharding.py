"""Finds the devices for a model, and cuts each weight into their shares."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tomlm.core.contract.manifest import MESH_AXES, Manifest, WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix


def find_mesh(manifest: Manifest) -> Mesh:
    """Arrange the devices so that neighbours along `tp`, which talk the most, are on one host where they can be."""
    devices, hosts = jax.devices(), jax.process_count()
    if manifest.devices > len(devices) or (hosts > 1 and manifest.devices != len(devices)):
        raise TomlmError(
            f"--tp {manifest.tp} times --ep {manifest.ep} is {manifest.devices}, but JAX sees {len(devices)} devices"
            + (f" on {hosts} hosts. Use them all." if hosts > 1 else ". Lower one, or add hosts with --coordinator.")
        )
    devices = devices[: manifest.devices]
    if len({getattr(device, "compute_capability", None) for device in devices}) > 1:
        kinds = ", ".join(dict.fromkeys(device.device_kind for device in devices))
        raise TomlmError(
            f"One program can't run on GPUs of different generations ({kinds}). "
            "Choose GPUs of one kind with CUDA_VISIBLE_DEVICES."
        )
    return Mesh(np.array(devices).reshape(manifest.ep, manifest.tp), MESH_AXES)


def cut(weight: Any, info: WeightInfo, manifest: Manifest, device: int) -> Any:
    """The share of a canonical weight that the mesh's `device`-th device holds."""
    place = {"ep": (device // manifest.tp, manifest.ep), "tp": (device % manifest.tp, manifest.tp)}
    for split in info.splits:
        ranges = split.ranges(*place[split.over])
        if isinstance(weight, Matrix) and split.axis == len(info.shape) - 1:
            (columns,) = ranges
            per_value = info.shape[-1] // weight.values.shape[-1]
            values = weight.values[..., columns.start // per_value : columns.stop // per_value]
            scales = weight.scales
            if scales is not None:
                scales = scales[..., columns.start // weight.group : -(-columns.stop // weight.group)]
            weight = dataclasses.replace(weight, values=values, scales=scales)
        else:
            indices = np.concatenate(ranges)
            weight = jax.tree.map(lambda leaf, indices=indices, axis=split.axis: leaf.take(indices, axis), weight)
    form = jax.tree.structure(info.share(manifest.tp, manifest.ep))
    return jax.tree.unflatten(form, [np.ascontiguousarray(leaf) for leaf in jax.tree.leaves(weight)])
