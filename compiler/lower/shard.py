"""Run functions that are written for one device's share on a whole mesh.

Cache arrays, and weights that are split, arrive with one more leading axis, which counts devices.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array

from tomlm.core.contract.compiled import Adapters, Cache, Forward, Head, StepInput, Weights
from tomlm.core.contract.manifest import MESH_AXES, Manifest

_EACH, _ALL = PartitionSpec(MESH_AXES), PartitionSpec()


def spread_forward(forward: Forward, manifest: Manifest) -> Forward:
    def on_device(weights: Weights, adapters: Adapters, cache: Cache, given: StepInput) -> tuple[Array, Cache]:
        hidden, cache = forward(_own_weights(weights, manifest), adapters, _own(cache), given)
        return hidden, jax.tree.map(lambda array: array[None], cache)

    return forward if manifest.devices == 1 else _spread(on_device, manifest, (_ALL, _EACH, _ALL), (_ALL, _EACH))


def spread_head(head: Head, manifest: Manifest) -> Head:
    def on_device(weights: Weights, rows: Array, live: Array) -> Array:
        return head(_own_weights(weights, manifest), rows, live)

    return head if manifest.devices == 1 else _spread(on_device, manifest, (_ALL, _ALL), _ALL)


def _spread(on_device: Callable[..., Any], manifest: Manifest, rest: tuple[Any, ...], out: Any) -> Callable[..., Any]:
    weights = {name: _EACH if info.splits else _ALL for name, info in manifest.weights.items()}

    def on_mesh(*arguments: Any) -> Any:
        mesh = jax.sharding.get_abstract_mesh()  # If the caller set one, it also tells the kernels which GPU this is.
        if mesh.empty:
            mesh = AbstractMesh((manifest.ep, manifest.tp), MESH_AXES)
        return jax.shard_map(on_device, mesh=mesh, in_specs=(weights, *rest), out_specs=out, check_vma=False)(
            *arguments
        )

    return on_mesh


def _own(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[0], tree)


def _own_weights(weights: Weights, manifest: Manifest) -> Weights:
    return {name: _own(weight) if manifest.weights[name].splits else weight for name, weight in weights.items()}
