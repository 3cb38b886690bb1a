"""Work out which weights of a compiled model some new tensors replace, and check that they fit."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.network import EMBEDDING, HEAD
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.weights.canonical import canonical_encoding, convert
from tomlm.compiler.weights.match import Matcher, StoredPart
from tomlm.compiler.weights.sources import Tensor, WeightSource, from_store, unpacked
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.published import Packing
from tomlm.core.formats.stores import Store

UNUSED_ADVICE = "no weight of the model has this name. Correct it, or leave it out. A layer's experts go together."


class WeightUpdater:
    """Reads updates for the weights of one compiled model. `quantize` is the option that it was loaded with."""

    def __init__(
        self, requests: Iterable[WeightRequest], weights: Mapping[str, WeightInfo], quantize: NamedEncoding | None
    ) -> None:
        self._requests = {request.name: request for request in requests}
        self._weights = {name: weights[name] for name in self._requests}  # The manifest may have a drafter's too.
        self._quantize = quantize

    def has_own_names(self, store: Store) -> bool:
        """Whether the tensors are named as the model's weights are, and not as a checkpoint's."""
        return not self._weights.keys().isdisjoint(store.headers)

    def from_params(self, store: Store) -> dict[str, WeightUpdate]:
        """Read tensors that have the names and the shapes of the model's own weights."""
        for name, header in store.headers.items():
            if name not in self._weights:
                hint = did_you_mean(name, self._weights) or " Use the names that as_function gives."
                raise TomlmError(f"The model has no weight '{name}'.{hint}")
            info = self._weights[name]
            if header.shape != info.shape:
                raise TomlmError(f"'{name}' has the shape {list(header.shape)}. Give it {list(info.shape)}.")
            if jnp.issubdtype(info.dtype, jnp.floating) and not jnp.issubdtype(header.dtype, jnp.floating):
                raise TomlmError(f"'{name}' is {header.dtype}. Give it floating-point numbers.")
        return {name: self._update(name, WeightSource(functools.partial(store.read, name))) for name in store.headers}

    def from_checkpoint(self, store: Store, bound: Bound, packing: Packing) -> dict[str, WeightUpdate]:
        """Read any of the tensors that the spec's weight map names."""
        # Each part is asked for alone, since an update may hold only some of the parts of a fused weight.
        alone = [part for request in self._requests.values() for part in _each_part(request)]
        matching = Matcher(bound, alone).match(store.headers, packing)
        if problems := [*matching.misshapen, *(Problem(name, UNUSED_ADVICE) for name in matching.unused)]:
            raise SpecError(problems)
        found = {name: parts[0] for name, parts in matching.parts.items()}
        if HEAD in found and HEAD not in self._requests:
            _check_head_is_tied(store, found)

        updates = {}
        for name, request in self._requests.items():
            parts = [found.get(part.name) for part in _each_part(request)]
            given = [part for part in parts if part is not None]
            if len(given) == len(parts):
                updates[name] = self._update(name, from_store(store, given, request.slot))
            elif given:
                updates[name] = self._update_some_parts(request, store, parts)
        return updates

    def _update_some_parts(self, request: WeightRequest, store: Store, parts: list[StoredPart | None]) -> WeightUpdate:
        slots, axis = [part.slot for part in _each_part(request)], request.slot.row_axis

        def read() -> Tensor:
            pieces = [
                unpacked(from_store(store, [part], slot).read()) if part else np.zeros(slot.shape)
                for part, slot in zip(parts, slots, strict=True)
            ]
            return np.concatenate([piece.astype(np.float32) for piece in pieces], axis)

        is_kept = np.repeat([part is None for part in parts], [slot.rows for slot in slots])
        whole = self._update(request.name, WeightSource(read))
        return WeightUpdate(whole.read, tuple(np.flatnonzero(is_kept).tolist()), axis)

    def _update(self, name: str, source: WeightSource) -> WeightUpdate:
        held = self._weights[name]
        offered = canonical_encoding(self._requests[name].slot, source, self._quantize)
        if held.encoding not in (None, "plain") and offered != (held.encoding, held.group):
            raise TomlmError(
                f"'{name}' is packed as its checkpoint was, and the update is not packed that way. "
                "Give it whole and packed alike, or load an unquantised checkpoint."
            )
        return WeightUpdate(lambda: convert(name, source.read(), held))


def _each_part(request: WeightRequest) -> list[WeightRequest]:
    """A request for each part of a weight. The first keeps the weight's name."""
    return [
        WeightRequest(request.name + "+" * index, request.layer, dataclasses.replace(request.slot, parts=(part,)))
        for index, part in enumerate(request.slot.parts)
    ]


def _check_head_is_tied(store: Store, found: Mapping[str, StoredPart]) -> None:
    tables = [unpacked(found[name].tensors[0].read(store)) for name in (HEAD, EMBEDDING) if name in found]
    if len(tables) < 2 or not np.array_equal(tables[0], tables[1]):
        raise TomlmError("The model's head is its embedding, and the update's head is another. Give the embedding.")
