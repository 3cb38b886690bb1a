"""Checkpoints whose matrices each scheme's own library packs, against transformers on what that library unpacks.

All but compressed-tensors are optional: `pip install --no-deps mlx mlx-cpu autoawq auto-gptq nvidia-modelopt`.
"""

import importlib
import importlib.util
import sys
import types

import ml_dtypes
import numpy as np
import pytest

from tests.core.formats.packers import draw_integers, is_linear, named
from tests.core.formats.test_published import assert_log_probs_equal_transformers, write_checkpoints

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.reference, pytest.mark.full, pytest.mark.filterwarnings("ignore")]


def as_numpy(tensor):
    if tensor.dtype in (torch.float8_e4m3fn, torch.bfloat16):
        dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."))
        return tensor.contiguous().view(torch.uint8).numpy().view(dtype)
    return tensor.detach().numpy()


def stored_as(name, state):
    return named(name, **{end: as_numpy(tensor) for end, tensor in state.items()})


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = torch.tensor(weight, dtype=torch.float32)
    return linear


@pytest.fixture
def one_module(monkeypatch):
    """Imports a module without its packages' `__init__`, which want a GPU or an old transformers."""

    def load(name):
        top, *packages, _ = name.split(".")
        if (found := importlib.util.find_spec(top)) is None:
            pytest.skip(f"{top} is not installed")
        for depth in range(len(packages) + 1):
            package = types.ModuleType(".".join([top, *packages[:depth]]))
            package.__path__ = ["/".join([*found.submodule_search_locations, *packages[:depth]])]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        return importlib.import_module(name)

    return load


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
        ("pack-quantized", {"num_bits": 3, "strategy": "group", "group_size": 16, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("nvfp4-pack-quantized", "NVFP4A16"),
        ("mxfp4-pack-quantized", "MXFP4A16"),
        ("mxfp8-quantized", "MXFP8A16"),
    ],
    ids=str,
)
def test_compressed_tensors(layout, weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if isinstance(weights, str):
        scheme = quantization.preset_name_to_scheme(weights, ["Linear"])
    else:
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor, arguments = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        state = {"weight": torch.tensor(weight)}
        groups = state["weight"].unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        if "nvfp4" in layout:
            state["weight_global_scale"] = generate_gparam(groups.min(), groups.max())
        overall = state.get("weight_global_scale")
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale=overall)
        packed = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        if "nvfp4" in layout:  # Its decompressor would round the weights to bfloat16.
            values = quantization.fake_quantize(state["weight"], scale, zero, arguments, global_scale=overall)
        else:
            values = compressor.decompress(packed, scheme)["weight"]
        return stored_as(name, packed), as_numpy(values.float())

    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
    assert_log_probs_equal_transformers(*write_checkpoints("llama", config.model_dump(mode="json"), pack))


@pytest.mark.parametrize(
    ("mode", "bits", "group"), [("affine", 0, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
)
def test_mlx(mode, bits, group):
    mx = pytest.importorskip("mlx.core")
    settings, widths = {"group_size": group, "bits": bits or 4, "mode": mode}, iter([2, 3, 4, 5, 6, 8] * 3)

    def pack(name, weight, random):
        if weight.ndim != 2:
            return None
        own = settings[name.removesuffix(".weight")] = {"group_size": group, "bits": bits or next(widths), "mode": mode}
        packed = mx.quantize(mx.array(weight), **own)
        values = mx.dequantize(*packed, **own, dtype=mx.float32)
        return named(name, **dict(zip(("weight", "scales", "biases"), map(np.array, packed), strict=False))), np.array(
            values
        )

    assert_log_probs_equal_transformers(*write_checkpoints("llama", settings, pack))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(bits, one_module):
    module = one_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        codes, scales, zeros, groups, _ = draw_integers(weight, random, bits, 32, shuffled=True)
        scales, zeros = scales.astype(np.float32), np.maximum(zeros, 1)  # It cannot store a zero point of 0.
        layer = module.QuantLinear(bits, 32, *weight.shape[::-1], bias=False, weight_dtype=torch.float32)
        linear = linear_of((codes - zeros[:, groups]) * scales[:, groups])
        layer.pack(linear, torch.tensor(scales), torch.tensor(zeros, dtype=torch.float32), torch.tensor(groups))
        return stored_as(name, layer.state_dict()), as_numpy(layer(torch.eye(weight.shape[1])).T)

    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True, "sym": False}
    assert_log_probs_equal_transformers(*write_checkpoints("llama", settings, pack))


def test_autoawq(one_module):
    module = one_module("awq.modules.linear.gemm")

    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        _, scales, zeros, _, values = draw_integers(weight, random, 4, 32)
        scales, zeros = (torch.tensor(each.T, dtype=torch.float32) for each in (scales, zeros))
        layer = module.WQLinear_GEMM.from_linear(linear_of(values), 4, 32, scales=scales, zeros=zeros)
        values = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
        return stored_as(name, layer.state_dict()), as_numpy(values.T)

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    assert_log_probs_equal_transformers(*write_checkpoints("llama", settings, pack))


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "FP8_PB_WO", "MXFP8"])
def test_modelopt(algorithm):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    blocks = {"FP8": None, "FP8_PB_WO": {-1: 32, -2: 32}}.get(algorithm)

    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        if algorithm == "NVFP4":
            packed, scale, overall = qtensor.NVFP4QTensor.quantize(torch.tensor(weight), 16)
            state, known = {"weight_scale_2": overall}, {"double_scale": overall, "block_sizes": {-1: 16}}
        elif algorithm == "MXFP8":
            (packed, scale), state, known = qtensor.MXFP8QTensor.quantize(torch.tensor(weight)), {}, {}
        else:
            packed, scale = qtensor.FP8QTensor.quantize(torch.tensor(weight), block_sizes=blocks)
            state, known = {}, {"block_sizes": blocks}
        values = packed.dequantize(torch.float32, scale=scale, **known)
        scale = scale[:, None, :, None] if blocks else scale  # As its exporter saves them.
        return stored_as(name, state | {"weight": packed._quantized_data, "weight_scale": scale}), as_numpy(values)

    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16 if algorithm == "NVFP4" else 32}
    assert_log_probs_equal_transformers(*write_checkpoints("llama", settings, pack))
