"""The ways in which published checkpoints pack a matrix, each read into a `Matrix`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Encoding, Matrix
from tomlm.core.formats.stores import Header, Store

FP4_GROUP = 32
UNUSED_SCALES = ("*.input_scale", "*.k_scale", "*.v_scale")
"""These round activations and the cache. Both are kept more exactly here."""


@dataclasses.dataclass(frozen=True)
class Packing:
    """What a config's `quantization_config` says."""

    encoding: Encoding = "plain"
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Packing":
        if not (settings := config.get("quantization_config")):
            return cls()
        method = settings.get("quant_method") if isinstance(settings, dict) else settings
        try:
            match method:
                case "mxfp4":
                    return cls("fp4")
                case "fp8" if settings.get("fmt", "e4m3") == "e4m3":
                    return cls("fp8", _block(settings.get("weight_block_size")))
                case "compressed-tensors":
                    schemes = [group["weights"] for group in settings["config_groups"].values()]
                    kinds = {f"{each['type']}{each['num_bits']} by {each['strategy']}" for each in schemes}
                    blocks = {_block(each.get("block_structure")) for each in schemes} - {None}
                    if kinds <= {"float8 by tensor", "float8 by channel", "float8 by block"} and len(blocks) < 2:
                        return cls("fp8", next(iter(blocks), None))
                    method = f"{method} ({', '.join(sorted(kinds))})"
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise TomlmError(f"The config's quantization_config is malformed ({error!r}). Download it again.") from None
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


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor, with its scales if it is packed. `shape` counts numbers, not bytes."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding = "plain"
    scales: str | None = None
    block: tuple[int, int] = (0, 0)
    """The rows and columns that share a scale."""

    @classmethod
    def at(cls, name: str, headers: Mapping[str, Header], packing: Packing) -> "Stored":
        """Raises ValueError, with the reason, for a tensor that cannot be read."""
        shape, dtype = headers[name].shape, headers[name].dtype
        if packing.encoding == "fp4" and name.endswith("_blocks"):
            scales = name.removesuffix("_blocks") + "_scales"
            if scales not in headers or (*headers[scales].shape, FP4_GROUP // 2) != shape or len(shape) < 3:
                raise ValueError(f"'{name}' needs its scales in '{scales}', one for each 16 bytes.")
            if not dtype == headers[scales].dtype == np.uint8:
                raise ValueError(f"'{name}' and '{scales}' must hold bytes.")
            return cls(name, (*shape[:-2], shape[-2] * FP4_GROUP), "fp4", scales, (1, FP4_GROUP))
        if packing.encoding == "fp8" and dtype == jnp.float8_e4m3fn and len(shape) > 1:
            found = next((name + end for end in ("_scale_inv", "_scale") if name + end in headers), None)
            if found is None:
                raise ValueError(f"'{name}' is FP8, but has no scale in '{name}_scale_inv' or '{name}_scale'.")
            *stack, rows, columns = shape
            for block in [packing.block] if packing.block else [(rows, columns), (1, columns)]:
                grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
                if _squeezed(headers[found].shape) == _squeezed(grid):
                    return cls(name, shape, "fp8", found, block)
            raise ValueError(f"'{found}' has the shape {list(headers[found].shape)}, but {list(grid)} was expected.")
        if dtype.itemsize < 2 or not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"'{name}' holds {dtype}, and the config has no quantization_config that explains it.")
        return cls(name, shape)

    def read(self, store: Store) -> np.ndarray | Matrix:
        values = store.read(self.name)
        if self.scales is None:
            return values
        scales, (*stack, rows, columns) = store.read(self.scales), self.shape
        if self.encoding == "fp4":
            return Matrix(values.reshape(*stack, rows, -1), scales, self.shape, "fp4", FP4_GROUP)
        # Each row takes a copy of its scales, so that rows can then be cut and joined freely.
        scales = scales.astype(np.float32).reshape(*stack, math.ceil(rows / self.block[0]), -1)
        by_row = np.repeat(scales, self.block[0], axis=-2)[..., :rows, :]
        return Matrix(values, by_row, self.shape, "fp8", min(self.block[1], columns))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
