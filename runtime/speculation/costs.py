"""A model of a step's time, which is all that is needed to weigh a draft against a plain step."""

import dataclasses
import math

from tomlm.core.contract.manifest import Manifest

DISPATCH_SHARE = 0.05
"""The cost of a dispatch and the wait for its result, as a share of reading the target's weights."""


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The unit of cost is the time to read one byte of weights."""

    fixed: float
    per_row: float

    @classmethod
    def of(cls, manifest: Manifest, target: Manifest | None = None) -> "StepCost":
        parameters = sum(math.prod(info.shape) for info in manifest.weights.values())
        per_multiply = manifest.profile.bytes_per_multiply
        return cls(
            manifest.weight_bytes + DISPATCH_SHARE * (target or manifest).weight_bytes, per_multiply * parameters
        )

    def for_rows(self, rows: int) -> float:
        return self.fixed + rows * self.per_row
