"""Checkpoints that come quantised. The unpacking here is written from the formats' definitions, apart from ours."""

import functools
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import tomlm
from tests.core.formats import packers
from tests.loading.test_lora import write_adapter
from tests.support import golden, scratch_folder, tiny_checkpoint
from tomlm.cli import main
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.formats.encodings import Mixed
from tomlm.core.formats.published import Packing
from tomlm.core.formats.safetensors import DTYPES
from tomlm.core.formats.stores import TreeStore
from tomlm.core.options import CompileOptions

FP8 = ml_dtypes.float8_e4m3fn
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"q_proj": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4"}},
}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
MLX = {"bits": 4, "group_size": 32, "down_proj": {"bits": 8, "group_size": 16}}


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy} | more
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def read(tensors, name, settings):
    store, packing = TreeStore(tensors), Packing.of({"quantization_config": settings})
    return unpacked(packing.stored(name, store.headers).read(store))


def block_fp8(side):
    return BLOCK_FP8 | {"weight_block_size": [side, side]}


def test_block_scales_cover_a_ragged_last_block():
    tensors = {"w": np.ones((130, 128), FP8), "w_scale_inv": np.array([[2], [3]], np.float32)}
    np.testing.assert_array_equal(read(tensors, "w", block_fp8(128))[:, 5], [2] * 128 + [3] * 2)
    with pytest.raises(ValueError, match="has no scale"):
        read({"w": tensors["w"]}, "w", block_fp8(128))
    with pytest.raises(ValueError, match=r"\[3, 2\] was expected"):
        read(tensors, "w", block_fp8(64))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_a_scale_in_a_byte_is_a_power_of_two(dtype):
    tensors = {"w": np.ones((2, 4), FP8), "w_scale_inv": np.array([[119, 128]], np.uint8).view(dtype)}
    np.testing.assert_array_equal(read(tensors, "w", block_fp8(2))[0], [2**-8, 2**-8, 2, 2])
    with pytest.raises(ValueError, match="holds int32"):
        read(tensors | {"w_scale_inv": np.ones((1, 2), np.int32)}, "w", block_fp8(2))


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
    np.testing.assert_array_equal(read(tensors, "w", {"quant_method": method})[1], expected)


def test_the_low_nibble_comes_first():
    tensors = {"w_blocks": np.full((1, 1, 16), 0x21, np.uint8), "w_scales": np.full((1, 1), 128, np.uint8)}
    np.testing.assert_array_equal(read(tensors, "w_blocks", {"quant_method": "mxfp4"})[0, :2], [1.0, 2.0])


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "layout of marlin"),
        ({"quant_method": "gptq", "bits": 5}, "at 5 bits"),
        ({"quant_method": "awq", "version": "GEMV"}, "layout of gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (compressed("channel") | {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        (compressed("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"group_size": 64, "bits": 1}, "MLX's affine mode at 1 bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_AWQ"}}}, "NVFP4_AWQ"),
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
    "mxfp8": ("llama", {"quant_method": "mxfp8"}, fp8_packer("_scale_inv", lambda shape: (1, 32))),
    "modelopt_block": ("llama", {"quant_algo": "FP8_PB_WO"}, fp8_packer("_scale", lambda shape: (128, 128))),
    "modelopt_mixed": ("llama", MIXED, packers.modelopt_mixed),
    "fp4_experts": (
        "mixtral",
        BLOCK_FP8 | {"store_dtype": "mxfp4", "ignored_layers": ["self_attn"]},
        packers.fp4_experts,
    ),
    "gptq_ordered": ("mixtral", GPTQ, packers.gptq(4, 32, shuffled=True)),
    "gptq_3_bits": ("llama", GPTQ | {"bits": 3, "group_size": -1}, packers.gptq(3, -1)),
    "gptq_v2": ("llama", GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}, packers.gptq(8, 32, lowered="not")),
    "gptqmodel": ("llama", GPTQ | {"meta": {"quantizer": ["gptqmodel:4"]}}, packers.gptq(4, 32, lowered="by word")),
    "awq": ("mixtral", {"quant_method": "awq", "group_size": 32}, packers.awq(4, 32)),
    "awq_8_bits": ("llama", {"quant_method": "awq", "bits": 8, "group_size": 32}, packers.awq(8, 32)),
    "compressed_int": (
        "llama",
        compressed("group", type="int", num_bits=4, group_size=16, symmetric=False),
        packers.compressed_integers(4, 16, shuffled=True),
    ),
    "mlx": ("llama", MLX, packers.mlx_affine),
    "quark": ("llama", QUARK, fp8_packer("_scale", lambda shape: shape, "input_scale")),
    "auto_round_gptq": ("llama", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, packers.gptq(4, 32)),
    "auto_round_awq": ("llama", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, packers.awq(4, 32)),
}


def save(config, tensors, library="pt"):
    """safetensors' NumPy writer does not know FP8."""
    folder, header, data = scratch_folder(), {"__metadata__": {"format": library}}, b""
    for name, tensor in tensors.items():
        code = next(code for code, dtype in DTYPES.items() if dtype == tensor.dtype)
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [len(data), len(data) + tensor.nbytes]}
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def checkpoints(case):
    return write_checkpoints(*CASES[case])


def write_checkpoints(name, settings, pack):
    """The same weights, packed as published and unpacked."""
    packed, plain, random = {}, {}, np.random.default_rng(0)
    for key, weight in load_file(tiny_checkpoint(name) / "model.safetensors").items():
        stored, values = pack(key, weight, random) or ({key: weight}, weight)
        packed, plain = packed | stored, plain | {key: values.astype(np.float32)}
    config = golden(name).config
    return save(config | {"quantization_config": settings}, packed), save(config, plain)


def assert_same_weights(actual, expected):
    for name in expected.manifest.weights:
        np.testing.assert_array_equal(unpacked(actual.read_weight(name)), unpacked(expected.read_weight(name)), name)


@pytest.mark.parametrize("case", CASES)
def test_packed_weights_stay_packed_and_equal_the_unpacked_ones(case):
    packed, plain = map(compile_model, checkpoints(case))
    assert packed.manifest.weight_bytes < plain.manifest.weight_bytes * (0.7 if case == "modelopt_mixed" else 0.5)
    assert_same_weights(packed, plain)


def test_a_config_may_say_that_its_scales_are_powers_of_two():
    declared = Packing.of({"quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}})
    assert declared == Packing.of({"quantization_config": BLOCK_FP8})  # The scales' own dtype says how to read them.


def test_a_scheme_is_found_wherever_it_is_declared():
    for config in ({"text_config": {"quantization_config": BLOCK_FP8}}, {"compression_config": BLOCK_FP8}):
        assert Packing.of(config) == Packing.of({"quantization_config": BLOCK_FP8}) != Packing()
    packed, _ = write_checkpoints(*CASES["modelopt"])
    (packed / "config.json").write_text(json.dumps(golden("llama").config))
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "fp8" in {weight.encoding for weight in compile_model(packed).manifest.weights.values()}


@pytest.mark.parametrize("case", ["awq", "modelopt_mixed", "fp4_experts", "mlx"])
def test_the_config_alone_tells_the_size_of_a_checkpoint(case):
    folder, _ = checkpoints(case)
    real, guessed = (
        compile_model(folder, CompileOptions(random_weights=each, dtype="float32")) for each in (False, True)
    )
    for name, info in real.manifest.weights.items():
        if not isinstance(info.encoding, Mixed):
            assert guessed.manifest.weights[name].nbytes == info.nbytes, name


def test_an_old_gptq_checkpoint_declares_itself_in_a_file_of_its_own():
    packed, _ = write_checkpoints(*CASES["gptq_3_bits"])
    (packed / "config.json").write_text(json.dumps(golden("llama").config))
    (packed / "quantize_config.json").write_text('{"bits": 3, "group_size": -1}')
    assert "affine3" in {str(weight.encoding) for weight in compile_model(packed).manifest.weights.values()}


def test_quantize_says_that_it_leaves_packed_weights_alone(caplog):
    compiled = compile_model(checkpoints("awq")[0], CompileOptions(quantize="int8"))
    assert {str(weight.encoding) for weight in compiled.manifest.weights.values()} >= {"affine4", "int8"}
    assert "packed as affine4 stay as they are" in caplog.text


def test_groups_of_uneven_size_are_refused():
    tensors, _ = packers.gptq(4, 32)("up_proj.weight", np.eye(64), np.random.default_rng(0))
    with pytest.raises(tomlm.TomlmError, match="does not put 32 inputs in each group"):
        read(tensors | {"up_proj.g_idx": np.zeros(64, np.int32)}, "up_proj.qweight", GPTQ)


def test_the_stacks_that_mlx_makes_of_experts_and_of_latent_maps_are_found():
    tensors, config = load_file(tiny_checkpoint("deepseek_v3") / "model.safetensors"), golden("deepseek_v3").config
    for name in list(tensors):
        if ".experts.0." in name:
            experts = [tensors.pop(name.replace(".experts.0.", f".experts.{index}.")) for index in range(8)]
            tensors[name.replace("experts.0", "switch_mlp")] = np.stack(experts)
        elif "kv_b_proj" in name:
            keys, values = np.split(tensors.pop(name).reshape(4, -1, 32), [config["qk_nope_head_dim"]], axis=1)
            tensors |= {name.replace("kv_b_proj", "embed_q"): keys.mT, name.replace("kv_b_proj", "unembed_out"): values}
    regrouped, usual = compile_model(save(config, tensors)), compile_model(tiny_checkpoint("deepseek_v3"))
    assert_same_weights(regrouped, usual)


def test_mlx_has_added_the_one_to_the_norms_of_qwen3_next():
    tensors, config = load_file(tiny_checkpoint("qwen3_next") / "model.safetensors"), golden("qwen3_next").config
    folders = [save(config, tensors), save(config, tensors, "mlx"), save(config | {"quantization": MLX}, tensors)]
    assert ["one_plus" in compile_model(folder).plan for folder in folders] == [True, False, False]


def test_a_conversion_whose_norms_may_or_may_not_hold_the_one_is_refused():
    with pytest.raises(tomlm.TomlmError, match="MLX converted it"):
        compile_model(save(golden("qwen4_text").config, {}, "mlx"))


def test_the_names_that_mlx_gives_to_step_3_are_found_and_its_norms_hold_the_one():
    renamed = {"moe.gate.": "mlp.gate.gate.", "moe.router_": "mlp.gate.router_", "moe.": "mlp.switch_mlp."}
    tensors = load_file(tiny_checkpoint("step3p7") / "model.safetensors")
    for old, new in (renamed | {"share_expert.": "mlp.share_expert."}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    converted = compile_model(save(golden("step3p7").config, tensors, "mlx"))
    assert_same_weights(converted, compile_model(tiny_checkpoint("step3p7")))
    assert "one_plus" not in converted.plan


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_experts_of_gpt_oss_are_found_as_mlx_splits_them(is_packed):
    packed, plain = checkpoints("mxfp4")
    tensors = load_file((packed if is_packed else plain) / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensor, (module, _, ending) = tensors.pop(name), name.partition("_proj")
        if ending == "_blocks":
            tensor = tensor.reshape(*tensor.shape[:2], -1).view(np.uint32)
        elif not ending:
            tensor = tensor.mT
        ending = "_proj" + {"_bias": ".bias", "_scales": ".scales"}.get(ending, ".weight")
        if module.endswith("gate_up"):
            tensors[module.replace("gate_up", "gate") + ending] = tensor[:, 0::2]
            tensors[module.replace("gate_up", "up") + ending] = tensor[:, 1::2]
        else:
            tensors[module + ending] = tensor
    settings = {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}} if is_packed else {}
    assert_same_weights(compile_model(save(golden("gpt_oss").config | settings, tensors, "mlx")), compile_model(plain))


@pytest.mark.full
@pytest.mark.parametrize("case", ["modelopt_mixed", "gptq_ordered"])
def test_an_artifact_of_a_packed_checkpoint_takes_an_adapter(case, tmp_path):
    packed, plain = checkpoints(case)
    write_adapter(tmp_path / "adapter", plain, ["q_proj", "v_proj", "o_proj"])
    options = {"dtype": "float32", "max_adapters": 1, "max_step_tokens": 16, "max_sequences": 1, "kv_memory": "1MiB"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(packed), "-o", str(tmp_path / "artifact"), *flags])
    results = []
    for model in (
        tomlm.load(tmp_path / "artifact"),
        tomlm.load(tmp_path / "artifact", relower=True),
        tomlm.load(plain, **options),
    ):
        with model:
            (completion,) = model.generate(
                [[1, 5, 9, 7]], max_new_tokens=0, logprobs=True, adapter=tmp_path / "adapter"
            )
        results.append(completion.prompt_logprobs)
    np.testing.assert_allclose(results[:2], [results[2]] * 2, atol=1e-4)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        *[("mxfp4", {}), ("block_fp8", {}), ("mxfp4", {"ep": 2}), ("tensor_fp8", {"tp": 2})],
        *(
            pytest.param(case, {"tp": 2}, marks=pytest.mark.full)
            for case in ("gptq_ordered", "awq", "modelopt_mixed", "mlx")
        ),
    ],
)
def test_log_probs_equal_transformers_on_the_unpacked_weights(case, mesh):
    assert_log_probs_equal_transformers(*checkpoints(case), **mesh)


def assert_log_probs_equal_transformers(packed, plain, **mesh):
    import torch
    from transformers import AutoModelForCausalLM

    ids = list(golden("llama").prompt_ids)
    reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    with tomlm.load(packed, dtype="float32", max_step_tokens=16, **mesh) as model:
        (completion,) = model.generate([ids], max_new_tokens=0, logprobs=True)
    np.testing.assert_allclose(completion.prompt_logprobs, expected, atol=1e-3)
