"""The compiled result: three functions, their arguments, and a way to read the weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from tomlm.core.contract.manifest import Manifest

Weights = dict[str, Any]
"""An array or a tiled `Matrix` on the device for each of `Manifest.weights`."""

Adapters = dict[str, tuple[Float[Array, "slots rank inputs"], Float[Array, "slots outputs rank"]]]
"""The float32 down and up factors for each of `Manifest.adapter_sites`, scale included. Empty if there are no slots."""

Cache = tuple[tuple[Array, ...], ...]
"""The arrays of each of `Manifest.cache_groups`. Unused pages may hold anything."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepInput:
    """Packed tokens of many sequences, padded to a bucket. Every array is int32.

    Sequence `s` owns `tokens[offsets[s]:offsets[s + 1]]`. Live sequences come first; the rest own nothing and have
    length 0. In decode, each live sequence owns one token. Every table entry, used or not, is a valid page number.
    """

    tokens: Int[Array, " tokens"]
    offsets: Int[Array, " bounds"]
    lengths: Int[Array, " sequences"]
    """Tokens cached once this step is done."""
    total_lengths: Int[Array, " sequences"]
    """Tokens known so far, cached or not. It is this that `Manifest.prefill_again_past` is compared with."""
    tables: tuple[Int[Array, "sequences _width"], ...]
    adapter_slots: Int[Array, " sequences"]
    """-1 for the base model."""


Forward = Callable[[Weights, Adapters, Cache, StepInput], tuple[Float[Array, "tokens hidden"], Cache]]
Head = Callable[[Weights, Float[Array, "rows hidden"], Int[Array, ""]], Float[Array, "rows vocab"]]


@dataclasses.dataclass(frozen=True)
class CompiledSpec:
    """The functions are pure and traceable. The runtime jits them with its sampler, and donates the cache."""

    manifest: Manifest
    plan: str
    """JSON that only the compiler reads, to lower the model again."""
    prefill: Forward
    decode: Forward
    head: Head
    """Float32 logits for any number of hidden rows. The last argument counts the live rows, which come first."""
    read_weight: Callable[[str], Any]
    """One weight in its durable form, as a NumPy array or a `Matrix` of them."""
