"""Read what a config declares about quantisation: which schemes, and for which modules."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.core.formats.schemes.floats import MXFP8_BLOCK, NVFP4_GROUP, Fp8Scheme, Mxfp4Scheme, Nvfp4Scheme
from tomlm.core.formats.schemes.integers import AWQ_PLACES, AwqScheme, CompressedScheme, GptqScheme
from tomlm.core.formats.schemes.mlx import MODE_BITS, MlxScheme
from tomlm.core.formats.schemes.scheme import Scheme

Settings = dict[str, Any]

E4M3_NAMES = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn")
EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


@dataclasses.dataclass(frozen=True)
class Declared:
    """The schemes of a checkpoint. A pattern is part of a module's name, a glob, or `re:` and a regular expression."""

    usual: Scheme | None = None
    """The scheme of a linear map that no pattern names."""
    by_pattern: Mapping[str, Scheme | None] = dataclasses.field(default_factory=dict)
    for_experts: Scheme | None = None
    """The scheme of routed experts, if it is another."""


def read_settings(settings: Any, config: Mapping[str, Any]) -> Declared:
    """Refuses a scheme that cannot be read. Settings of the wrong form raise what Python raises."""
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    if isinstance(settings.get("quantization"), dict):  # Some configs hold the whole of ModelOpt's own file.
        settings = settings | settings["quantization"]
    declared = _schemes(settings, config)
    excluded = dict.fromkeys(str(pattern) for key in EXCLUSION_KEYS for pattern in settings.get(key) or ())
    return dataclasses.replace(declared, by_pattern=excluded | dict(declared.by_pattern))


def is_mlx(settings: Any) -> bool:
    return isinstance(settings, dict) and "quant_method" not in settings and {"bits", "group_size"} <= settings.keys()


def _schemes(settings: Settings, config: Mapping[str, Any]) -> Declared:
    if is_mlx(settings):
        overrides = {name: own for name, own in settings.items() if isinstance(own, dict) or own is False}
        return Declared(_mlx(settings), {name: _mlx(own) if own else None for name, own in overrides.items()})
    if "quant_algo" in settings:
        return _modelopt(settings)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Its older configs name no method.
        raise _unsupported("'bitsandbytes'")
    match str(method := settings["quant_method"]).lower():
        case "mxfp4":
            return Declared(Mxfp4Scheme(experts_only=True))
        case "fp8" | "w8a8_fp8":
            has_fp4_experts = config.get("expert_dtype") == "fp4" or settings.get("store_dtype") == "mxfp4"
            return Declared(_fp8(settings), for_experts=Mxfp4Scheme() if has_fp4_experts else None)
        case "mxfp8":
            return Declared(Fp8Scheme(MXFP8_BLOCK))
        case "fbgemm_fp8":
            return Declared(Fp8Scheme(scales_stacks_by_column=True))
        case "quark":
            return Declared(_quark(settings))
        case "gptq":
            return Declared(_gptq(settings))
        case "awq":
            return Declared(_awq(settings))
        case "auto-round" | "intel/auto-round":
            return Declared(_auto_round(settings))
        case "compressed-tensors" | "compressed_tensors":
            return _compressed_tensors(settings)
    raise _unsupported(f"'{method}'")


def _fp8(settings: Settings) -> Scheme:
    if (number_format := settings.get("fmt") or "e4m3") not in E4M3_NAMES:
        raise _unsupported(f"'fp8' ({number_format})")
    return Fp8Scheme(_block(settings.get("weight_block_size")))


def _quark(settings: Settings) -> Scheme:
    layers = [settings["global_quant_config"], *(settings.get("layer_quant_config") or {}).values()]
    if others := {layer["weight"]["dtype"] for layer in layers} - {"fp8_e4m3"}:
        raise _unsupported(f"'quark' ({', '.join(sorted(others))})")
    return Fp8Scheme()


def _gptq(settings: Settings) -> Scheme:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _unsupported(f"'gptq' in the layout of {'marlin' if layout == 'gptq' else layout}")
    if (words := str(settings.get("pack_dtype", "int32"))) not in ("int32", "torch.int32"):
        raise _unsupported(f"'gptq' in words of {words}")
    if extra := next((key for key in ("rotation", "adapter") if settings.get(key)), None):
        raise _unsupported(f"'gptq' and its {extra}")
    width = _width("'gptq'", settings["bits"], GptqScheme.WIDTHS)
    by_word = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer", "")).lower()
    return GptqScheme(width, _group(settings), zeros_are_lowered=layout == "gptq", lowered_by_word=by_word)


def _awq(settings: Settings) -> Scheme:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("backend") == "llm-awq":
        raise _unsupported(f"'awq' in the layout of {'llm-awq' if layout == 'gemm' else layout}")
    width = _width("'awq'", settings.get("bits", settings.get("w_bit", 4)), AWQ_PLACES)
    return AwqScheme(width, _group(settings), has_zero_points=bool(settings.get("zero_point", True)))


def _auto_round(settings: Settings) -> Scheme:
    layout = settings.get("packing_format") or settings.get("backend")
    if layout == "auto_round:auto_gptq":
        return _gptq(settings)
    if layout == "auto_round:auto_awq":
        return _awq(settings)
    raise _unsupported(f"'auto-round' in the layout of {layout}")


def _mlx(settings: Settings) -> Scheme:
    mode = settings.get("mode", "affine")
    if mode not in MODE_BITS:
        raise _unsupported(f"MLX's {mode} mode")
    return MlxScheme(
        _width(f"MLX's {mode} mode", settings["bits"], MODE_BITS[mode]), _positive(settings["group_size"]), mode
    )


def _modelopt(settings: Settings) -> Declared:
    if settings["quant_algo"] is None:  # Only the cache is quantised.
        return Declared()
    if settings["quant_algo"] != "MIXED_PRECISION":
        return Declared(_modelopt_algorithm(settings))
    by_pattern = {name: _modelopt_algorithm(own) for name, own in settings["quantized_layers"].items()}
    if settings.get("quant_method") != "fp8":
        return Declared(by_pattern=by_pattern)
    # ModelOpt has repacked some of an FP8 model. What it excludes stays FP8.
    return Declared(_fp8(settings), by_pattern | dict.fromkeys(settings.get("ignore", ()), _fp8(settings)))


def _modelopt_algorithm(settings: Settings) -> Scheme:
    match algorithm := settings["quant_algo"].upper():
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            return Fp8Scheme()
        case "FP8_PB_WO":
            return Fp8Scheme((_positive(settings.get("group_size") or 128),) * 2)
        case "MXFP8":
            return Fp8Scheme(MXFP8_BLOCK)
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
            described = (settings.get("config_groups") or {}).get("group_0", {}).get("weights", {})
            return Nvfp4Scheme(_positive(settings.get("group_size") or described.get("group_size") or NVFP4_GROUP))
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return Mxfp4Scheme()
    raise _unsupported(f"ModelOpt's {algorithm}")


def _compressed_tensors(settings: Settings) -> Declared:
    if settings.get("transform_config"):
        raise _unsupported("'compressed-tensors' and its rotations (transform_config)")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"'compressed-tensors' in the layout {sparse}")
    by_pattern: dict[str, Scheme | None] = {}
    for number, group in enumerate((settings.get("config_groups") or {}).values()):
        if (layout := group.get("format") or settings.get("format") or "dense") not in COMPRESSED_FORMATS:
            raise _unsupported(f"'compressed-tensors' in the layout {layout}")
        if group["weights"]:
            for target in group.get("targets") or ["Linear"]:
                # Two groups that name one target are both kept, to be told apart by their tensors.
                by_pattern[f"{target}#{number}" if target in by_pattern else target] = _compressed(group["weights"])
    return Declared(by_pattern.pop("Linear", None), by_pattern)


def _compressed(weights: Settings) -> Scheme:
    kind, width, group = weights.get("type", "int"), weights["num_bits"], _group(weights, 0)
    block = (1, group) if group else _block(weights.get("block_structure"))
    is_symmetric = weights.get("symmetric", True)
    if kind == "int" and width in range(2, 9):
        rows, columns = block or (1, 0)
        return CompressedScheme(width, columns, has_zero_points=not is_symmetric, block_rows=rows)
    if kind == "float" and is_symmetric and width == 8:
        return Fp8Scheme(block)
    if kind == "float" and is_symmetric and width == 4 and group:
        return Nvfp4Scheme(group) if weights.get("strategy") == "tensor_group" else Mxfp4Scheme()
    raise _unsupported(f"'compressed-tensors' ({'' if is_symmetric else 'asymmetric '}{kind}{width})")


def _unsupported(scheme: str) -> TomlmError:
    return TomlmError(
        f"The checkpoint is quantised with {scheme}, which is not supported. Load a copy in GGUF, AWQ, GPTQ, FP8, "
        "NVFP4, MXFP4 or MLX's form, or the unquantised checkpoint, with --quantize if memory is short."
    )


def _width(scheme: str, width: Any, allowed: Iterable[int]) -> int:
    if width not in allowed:
        raise _unsupported(f"{scheme} at {width} bits")
    return int(width)


def _group(settings: Settings, default: int = 128) -> int:
    """The inputs that share a scale, or 0 for a whole row."""
    size = settings.get("group_size", settings.get("q_group_size", default))
    return 0 if size in (None, 0, -1) else _positive(size)


def _block(sizes: Any) -> tuple[int, int] | None:
    if not sizes:
        return None
    rows, columns = map(_positive, sizes)
    return rows, columns


def _positive(size: Any) -> int:
    if int(size) < 1:
        raise ValueError("the size of a group or a block must be positive")
    return int(size)
