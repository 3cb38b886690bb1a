"""Match the weights that a network requests to stored tensors, through the spec's weight map, from headers alone."""

import contextlib
import dataclasses
import fnmatch
import itertools
import math
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.network import EMBEDDING, HEAD
from tomlm.compiler.layers.weight import Part, Slot
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.model import StoredName
from tomlm.compiler.spec.naming import full_name, stored_names
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.core.contract.manifest import Rows
from tomlm.core.errors import did_you_mean
from tomlm.core.formats.published import SCALE_ENDINGS, Packing
from tomlm.core.formats.schemes import mlx
from tomlm.core.formats.schemes.scheme import PLAIN, Form, Stored, module_of
from tomlm.core.formats.stores import Header

WEIGHT_ENDINGS = (".weight", "", ".kernel", ".embedding", ".scale", "_blocks", ".qweight", ".weight_packed", ".gamma")
BIAS_ENDINGS = (".bias", "_bias", ".beta")
IGNORED_EVERYWHERE = ("*.inv_freq",)
WRAPPER_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")
"""A decoder that transformers took out of a multimodal model is saved under the names that it had there."""
UNUSED_ADVICE = "the spec does not use this tensor. Map it in [weights], or list it in weights.ignore."


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way in which a part may be stored."""

    entry: StoredName
    modules: tuple[str, ...]
    """Its name under each prefix. `{expert}`, `{head}` or `{index}` may be left in it."""
    rows: Rows


@dataclasses.dataclass(frozen=True)
class StoredPart:
    """The tensors that hold one part: one, or one for each expert or head."""

    tensors: tuple[Stored, ...]
    shape: tuple[int, ...]
    """The shape of each tensor, as `[*experts, rows, *inputs]`."""
    transposed: bool
    rows: Rows


@dataclasses.dataclass
class Matching:
    """The result of matching: where each weight is stored, and all that is wrong."""

    parts: dict[str, list[StoredPart]] = dataclasses.field(default_factory=dict)
    """The stored parts of each weight whose parts were all found."""
    missing: list[Problem] = dataclasses.field(default_factory=list)
    misshapen: list[Problem] = dataclasses.field(default_factory=list)
    unused: list[str] = dataclasses.field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        return [*self.missing, *self.misshapen, *(Problem(name, UNUSED_ADVICE) for name in self.unused)]


class Matcher:
    """A spec's weight map, worked out for one network."""

    def __init__(self, bound: Bound, requests: Iterable[WeightRequest]) -> None:
        self.scope, self.map, self.requests = bound.scope, bound.scope.spec.weights, list(requests)
        self._model = bound.plan.model
        self._sizes = {(each.layer, part.role): part.size for each in self.requests for part in each.slot.parts}
        self._prefixes = (*self.map.prefixes, "")

    def candidates(self, layer: int | None, part: Part, more_prefixes: Sequence[str] = ()) -> Iterator[Candidate]:
        """Each way in which the weight map says that this part may be stored, in order of preference."""
        for entry in stored_names(self.scope, part.role, layer):
            name, groups = self.scope.value(entry.name, layer), self.scope.value(entry.groups, layer)
            sizes = {role: self._sizes.get((layer, role), 0) for role in entry.roles} | {part.role: part.size}
            divides_all = type(groups) is int and groups >= 1 and all(size % groups == 0 for size in sizes.values())
            if not isinstance(name, str) or not divides_all:
                reason = f"expected a name, and groups that divide {list(sizes.values())}; got {name!r} and {groups!r}."
                raise SpecError([Problem(entry.name.origin, reason)])
            roles_before = entry.roles[: entry.roles.index(part.role)]
            start = sum(sizes[role] for role in roles_before)
            rows = Rows(
                groups=groups, stride=sum(sizes.values()) // groups, start=start // groups, size=part.size // groups
            )
            name = full_name(self.scope, part.role, name, layer)
            yield Candidate(entry, tuple(prefix + name for prefix in (*self._prefixes, *more_prefixes)), rows)

    def shared_weights(self) -> tuple[tuple[str, str], ...]:
        """Pair each weight with the first one that is asked for in the same form and stored in the same rows."""
        owners: dict[Hashable, str] = {}
        pairs = []
        for request in self.requests:
            places = tuple(
                tuple((each.modules, each.rows, each.entry.transposed) for each in self.candidates(request.layer, part))
                for part in request.slot.parts
            )
            nameless = tuple(dataclasses.replace(part, role="") for part in request.slot.parts)
            owner = owners.setdefault((dataclasses.replace(request.slot, parts=nameless), places), request.name)
            if all(places) and owner != request.name and request.name not in (HEAD, EMBEDDING):
                pairs.append((request.name, owner))
        return tuple(pairs)

    def usual_form(self, request: WeightRequest, packing: Packing) -> Form:
        """The encoding and group size that a checkpoint would give a weight, judged from its config alone."""
        slot = request.slot
        if not packing.schemes or slot.kind not in ("linear", "table"):
            return PLAIN
        candidates = self.candidates(request.layer, slot.parts[0], WRAPPER_PREFIXES)
        modules = [module.replace("{expert}", "0") for candidate in candidates for module in candidate.modules]
        return packing.usual_form(modules, slot.inputs, is_expert=slot.experts > 0, is_table=request.layer is None)

    def finds_any(self, names: Collection[str]) -> bool:
        """Whether a part of any requested weight is among the tensors with these names."""
        stored_as = {name: name for name in names}
        return any(
            _find(list(self.candidates(request.layer, part, WRAPPER_PREFIXES)), request.slot, part, stored_as)
            for request in self.requests
            for part in request.slot.parts
        )

    def match(self, headers: Mapping[str, Header], packing: Packing) -> Matching:
        result = Matching()
        used: set[str] = set()
        absent = []
        wrappers = [prefix for prefix in WRAPPER_PREFIXES if any(name.startswith(prefix) for name in headers)]
        stored_as = {name: name for name in headers} | mlx.usual_names(headers)
        for request in (*self.requests, *self._stored_tied_head(stored_as, wrappers)):
            parts = []
            for part in request.slot.parts:
                candidates = list(self.candidates(request.layer, part, wrappers))
                found = _find(candidates, request.slot, part, stored_as)
                if found is None:
                    absent.append((request.slot, part, candidates))
                    continue
                candidate, names = found
                used.update(names)
                try:
                    # A map may list one name both ways round, and then the shape decides.
                    alike = [each for each in candidates if each.modules == candidate.modules]
                    stored = _first_that_fits(alike, names, request.slot, headers, packing)
                except ValueError as error:
                    result.misshapen.append(Problem(candidate.entry.name.origin, str(error)))
                    used.update(module_of(name) + ending for name in names for ending in SCALE_ENDINGS)
                    continue
                parts.append(stored)
                used.update(name for tensor in stored.tensors for name in tensor.companions)
            if len(parts) == len(request.slot.parts):
                result.parts[request.name] = parts
        result.unused = self._not_ignored(headers.keys() - used, packing, wrappers)
        for index, (slot, part, candidates) in enumerate(absent):
            # Looking for a near miss is slow, and only the first few problems are read.
            searched = result.unused[:200] if index < 10 else []
            result.missing.append(self._missing(slot, part, candidates, searched))
        return result

    def _stored_tied_head(self, stored_as: Mapping[str, str], wrappers: list[str]) -> Iterator[WeightRequest]:
        """A checkpoint may hold a head although its config ties it. That one is matched too, to be compared."""
        if self._model.tied_head:
            table = next(each.slot for each in self.requests if each.name == EMBEDDING)
            part = dataclasses.replace(table.parts[0], role="head")
            if _find(list(self.candidates(None, part, wrappers)), table, part, stored_as):
                yield WeightRequest(HEAD, None, dataclasses.replace(table, parts=(part,)))

    def _not_ignored(self, names: set[str], packing: Packing, wrappers: list[str]) -> list[str]:
        own = (each.replace("{layers}", str(self._model.layers)) for each in self.map.ignore)
        patterns = [*IGNORED_EVERYWHERE, *packing.unused_scales, *own]
        for pattern, prefix in itertools.product(patterns, {*self._prefixes, *wrappers}):
            names = names - set(fnmatch.filter(names, prefix + pattern))
        return sorted(names)

    def _missing(self, slot: Slot, part: Part, candidates: list[Candidate], unused: list[str]) -> Problem:
        if not candidates:
            return Problem(str(self.scope.spec.path), f"weights.{part.role} is needed. Give it a tensor's name.")
        names = [each.modules[0] + (".bias" if slot.kind == "bias" else "") for each in candidates]
        repair = did_you_mean(names[0], unused) or " Correct the name, or the setting that asks for it."
        listed = " or ".join(map(repr, names))
        return Problem(candidates[0].entry.name.origin, f"the checkpoint has no {listed}.{repair}")


def _find(
    candidates: list[Candidate], slot: Slot, part: Part, stored_as: Mapping[str, str]
) -> tuple[Candidate, list[str]] | None:
    """The first candidate whose tensors are all in the checkpoint, and their names."""
    endings = BIAS_ENDINGS if slot.kind == "bias" else WEIGHT_ENDINGS
    counts = {"{head}": part.units, "{expert}": slot.experts, "{index}": part.pieces}
    for candidate in candidates:
        for module, ending in itertools.product(candidate.modules, endings):
            placeholder = next((each for each in counts if each in module), "{index}")
            tensors = max(counts[placeholder], 1) if placeholder in module else 1
            names = [module.replace(placeholder, str(index)) + ending for index in range(tensors)]
            if module + ending in stored_as:  # One tensor may stand for all that the placeholder counts.
                return candidate, [stored_as[module + ending]]
            if all(name in stored_as for name in names):
                return candidate, [stored_as[name] for name in names]
    return None


def _first_that_fits(
    candidates: list[Candidate], names: list[str], slot: Slot, headers: Mapping[str, Header], packing: Packing
) -> StoredPart:
    *earlier, last = candidates
    for candidate in earlier:
        with contextlib.suppress(ValueError):
            return _stored_part(candidate, names, slot, headers, packing)
    return _stored_part(last, names, slot, headers, packing)


def _stored_part(
    candidate: Candidate, names: list[str], slot: Slot, headers: Mapping[str, Header], packing: Packing
) -> StoredPart:
    """Check the shapes of a part's tensors. Raises ValueError, with the repair, if one is wrong."""
    tensors, rows = tuple(packing.stored(name, headers, slot.inputs) for name in names), candidate.rows
    if unlike := [tensor for tensor in tensors if math.prod(tensor.shape) != math.prod(tensors[0].shape)]:
        raise ValueError(
            f"'{unlike[0].name}' has the shape {list(unlike[0].shape)}, and '{tensors[0].name}' has "
            f"{list(tensors[0].shape)}. The tensors that hold one weight must be equal in size. Save them so."
        )
    first, *rest = slot.shape_with(rows.groups * rows.stride)
    is_stack = len(tensors) == 1 and len(tensors[0].shape) == len(slot.shape)
    shape = (
        tuple(rest)
        if "{expert}" in candidate.modules[0] and slot.experts and not is_stack
        else (first // len(names), *rest)
    )
    # Flax kernels are always [in, out].
    transposed = bool(slot.inputs) and (candidate.entry.transposed or names[0].endswith(".kernel"))
    transposed &= tensors[0].keeps_transposition
    expected = _swap_last_axes(shape) if transposed else shape
    if slot.kind == "int64":
        expected = shape[:1]
        if headers[names[0]].dtype.kind != "i":
            raise ValueError(f"'{names[0]}' must hold whole numbers, but is {headers[names[0]].dtype}. Check its name.")
    for tensor in tensors:
        if tensor.shape != expected and (tensor.encoding != "plain" or not _regroups(tensor.shape, expected)):
            is_flipped = tensor.shape == _swap_last_axes(expected)
            repair = (
                f"Set transposed = {str(not transposed).lower()}."
                if is_flipped
                else "Check the sizes in the spec and the config."
            )
            raise ValueError(
                f"'{tensor.name}' has the shape {list(tensor.shape)}, but {list(expected)} is needed. {repair}"
            )
    return StoredPart(tensors, shape, transposed, rows)


def _swap_last_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *reversed(shape[-2:]))


def _regroups(stored: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether one shape is the other with some neighbouring axes merged."""
    # Merging axes only drops some of a shape's running products.
    left, right = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (stored, expected))
    return 0 not in stored and max(left) == max(right) and (left <= right or right <= left)
