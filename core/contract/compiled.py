"""The compiled result: a manifest, a function for each of its programs, and a way to read the weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jaxtyping import Array, Float

from tomlm.core.contract.manifest import Manifest
from tomlm.core.formats.selection import WHOLE, Selection
from tomlm.core.warm import WarmCache

Weights = dict[str, Any]
"""An array or a tiled `Matrix` on the device for each of `Manifest.weights`."""

Adapters = dict[str, tuple[Float[Array, "slots rank inputs"], Float[Array, "slots outputs rank"]]]
"""The float32 down and up factors for each of `Manifest.adapter_sites`, scale included. Empty if there are no slots."""

Cache = tuple[tuple[Array, ...], ...]
"""The arrays of each of `Manifest.cache_groups`. Unused pages may hold anything."""

Arrays = dict[str, Array]
"""An array for each of a program's inputs, or for each of its outputs."""

Function = Callable[[Weights, Adapters, Cache, Arrays], tuple[Arrays, Cache]]
"""Every program is called in this one way. It is pure and traceable."""


class WeightReader(Protocol):
    def __call__(self, name: str, selection: Selection = WHOLE, /) -> Any:
        """Give one weight, or a part of it, in its canonical form: a NumPy array or a `Matrix` of them."""


@dataclasses.dataclass(frozen=True)
class CompiledSpec:
    """A model that is ready to run. The runtime jits its functions together with the sampler."""

    manifest: Manifest
    plan: str
    """JSON that only the compiler reads, to lower the model again."""
    functions: Mapping[str, Function]
    """One for each of `Manifest.programs`."""
    read_weight: WeightReader
    fixed_pages: tuple[int, ...] | None = None
    """Some exported functions serve only a cache with exactly these pages in each group."""
    open_tower: "Callable[[], CompiledSpec] | None" = None
    """Gives the model's image tower, which is a compiled result of its own. Until this is called, it costs nothing."""
    warm: WarmCache | None = None
    """Where the runtime may keep this model's placed weights for its next start. It is on one CPU."""
    unrounded: Mapping[str, Callable[[Selection], Any]] = dataclasses.field(default_factory=dict)
    """For each weight that `--quantize` rounds as it is read, a way to read it as it is stored."""
