"""A model of a step's time, which is all that is needed to weigh a draft against a plain step."""

import dataclasses
import math
from collections import Counter

from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_STEP, DRAFTER_PREFIX
from tomlm.core.contract.manifest import Manifest

DISPATCH_SHARE = 0.05
"""The cost of a dispatch and the wait for its result, as a share of the weights that one token of the target reads."""


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The unit of cost is the time to read one byte of weights."""

    fixed: float
    per_row: float
    routed: tuple[tuple[float, int], ...] = ()
    """The share of its experts that one row reads, and the bytes of all the stacks of experts with that share."""

    @classmethod
    def of(cls, manifest: Manifest, target: Manifest | None = None) -> "StepCost":
        """The cost of the model's own steps. A drafter that is compiled into it is left out."""
        by_share, multiplies = _bytes_by_share(manifest), 0.0
        for name, info in manifest.weights.items():
            if not name.startswith(DRAFTER_PREFIX):
                multiplies += info.active_share * math.prod(info.shape)
        dispatch = DISPATCH_SHARE * sum(share * size for share, size in _bytes_by_share(target or manifest).items())
        routed = tuple((share, size) for share, size in by_share.items() if 0 < share < 1)
        return cls(by_share[1] + dispatch, manifest.profile.bytes_per_multiply * multiplies, routed)

    def for_rows(self, rows: float) -> float:
        """Rows are taken to choose their experts independently, and an expert is read once however many choose it."""
        cost = self.fixed + rows * self.per_row
        for share, size in self.routed:
            cost += size * (1 - (1 - share) ** rows)
        return cost


@dataclasses.dataclass(frozen=True)
class RoundCost:
    """The cost of a round with a hidden-state drafter: a step of the target, and the drafting after it."""

    target: StepCost
    begin: StepCost
    per_token: StepCost
    wait: float
    """A round's results must reach the host before the next one is planned."""

    @classmethod
    def of(cls, manifest: Manifest) -> "RoundCost":
        assert manifest.drafter is not None
        profile, target = manifest.profile, StepCost.of(manifest)
        begin, per_token = (
            StepCost(cost.weight_bytes, profile.bytes_per_multiply * cost.multiply_adds)
            for cost in (manifest.drafter.costs[DRAFT_BEGIN], manifest.drafter.costs[DRAFT_STEP])
        )
        wait = profile.wait_bytes * manifest.devices
        # However few its weights are, a step takes about as long as the wait.
        return cls(dataclasses.replace(target, fixed=max(target.fixed, wait)), begin, per_token, wait)

    def drafting(self, sequences: int, depth: int) -> float:
        """What a round costs beside its step."""
        if not depth:
            return self.wait
        return self.wait + self.begin.for_rows(sequences) + depth * self.per_token.for_rows(sequences)


def _bytes_by_share(manifest: Manifest) -> Counter[float]:
    sizes = Counter[float]()
    for name, info in manifest.weights.items():
        if not name.startswith(DRAFTER_PREFIX):
            sizes[info.active_share] += info.nbytes
    return sizes
