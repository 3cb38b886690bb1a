"""A module without its weights: the names under which it asks for them, and a way to fill them in."""

import dataclasses
import re
from typing import Generic, TypeVar

from flax import nnx

from tomlm.compiler.layers.equations.shorthand import stored_weight_name
from tomlm.compiler.layers.weight import Slot, Weight
from tomlm.core.contract.compiled import Weights

M = TypeVar("M", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class WeightRequest:
    """A weight that a network needs, and the layer under which the checkpoint stores it."""

    name: str
    layer: int | None
    slot: Slot


class Blueprint(Generic[M]):
    """A module that has no weights yet. It is hashed by identity, so it can be a static argument of `jax.jit`."""

    def __init__(self, module: M) -> None:
        self.module = module
        self._graph, state = nnx.split(module)
        flat = dict(nnx.to_flat_state(state))
        # These names are stored in artifacts, so renaming a module's attribute needs a migration.
        self._names = {path: _weight_name(path) for path in flat}
        self.slots: dict[str, Slot] = {name: flat[path].get_value() for path, name in self._names.items()}

    def requests(self, prefix: str, layer: int | None = None) -> list[WeightRequest]:
        """A request for each of this module's weights, with `prefix` before its name."""
        return [WeightRequest(prefix + name, layer, slot) for name, slot in self.slots.items()]

    def pick(self, weights: Weights, prefix: str) -> Weights:
        """This module's weights, out of the model's, where their names start with `prefix`."""
        return {name: weights[prefix + name] for name in self.slots}

    def fill(self, weights: Weights) -> M:
        """A copy of the module that holds these weights, ready to be called."""
        state = nnx.from_flat_state({path: Weight(weights[name]) for path, name in self._names.items()})
        return nnx.merge(self._graph, state)


def _weight_name(path: tuple[object, ...]) -> str:
    """A weight is named after the attributes that lead to it, less those that only hold others."""
    dotted = ".".join(map(str, path)).replace(".equations.by_role", "").replace(".by_role", "")
    return stored_weight_name(re.sub(r"^(branches|joins\.\d+)\.", "", dotted))


def layer_prefix(layer: int) -> str:
    """How the names of a layer's weights and adapter sites start."""
    return f"layers.{layer}."
