"""Run functions that are written for one device's share on a whole mesh.

Cache arrays, and weights that are split, arrive with one more leading axis, which counts devices.
"""

from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Function, Weights
from tomlm.core.contract.manifest import MESH_AXES, Manifest

_SHARDED, _REPLICATED = PartitionSpec(MESH_AXES), PartitionSpec()


def shard(function: Function, manifest: Manifest) -> Function:
    if manifest.devices == 1:
        return function
    weight_specs = {name: _SHARDED if info.splits else _REPLICATED for name, info in manifest.weights.items()}

    def on_device(weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        outputs, cache = function(_own_weights(weights, manifest), adapters, _own(cache), inputs)
        return outputs, jax.tree.map(lambda array: array[None], cache)

    def on_mesh(weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        mesh = jax.sharding.get_abstract_mesh()  # If the caller set one, it also tells the kernels which GPU this is.
        if mesh.empty:
            mesh = AbstractMesh((manifest.ep, manifest.tp), MESH_AXES)
        sharded: Function = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(weight_specs, _REPLICATED, _SHARDED, _REPLICATED),
            out_specs=(_REPLICATED, _SHARDED),
            check_vma=False,
        )
        return sharded(weights, adapters, cache, inputs)

    return on_mesh


def _own(tree: Any) -> Any:
    """Drop the leading axis of devices, of which each device sees only its own entry."""
    return jax.tree.map(lambda array: array[0], tree)


def _own_weights(weights: Weights, manifest: Manifest) -> Weights:
    return {name: _own(weight) if manifest.weights[name].splits else weight for name, weight in weights.items()}
