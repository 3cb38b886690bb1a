"""What the device must do to the cache's pages between steps. Moves are made in order."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

HostPage = Future[UInt8[np.ndarray, " _bytes"]]
"""One page of a cache group in host memory, with every device's share. The runner sets it once a spill has arrived."""


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


class Spill(NamedTuple):
    """Copies a page from the device to the host."""

    group: int
    page: int
    host: HostPage


class Fill(NamedTuple):
    """Copies a page from the host to the device. An earlier move may be the spill that it comes from."""

    group: int
    page: int
    host: HostPage


PageMove = PageCopy | Spill | Fill
