"""New values for one weight of a running model."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class WeightUpdate:
    read: Callable[[], Any]
    """Gives the weight in its canonical form."""
    kept_rows: tuple[int, ...] = ()
    """The rows that keep their present values, as the keys' do if only the queries' are new. `read` may give anything
    for them."""
    row_axis: int = 0
