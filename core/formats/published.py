"""The ways in which published checkpoints pack a matrix. Each scheme is one class, which reads into a `Matrix`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.encodings import CODECS, Encoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.stores import Header, Store

FP4_GROUP = 32
UNUSED_SCALES = ("*.input_scale", "*.k_scale", "*.v_scale")
"""These round activations and the cache. Both are kept more exactly here."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """One weight in a checkpoint: a tensor, and its scales if it is packed. `shape` counts numbers, not bytes."""

    name: str
    shape: tuple[int, ...]
    packing: "Packing"
    scales: str | None = None
    block: tuple[int, int] = (0, 0)
    """The rows and columns that share a scale."""

    @classmethod
    def at(cls, name: str, headers: Mapping[str, Header], packing: "Packing") -> "Stored":
        """Raises ValueError, with the reason, for a tensor that cannot be read."""
        return packing.find(name, headers) or Packing().find_plain(name, headers[name])

    @property
    def encoding(self) -> Encoding:
        return self.packing.encoding

    def read(self, store: Store) -> np.ndarray | Matrix:
        if self.scales is None:
            return store.read(self.name)
        return self.packing.repack(self, store.read(self.name), store.read(self.scales))


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a checkpoint packs its matrices. This base class stands for one that packs none."""

    encoding: ClassVar[Encoding] = "plain"
    keeps_transposition: ClassVar[bool] = True
    """Whether a matrix that the model stores as `[in, out]` is still so once it is packed."""

    @staticmethod
    def of(config: Mapping[str, Any]) -> "Packing":
        """The scheme that a config's `quantization_config` names."""
        if not (settings := config.get("quantization_config")):
            return Packing()
        try:
            return _scheme_of(settings)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise TomlmError(f"The config's quantization_config is malformed ({error!r}). Download it again.") from None

    def find(self, name: str, headers: Mapping[str, Header]) -> Stored | None:
        """The packed weight whose values are the tensor `name`, or None if that tensor is not packed."""
        return None

    def find_plain(self, name: str, header: Header) -> Stored:
        if header.dtype.itemsize < 2 or not jnp.issubdtype(header.dtype, jnp.floating):
            raise ValueError(
                f"'{name}' holds {header.dtype}, and the config has no quantization_config that explains it."
            )
        return Stored(name, header.shape, self)

    def repack(self, stored: Stored, values: np.ndarray, scales: np.ndarray) -> Matrix:
        raise NotImplementedError

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        """The encoding and group size that such a checkpoint gives a linear map inside a layer."""
        return "plain", 0


@dataclasses.dataclass(frozen=True)
class Mxfp4Packing(Packing):
    """`NAME_blocks` holds 16 bytes for each scale in `NAME_scales`. Only experts are packed."""

    encoding = "fp4"
    keeps_transposition = False

    def find(self, name: str, headers: Mapping[str, Header]) -> Stored | None:
        if not name.endswith("_blocks"):
            return None
        shape, scales = headers[name].shape, name.removesuffix("_blocks") + "_scales"
        if scales not in headers or (*headers[scales].shape, FP4_GROUP // 2) != shape or len(shape) < 3:
            raise ValueError(f"'{name}' needs its scales in '{scales}', one for each 16 bytes.")
        if not headers[name].dtype == headers[scales].dtype == np.uint8:
            raise ValueError(f"'{name}' and '{scales}' must hold bytes.")
        return Stored(name, (*shape[:-2], shape[-2] * FP4_GROUP), self, scales, (1, FP4_GROUP))

    def repack(self, stored: Stored, values: np.ndarray, scales: np.ndarray) -> Matrix:
        return Matrix(values.reshape(*stored.shape[:-1], -1), scales, stored.shape, self.encoding, FP4_GROUP)

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        return (self.encoding, FP4_GROUP) if is_expert else ("plain", 0)


@dataclasses.dataclass(frozen=True)
class Fp8Packing(Packing):
    """E4M3 values, with a scale for each `block` of rows and columns, or else for the tensor or for each row."""

    encoding = "fp8"
    block: tuple[int, int] | None = None

    def find(self, name: str, headers: Mapping[str, Header]) -> Stored | None:
        shape = headers[name].shape
        if headers[name].dtype != CODECS[self.encoding].value_dtype or len(shape) < 2:
            return None
        scales = next((name + end for end in ("_scale_inv", "_scale") if name + end in headers), None)
        if scales is None:
            raise ValueError(f"'{name}' is FP8, but has no scale in '{name}_scale_inv' or '{name}_scale'.")
        *stack, rows, columns = shape
        for block in [self.block] if self.block else [(rows, columns), (1, columns)]:
            grid = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
            if _squeezed(headers[scales].shape) == _squeezed(grid):
                return Stored(name, shape, self, scales, block)
        raise ValueError(f"'{scales}' has the shape {list(headers[scales].shape)}, but {list(grid)} was expected.")

    def repack(self, stored: Stored, values: np.ndarray, scales: np.ndarray) -> Matrix:
        *stack, rows, columns = stored.shape
        block_rows, block_columns = stored.block
        # Each row takes a copy of its scales, so that rows can then be cut and joined freely.
        scales = scales.astype(np.float32).reshape(*stack, math.ceil(rows / block_rows), -1)
        by_row = np.repeat(scales, block_rows, axis=-2)[..., :rows, :]
        return Matrix(values, by_row, stored.shape, self.encoding, min(block_columns, columns))

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        return self.encoding, min(self.block[1], inputs) if self.block else inputs


def _scheme_of(settings: Any) -> Packing:
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    match method:
        case "mxfp4":
            return Mxfp4Packing()
        case "fp8" if settings.get("fmt", "e4m3") == "e4m3":
            return Fp8Packing(_block(settings.get("weight_block_size")))
        case "compressed-tensors":
            schemes = [group["weights"] for group in settings["config_groups"].values()]
            kinds = {f"{each['type']}{each['num_bits']} by {each['strategy']}" for each in schemes}
            blocks = {_block(each.get("block_structure")) for each in schemes} - {None}
            if kinds <= {"float8 by tensor", "float8 by channel", "float8 by block"} and len(blocks) < 2:
                return Fp8Packing(next(iter(blocks), None))
            method = f"{method} ({', '.join(sorted(kinds))})"
    raise TomlmError(
        f"The checkpoint is quantised with '{method}', which is not supported: only mxfp4 and FP8 (E4M3) are. "
        "Load the unquantised checkpoint, with --quantize if memory is short."
    )


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    rows, columns = map(int, sizes)
    if min(rows, columns) < 1:
        raise ValueError("a block's sides must be positive")
    return rows, columns


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
