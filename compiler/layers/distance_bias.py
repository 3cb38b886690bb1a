"""A learned bias on attention scores, by how far the key is from the query, as in T5."""

from typing import Annotated

import numpy as np
from jaxtyping import Int
from pydantic import Field, model_validator

from tomlm.compiler.plan.base import Node


class DistanceBias(Node):
    """Each head learns a bias for each bucket of distances. Half the buckets are for the keys after the query."""

    buckets: Annotated[int, Field(ge=4, le=2**16)]
    """On each side, the nearer half hold one distance each, and the others grow geometrically."""
    max_distance: Annotated[int, Field(gt=0, le=2**16)]
    """Keys at least this far off share the outermost bucket."""

    def bucket_by_distance(self) -> Int[np.ndarray, " distances"]:
        """The bucket of each distance from `-max_distance` to `max_distance`."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        per_side, exact = self.buckets // 2, self.buckets // 4
        # Some distances fall exactly on an edge, so this rounds in float32 as the references do.
        growth = np.log(np.maximum(abs(ahead), 1).astype(np.float32) / exact) / float(np.log(self.max_distance / exact))
        far = np.minimum(exact + (growth * (per_side - exact)).astype(int), per_side - 1)
        return np.where(abs(ahead) < exact, abs(ahead), far) + np.where(ahead > 0, per_side, 0)

    @model_validator(mode="after")
    def _reaches_past_the_exact_buckets(self) -> "DistanceBias":
        if self.max_distance <= self.buckets // 4:
            raise ValueError("max_distance must be more than a quarter of buckets.")
        return self
