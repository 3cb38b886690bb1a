"""Find the places that take a LoRA update, and the names that an adapter may know each by."""

import contextlib
from collections.abc import Iterator

from tomlm.compiler.layers.blueprint import WeightRequest, layer_prefix
from tomlm.compiler.layers.branches.moe import Moe
from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.weight import Part
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.spec.reader import published_names
from tomlm.compiler.weights.match import Matcher
from tomlm.core.contract.manifest import AdapterSite, Rows


def adapter_sites(bound: Bound, network: Network) -> dict[str, AdapterSite]:
    """A site for each part of each map that can be adapted."""
    requests = network.weight_uses()  # Each use of a shared weight takes the update.
    as_stored = Matcher(bound, requests)
    peft = published_names("peft")
    as_in_peft = Matcher(bound.with_weight_map(peft.weights, peft.lets), requests)
    places = [(each, part) for each in requests if _takes_adapters(each, network) for part in each.slot.parts]
    named = [dict(_names(as_stored, request, part)) for request, part in places]
    taken = {module for names in named for module in names}
    sites = {}
    for (request, part), names in zip(places, named, strict=True):
        with contextlib.suppress(SpecError):  # PEFT's names may read config keys that this spec lacks.
            names |= {module: rows for module, rows in _names(as_in_peft, request, part) if module not in taken}
        usual = next(iter(names.values()), Rows(groups=1, stride=part.size, start=0, size=part.size))
        sites[("" if request.layer is None else layer_prefix(request.layer)) + part.role] = AdapterSite(
            modules=tuple(module for module, rows in names.items() if rows == usual),
            rows=usual,
            other_modules={module: rows for module, rows in names.items() if rows != usual},
            inputs=request.slot.inputs * max(request.slot.experts, 1),
            experts=request.slot.experts,
        )
    return sites


def _takes_adapters(request: WeightRequest, network: Network) -> bool:
    """Whether the forward pass adds an update to this weight's product. The head's program takes no adapters."""
    slot = request.slot
    if request.layer is None:
        is_after_head = request.name in network.outer_blocks.slots and request.name.startswith("logits.")
        return slot.kind in ("linear", "exact") and not slot.experts and not is_after_head
    branch = network.plan.layers[request.layer].branches.get(slot.parts[0].role.partition(".")[0])
    if slot.experts:
        return slot.kind == "linear" and isinstance(branch, Moe)
    return slot.kind in ("linear", "exact") or slot.is_adapted_operand


def _names(matcher: Matcher, request: WeightRequest, part: Part) -> Iterator[tuple[str, Rows]]:
    """Each module that may hold a part, and the part's rows in it. Of two with one name, the first counts."""
    seen: set[str] = set()
    for candidate in matcher.candidates(request.layer, part):
        yield from ((module, candidate.rows) for module in candidate.modules if module not in seen)
        seen.update(candidate.modules)
