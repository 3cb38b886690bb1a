"""Finds the devices for a model, and cuts each weight into their shares."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tomlm.core.contract.manifest import MESH_AXES, Manifest, WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.formats.selection import WHOLE, Selection, select

RUN_WEIGHTS = 2**23
"""About how many weights of a stack of experts are read at a time."""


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


def shard_of(info: WeightInfo, manifest: Manifest, devices: Iterable[int]) -> Selection:
    """The part of a weight that some of the mesh's devices hold between them. An axis that is whole is left out."""
    shares = [_share_of(info, manifest, device) for device in devices]
    shard = {split.axis: np.unique([share[split.axis] for share in shares]) for split in info.splits}
    if info.encoding and (columns := shard.get(len(info.shape) - 1)) is not None:
        shard[len(info.shape) - 1] = np.arange(columns[0], columns[-1] + 1)
    return {axis: indices for axis, indices in shard.items() if len(indices) < info.shape[axis]}


def cut(weight: Any, info: WeightInfo, manifest: Manifest, device: int, shard: Selection = WHOLE) -> Any:
    """The share that the mesh's `device`-th device holds, from this shard of a canonical weight."""
    share = {
        axis: np.searchsorted(shard[axis], indices) if axis in shard else indices
        for axis, indices in _share_of(info, manifest, device).items()
    }
    form = jax.tree.structure(info.share(manifest.tp, manifest.ep))
    return jax.tree.unflatten(form, [np.array(leaf, order="C") for leaf in jax.tree.leaves(select(weight, share))])


def runs_of_experts(info: WeightInfo, manifest: Manifest, device: int) -> Iterator[Selection]:
    """A device's share of a stack of experts, in pieces that are small enough to hold in memory."""
    share = shard_of(info, manifest, [device])
    experts = share.get(0, np.arange(info.shape[0]))
    run = max(RUN_WEIGHTS // math.prod(info.shape[1:]), 1)
    for start in range(0, len(experts), run):
        yield {**share, 0: experts[start : start + run]}


def _share_of(info: WeightInfo, manifest: Manifest, device: int) -> Selection:
    place = {"ep": (device // manifest.tp, manifest.ep), "tp": (device % manifest.tp, manifest.tp)}
    return {split.axis: split.indices(*place[split.over]) for split in info.splits}
