"""Checkpoints that come quantised. The unpacking here is written from the formats' definitions, apart from ours."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import tomlm
from tests.support import golden, scratch_folder, tiny_checkpoint
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.formats.published import Fp8Packing, Mxfp4Packing, Packing, Stored
from tomlm.core.formats.safetensors import DTYPES
from tomlm.core.formats.stores import TreeStore

FP8 = ml_dtypes.float8_e4m3fn
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def compressed(strategy, kind="float"):
    weights = {"type": kind, "num_bits": 8, "strategy": strategy}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def read(tensors, name, packing):
    store = TreeStore(tensors)
    return unpacked(Stored.at(name, store.headers, packing).read(store))


def test_block_scales_cover_a_ragged_last_block():
    tensors = {"w": np.ones((130, 128), FP8), "w_scale_inv": np.array([[2], [3]], np.float32)}
    np.testing.assert_array_equal(read(tensors, "w", Fp8Packing((128, 128)))[:, 5], [2] * 128 + [3] * 2)
    with pytest.raises(ValueError, match="has no scale"):
        read({"w": tensors["w"]}, "w", Fp8Packing((128, 128)))
    with pytest.raises(ValueError, match=r"\[3, 2\] was expected"):
        read(tensors, "w", Fp8Packing((64, 64)))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_a_scale_in_a_byte_is_a_power_of_two(dtype):
    tensors = {"w": np.ones((2, 4), FP8), "w_scale_inv": np.array([[119, 128]], np.uint8).view(dtype)}
    np.testing.assert_array_equal(read(tensors, "w", Fp8Packing((2, 2)))[0], [2**-8, 2**-8, 2, 2])
    with pytest.raises(ValueError, match="holds int32"):
        read(tensors | {"w_scale_inv": np.ones((1, 2), np.int32)}, "w", Fp8Packing((2, 2)))


@pytest.mark.parametrize(
    ("method", "grid", "expected"),
    [
        ("fp8", (2, 2, 1), [[3, 3], [4, 4]]),
        ("fp8", (2, 1, 2), [[3, 4], [3, 4]]),
        ("fbgemm_fp8", (2, 2, 1), [[3, 4], [3, 4]]),
        ("fp8", (2,), [[2, 2], [2, 2]]),
        ("fp8", (), [[1, 1], [1, 1]]),
    ],
)
def test_a_stack_of_square_experts_is_scaled_along_the_right_axis(method, grid, expected):
    tensors = {"w": np.ones((2, 2, 2), FP8), "w_scale": np.resize(np.arange(1, 5, dtype=np.float32), grid)}
    packing = Packing.of({"quantization_config": {"quant_method": method}})
    np.testing.assert_array_equal(read(tensors, "w", packing)[1], expected)


def test_the_low_nibble_comes_first():
    tensors = {"w_blocks": np.full((1, 1, 16), 0x21, np.uint8), "w_scales": np.full((1, 1), 128, np.uint8)}
    np.testing.assert_array_equal(read(tensors, "w_blocks", Mxfp4Packing())[0, :2], [1.0, 2.0])


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "gptq"),
        (compressed("channel", "int"), "int8 by channel"),
        ({"group_size": 64, "bits": 4}, "MLX's 4-bit affine"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        (
            {
                "quant_method": "fp8",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "NVFP4"}},
            },
            "NVFP4",
        ),
    ],
)
def test_other_methods_are_refused_by_name(settings, name):
    with pytest.raises(tomlm.TomlmError, match=f"{name}.* not supported"):
        compile_model(tiny_checkpoint(quantization_config=settings))


def pack_mxfp4(name, weight, random):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    blocks = random.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
    scales = random.integers(121, 124, blocks.shape[:-1], np.uint8)
    codes = np.stack([blocks % 16, blocks // 16], -1).reshape(*scales.shape, 32)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (scales[..., None] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.reshape(experts, outputs, inputs).swapaxes(1, 2)


def fp8_packer(ending, block_of, beside=None):
    def pack(name, weight, random):
        if "proj" not in name or weight.ndim != 2:
            return None
        block = block_of(weight.shape)
        scales = random.uniform(0.01, 0.02, [-(-size // side) for size, side in zip(weight.shape, block, strict=True)])
        scales = scales.astype(np.float32)
        spread = np.kron(scales, np.ones(block, np.float32))[: weight.shape[0], : weight.shape[1]]
        values = (weight / spread).astype(FP8)
        unused = {name.replace("weight", beside): np.ones((), np.float32)} if beside else {}
        return {name: values, name + ending: scales} | unused, values.astype(np.float32) * spread

    return pack


CASES = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, pack_mxfp4),
    "block_fp8": ("deepseek_v3", BLOCK_FP8, fp8_packer("_scale_inv", lambda shape: (32, 32))),
    "channel_fp8": ("llama", compressed("channel"), fp8_packer("_scale", lambda shape: (1, shape[1]))),
    "tensor_fp8": ("llama", compressed("tensor"), fp8_packer("_scale", lambda shape: shape)),
    "long_fmt": ("llama", BLOCK_FP8 | {"fmt": "float8_e4m3fn"}, fp8_packer("_scale_inv", lambda shape: (32, 32))),
    "static": ("llama", {"quant_method": "fp8"}, fp8_packer("_scale_inv", lambda shape: shape, "activation_scale")),
    "fbgemm": ("llama", {"quant_method": "fbgemm_fp8"}, fp8_packer("_scale", lambda shape: (1, shape[1]))),
    "modelopt": ("llama", {"quant_algo": "FP8"}, fp8_packer("_scale", lambda shape: shape, "input_scale")),
}


def save(config, tensors):
    """safetensors' NumPy writer does not know FP8."""
    folder, header, data = scratch_folder(), {}, b""
    for name, tensor in tensors.items():
        code = next(code for code, dtype in DTYPES.items() if dtype == tensor.dtype)
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def checkpoints(case):
    """The same weights, packed as published and unpacked."""
    name, settings, pack = CASES[case]
    packed, plain, random = {}, {}, np.random.default_rng(0)
    for key, weight in load_file(tiny_checkpoint(name) / "model.safetensors").items():
        stored, values = pack(key, weight, random) or ({key: weight}, weight)
        packed, plain = packed | stored, plain | {key: values.astype(np.float32)}
    config = golden(name).config
    return save(config | {"quantization_config": settings}, packed), save(config, plain)


@pytest.mark.parametrize("case", CASES)
def test_packed_weights_stay_packed_and_equal_the_unpacked_ones(case):
    packed, plain = map(compile_model, checkpoints(case))
    assert packed.manifest.weight_bytes < plain.manifest.weight_bytes / 2
    for name in plain.manifest.weights:
        np.testing.assert_array_equal(unpacked(packed.read_weight(name)), unpacked(plain.read_weight(name)), name)


def test_a_scheme_is_found_wherever_it_is_declared():
    for config in ({"text_config": {"quantization_config": BLOCK_FP8}}, {"compression_config": BLOCK_FP8}):
        assert Packing.of(config) == Fp8Packing((32, 32))
    packed, _ = checkpoints("modelopt")
    (packed / "config.json").write_text(json.dumps(golden("llama").config))
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "fp8" in {weight.encoding for weight in compile_model(packed).manifest.weights.values()}


@pytest.mark.reference
@pytest.mark.parametrize(
    ("case", "mesh"), [("mxfp4", {}), ("block_fp8", {}), ("mxfp4", {"ep": 2}), ("tensor_fp8", {"tp": 2})]
)
def test_log_probs_equal_transformers_on_the_unpacked_weights(case, mesh):
    import torch
    from transformers import AutoModelForCausalLM

    (packed, plain), ids = checkpoints(case), list(golden("llama").prompt_ids)
    reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    with tomlm.load(packed, dtype="float32", max_step_tokens=16, **mesh) as model:
        (completion,) = model.generate([ids], max_new_tokens=0, logprobs=True)
    np.testing.assert_allclose(completion.prompt_logprobs, expected, atol=1e-3)
