"""What every scheme provides, and the checks on tensors that they share."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from tomlm.core.errors import TomlmError
from tomlm.core.formats.affine import Affine, FloatName
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.stores import Header, Store

Headers = Mapping[str, Header]
Form = tuple[NamedEncoding | Affine, int]
"""An encoding and a group size."""

PLAIN: Form = ("plain", 0)


@dataclasses.dataclass(frozen=True)
class Stored:
    """One weight in a checkpoint: a tensor, and its scales if it is packed. `shape` counts numbers, not bytes."""

    name: str
    shape: tuple[int, ...]
    encoding: NamedEncoding | Affine = "plain"
    group: int = 0
    companions: tuple[str, ...] = ()
    """The other tensors that belong to it."""
    repack: Callable[[Store], np.ndarray | Matrix] | None = dataclasses.field(default=None, compare=False)
    keeps_transposition: bool = True
    """Whether a matrix that the model stores as `[in, out]` is still so once it is packed."""
    order: Callable[[Store], np.ndarray | None] = dataclasses.field(default=lambda store: None, compare=False)
    """Reads the order of its inputs, if that is not the plain one. The matrix that it gives is then ordered."""

    def read(self, store: Store) -> np.ndarray | Matrix:
        return self.repack(store) if self.repack else store.read(self.name)


class Scheme(abc.ABC):
    """One way of packing a matrix, with the settings that a config gives it."""

    packs_tables: ClassVar[bool] = False
    """Whether its publisher packs the embedding and the head too, unless told otherwise."""

    @abc.abstractmethod
    def find(self, name: str, headers: Headers) -> Stored | None:
        """The weight whose codes are the tensor `name`, or None if that tensor is not of this kind.

        Raises ValueError, with the reason, if it is of this kind and its scales do not fit.
        """

    @abc.abstractmethod
    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        """What such a checkpoint makes of a linear map, as far as its config tells."""


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def present(headers: Headers, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name in headers)


def companion(name: str, headers: Headers, *choices: str) -> str:
    """The first of these tensors that is in the checkpoint."""
    if not (found := present(headers, *choices)):
        raise ValueError(f"'{name}' is packed, but has no scale in {' or '.join(map(repr, choices[:2]))}.")
    return found[0]


def expect(name: str, headers: Headers, shape: tuple[int, ...], *dtypes: str) -> None:
    """Check a tensor's dtype, if any are given, and its shape, apart from axes of size 1."""
    if name not in headers:
        raise ValueError(f"the checkpoint has no '{name}', which its quantisation needs.")
    header = headers[name]
    if dtypes and header.dtype.name not in dtypes:
        raise ValueError(f"'{name}' holds {header.dtype}, but {' or '.join(dtypes)} was expected.")
    if squeezed(header.shape) != squeezed(shape):
        raise ValueError(f"'{name}' has the shape {list(header.shape)}, but {list(shape)} was expected.")


def float_name(name: str, headers: Headers) -> FloatName:
    """The dtype of a tensor of scales."""
    expect(name, headers, headers[name].shape, "float16", "bfloat16", "float32")
    return cast(FloatName, headers[name].dtype.name)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The blocks of rows and columns that each have a scale, in a matrix or a stack of this shape."""

    shape: tuple[int, ...]
    rows: int
    columns: int

    @classmethod
    def fitting(cls, scales: str, headers: Headers, shape: tuple[int, ...], blocks: list[tuple[int, int]]) -> "Grid":
        """The first of these blocks that the scales fit. A lone scale serves a whole stack."""
        grids = [cls(shape, height, min(width, shape[-1])) for height, width in blocks]
        stored = headers[scales].shape
        for grid in grids:
            if squeezed(stored) == squeezed(grid.size) or (math.prod(stored) == 1 and grid.size[-2:] == (1, 1)):
                return grid
        raise ValueError(f"'{scales}' has the shape {list(stored)}, but {list(grids[0].size)} was expected.")

    @property
    def size(self) -> tuple[int, ...]:
        *stack, rows, columns = self.shape
        return (*stack, math.ceil(rows / self.rows), math.ceil(columns / self.columns))

    def by_row(self, numbers: np.ndarray) -> np.ndarray:
        """Give each row a copy of its scales, so that rows can be cut and joined freely."""
        by_block = np.broadcast_to(numbers.reshape(self.size if numbers.size > 1 else ()), self.size)
        return np.repeat(by_block, self.rows, axis=-2)[..., : self.shape[-2], :]


def as_scales(stored: np.ndarray) -> np.ndarray:
    """Scales in float32. One that is stored in a byte is a power of two (UE8M0): n stands for 2^(n - 127)."""
    return (stored.view(jnp.float8_e8m0fnu) if stored.dtype == np.uint8 else stored).astype(np.float32)


def activation_order(store: Store, name: str, group: int) -> Int[np.ndarray, " inputs"] | None:
    """The order of inputs that makes each group a run, given the tensor that names each input's group."""
    if name not in store.headers:
        return None
    groups = store.read(name).reshape(-1)
    runs = np.arange(groups.size) // group
    if np.array_equal(groups, runs) or (groups == -1).all():  # compressed-tensors leaves -1 where it has no order.
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], runs):
        raise TomlmError(f"'{name}' does not put {group} inputs in each group. Check that the checkpoint is sound.")
    return order
