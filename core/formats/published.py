"""The ways in which published checkpoints pack a matrix. Each scheme is one class, which reads into a `Matrix`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import CODECS, Encoding, NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.stores import Header, Store

FP4_GROUP = 32
E4M3_NAMES = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn")
MXFP8_BLOCK = (1, 32)
MODELOPT_FILE = "hf_quant_config.json"
"""Where ModelOpt declares its scheme when config.json does not."""
MODELOPT_BLOCKS = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": (128, 128), "MXFP8": MXFP8_BLOCK}
"""ModelOpt's names for FP8, and the block that shares a scale in each."""


@dataclasses.dataclass(frozen=True)
class Stored:
    """One weight in a checkpoint: a tensor, and its scales if it is packed. `shape` counts numbers, not bytes."""

    name: str
    shape: tuple[int, ...]
    encoding: NamedEncoding | Affine = "plain"
    group: int = 0
    companions: tuple[str, ...] = ()
    """The other tensors that it is made from."""
    repack: Callable[[Store], Matrix] | None = dataclasses.field(default=None, compare=False)
    keeps_transposition: bool = True
    """Whether a matrix that the model stores as `[in, out]` is still so once it is packed."""
    order: Callable[[Store], np.ndarray | None] = dataclasses.field(default=lambda store: None, compare=False)
    """Reads the order of its inputs, if that is not the plain one. The matrix that it gives is then ordered."""

    @classmethod
    def at(cls, name: str, headers: Mapping[str, Header], packing: "Packing") -> "Stored":
        """Raises ValueError, with the reason, for a tensor that cannot be read."""
        header = headers[name]
        if header.encoding != "plain":
            return cls(name, header.shape, header.encoding, header.group, repack=lambda store: store.read_packed(name))
        return packing.find(name, headers) or Packing().find_plain(name, header)

    def read(self, store: Store) -> np.ndarray | Matrix:
        return self.repack(store) if self.repack else store.read(self.name)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How a checkpoint packs its matrices. This base class stands for one that packs none."""

    encoding: ClassVar[Encoding] = "plain"
    unused_scales: ClassVar[tuple[str, ...]] = ("*.input_scale", "*.k_scale", "*.v_scale")
    """These round activations and the cache. Both are kept more exactly here."""

    @staticmethod
    def of(config: Mapping[str, Any]) -> "Packing":
        """The scheme that a config declares."""
        if not (settings := quantization_settings(config)):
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
        return Stored(name, header.shape)

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        """The encoding and group size that such a checkpoint gives a linear map inside a layer."""
        return "plain", 0


@dataclasses.dataclass(frozen=True)
class Mxfp4Packing(Packing):
    """`NAME_blocks` holds 16 bytes for each scale in `NAME_scales`. Only experts are packed."""

    encoding = "fp4"

    def find(self, name: str, headers: Mapping[str, Header]) -> Stored | None:
        if not name.endswith("_blocks"):
            return None
        shape, scales = headers[name].shape, name.removesuffix("_blocks") + "_scales"
        if scales not in headers or (*headers[scales].shape, FP4_GROUP // 2) != shape or len(shape) < 3:
            raise ValueError(f"'{name}' needs its scales in '{scales}', one for each 16 bytes.")
        if not headers[name].dtype == headers[scales].dtype == np.uint8:
            raise ValueError(f"'{name}' and '{scales}' must hold bytes.")
        shape = (*shape[:-2], shape[-2] * FP4_GROUP)

        def repack(store: Store) -> Matrix:
            return Matrix.from_packed(store.read(name), shape, "fp4", FP4_GROUP, scales=store.read(scales))

        return Stored(name, shape, "fp4", FP4_GROUP, (scales,), repack, keeps_transposition=False)

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        return (self.encoding, FP4_GROUP) if is_expert else ("plain", 0)


@dataclasses.dataclass(frozen=True)
class Fp8Packing(Packing):
    """E4M3 values, with a scale for each `block` of rows and columns, or else for the tensor or for each row."""

    encoding = "fp8"
    unused_scales = (
        *Packing.unused_scales,
        *("*.activation_scale", "*_activation_scale", "*_input_scale", "*.input_scale_ub", "*.output_scale"),
        *("*.kv_scale", "*.q_scale", "*.prob_scale"),
    )
    block: tuple[int, int] | None = None
    scales_stacks_by_column: bool = False
    """Whether a stack of experts has a scale for each column, whatever the shape that those scales are stored in."""

    def find(self, name: str, headers: Mapping[str, Header]) -> Stored | None:
        shape = headers[name].shape
        if headers[name].dtype != CODECS[self.encoding].value_dtype or len(shape) < 2:
            return None
        scales = next((name + end for end in ("_scale_inv", "_scale", "_weight_scale") if name + end in headers), None)
        if scales is None:
            raise ValueError(f"'{name}' is FP8, but has no scale in '{name}_scale_inv' or '{name}_scale'.")
        dtype, stored_grid = headers[scales].dtype, headers[scales].shape
        if dtype != np.uint8 and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"'{scales}' holds {dtype}, but scales must be floats, or exponents in bytes.")
        *stack, rows, columns = shape
        if math.prod(stored_grid) == 1 and not self.block:
            return self._stored(name, shape, scales, (rows, columns))
        grids = {
            block: (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
            for block in self._possible_blocks(shape, stored_grid)
        }
        for block, grid in grids.items():
            if _squeezed(stored_grid) == _squeezed(grid):
                return self._stored(name, shape, scales, block)
        expected = next(iter(grids.values()))
        raise ValueError(f"'{scales}' has the shape {list(stored_grid)}, but {list(expected)} was expected.")

    def _possible_blocks(self, shape: tuple[int, ...], stored_grid: tuple[int, ...]) -> list[tuple[int, int]]:
        """The declared block comes first. One checkpoint may also scale other matrices by row, or whole."""
        *stack, rows, columns = shape
        declared = [self.block] if self.block else []
        if stack and (self.scales_stacks_by_column or stored_grid == (*stack, 1, columns)):
            return [(rows, 1)]
        return [*declared, (1, columns), (rows, columns)]

    def _stored(self, name: str, shape: tuple[int, ...], scales_name: str, block: tuple[int, int]) -> Stored:
        *stack, rows, columns = shape
        block_rows, group = block[0], min(block[1], columns)

        def repack(store: Store) -> Matrix:
            scales = store.read(scales_name)
            if scales.dtype == np.uint8:  # UE8M0: the byte n stands for 2^(n - 127).
                scales = scales.view(jnp.float8_e8m0fnu)
            grid = (*stack, math.ceil(rows / block_rows), math.ceil(columns / group))
            # np.resize repeats a lone scale for each expert of a stack.
            by_block = np.resize(scales.astype(np.float32), grid)
            # Each row takes a copy of its scales, so that rows can then be cut and joined freely.
            by_row = np.repeat(by_block, block_rows, axis=-2)[..., :rows, :]
            return Matrix(store.read(name), by_row, shape, "fp8", group)

        return Stored(name, shape, "fp8", group, (scales_name,), repack)

    def usual_encoding(self, inputs: int, is_expert: bool) -> tuple[Encoding, int]:
        return self.encoding, min(self.block[1], inputs) if self.block else inputs


def quantization_settings(config: Mapping[str, Any]) -> Any:
    """What a config says of quantisation, under any of its names, and for the whole model or for its decoder."""
    for level in (config, config.get("text_config")):
        if isinstance(level, Mapping):
            if settings := level.get("quantization_config") or level.get("compression_config"):
                return settings
            if _is_mlx(level.get("quantization")):
                return level["quantization"]
    return None


def _is_mlx(settings: Any) -> bool:
    return isinstance(settings, dict) and "quant_method" not in settings and {"bits", "group_size"} <= settings.keys()


def _scheme_of(settings: Any) -> Packing:
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    if _is_mlx(settings):
        raise _unsupported(f"MLX's {settings['bits']}-bit {settings.get('mode', 'affine')} format")
    if "quant_algo" in settings:
        return _modelopt_scheme(settings)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Its older configs name no method.
        raise _unsupported("'bitsandbytes'")
    match method := settings["quant_method"]:
        case "mxfp4":
            return Mxfp4Packing()
        case "fp8":
            if (number_format := settings.get("fmt") or "e4m3") not in E4M3_NAMES:
                raise _unsupported(f"'fp8' ({number_format})")
            return Fp8Packing(_block(settings.get("weight_block_size")))
        case "mxfp8":
            return Fp8Packing(MXFP8_BLOCK)
        case "fbgemm_fp8":
            return Fp8Packing(scales_stacks_by_column=True)
        case "compressed-tensors" | "compressed_tensors":
            return _compressed_tensors_scheme(settings)
    raise _unsupported(f"'{method}'")


def _modelopt_scheme(settings: dict[str, Any]) -> Packing:
    if settings["quant_algo"] is None:  # Only the cache is quantised.
        return Packing()
    parts = settings["quantized_layers"].values() if settings["quant_algo"] == "MIXED_PRECISION" else [settings]
    algorithms = {part["quant_algo"].upper() for part in parts}
    blocks = {MODELOPT_BLOCKS.get(algorithm) for algorithm in algorithms} - {None}
    others = algorithms - MODELOPT_BLOCKS.keys()
    if others or len(blocks) > 1:
        raise _unsupported(f"ModelOpt's {' with '.join(sorted(others or algorithms))}")
    return Fp8Packing(next(iter(blocks), None))


def _compressed_tensors_scheme(settings: dict[str, Any]) -> Packing:
    schemes = [group["weights"] for group in settings["config_groups"].values() if group["weights"]]
    kinds = {f"{each['type']}{each['num_bits']} by {each['strategy']}" for each in schemes}
    sides = [
        (1, each["group_size"]) if each["strategy"] == "group" else each.get("block_structure") for each in schemes
    ]
    blocks = set(map(_block, sides)) - {None}
    if not all(kind.startswith("float8 ") for kind in kinds) or len(blocks) > 1:
        raise _unsupported(f"'compressed-tensors' ({', '.join(sorted(kinds))})")
    return Fp8Packing(next(iter(blocks), None))


def _unsupported(scheme: str) -> TomlmError:
    return TomlmError(
        f"The checkpoint is quantised with {scheme}, which is not supported: only mxfp4 and FP8 (E4M3) are. "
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
