"""In a large step, copy each layer's experts from the host while the layer before it runs."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax

from tomlm.compiler.layers.weight import Slot
from tomlm.core.contract.compiled import Weights
from tomlm.core.kernels import host_experts

T = TypeVar("T")

ROWS_FOR_EACH_EXPERT = 2
"""With this many rows for each expert, 86% of them are chosen at random, so waiting for the router saves little."""


class ExpertStream:
    """Hands out the layers' weights, in order. At most two layers' experts are on the device at once.

    In a small step the experts stay on the host, and `Kernels.grouped_linear` copies those that the router chose.
    """

    def __init__(self, layers: Sequence[Weights], slots: Sequence[Mapping[str, Slot]], tokens: int) -> None:
        self._layers = layers
        streamed = (_worth_streaming(weights, own, tokens) for weights, own in zip(layers, slots, strict=True))
        self._waiting = {layer: experts for layer, experts in enumerate(streamed) if experts}
        self._fetched: dict[int, Weights] = {}

    def weights_for(self, layer: int, x: T) -> tuple[Weights, T]:
        """The layer's weights. `x` is its input, and the layer must be given the `x` that comes back."""
        if not self._fetched:
            x = self._fetch_next(x)
        if layer not in self._fetched:
            return self._layers[layer], x
        x = self._fetch_next(x)
        return self._layers[layer] | self._fetched.pop(layer), x

    def _fetch_next(self, x: T) -> T:
        if self._waiting:
            layer = min(self._waiting)
            # Without the barrier XLA could start every layer's copy at once, and run out of memory.
            x, experts = jax.lax.optimization_barrier((x, self._waiting.pop(layer)))
            self._fetched[layer] = host_experts.fetch(experts)
        return x


def _worth_streaming(weights: Weights, slots: Mapping[str, Slot], tokens: int) -> Weights:
    return {
        name: weights[name]
        for name, slot in slots.items()
        if 0 < ROWS_FOR_EACH_EXPERT * slot.experts <= tokens * slot.active_experts
        and host_experts.is_on_host(weights[name])
    }
