"""Write a weight as each published scheme does, from the scheme's definition and with none of tomlm's code.

A packer takes a tensor's name, its weights and a generator. It returns the tensors to store and the weights that they
stand for, or None to leave the tensor plain.
"""

import ml_dtypes
import numpy as np

FP8 = ml_dtypes.float8_e4m3fn


def is_linear(name, weight):
    return weight.ndim == 2 and ("proj" in name or ".w" in name.removesuffix(".weight"))


def in_words(codes, bits):
    """Each row's codes end to end, from the lowest bit of the first word."""
    each_bit = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    each_bit = each_bit.reshape(*codes.shape[:-1], -1)
    each_bit = np.pad(each_bit, [(0, 0)] * (codes.ndim - 1) + [(0, -each_bit.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(each_bit, axis=-1, bitorder="little")).view(np.int32)


def draw_integers(weight, random, bits, group, shuffled=False):
    """Codes, scales, zero points, each input's group, and the weights that these make."""
    outputs, inputs = weight.shape
    groups = np.arange(inputs, dtype=np.int32) // (group if group > 0 else inputs)
    groups = random.permutation(groups) if shuffled else groups
    codes = random.integers(0, 1 << bits, weight.shape)
    zeros = random.integers(0, 1 << bits, (outputs, groups.max() + 1))
    scales = (random.uniform(1, 2, zeros.shape) * weight.std() / (1 << bits)).astype(np.float16)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def named(name, **tensors):
    return {f"{name.removesuffix('.weight')}.{end}": np.ascontiguousarray(each) for end, each in tensors.items()}


def gptq(bits, group, shuffled=False, lowered="by code"):
    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        codes, scales, zeros, groups, values = draw_integers(weight, random, bits, group, shuffled)
        words = in_words((zeros.T - (lowered == "by code")) % (1 << bits), bits)
        if lowered == "by word":
            words -= in_words(np.ones_like(zeros.T), bits)
        stored = named(name, qweight=in_words(codes, bits).T, qzeros=words, scales=scales.T, g_idx=groups)
        return stored | named(name, bias=np.zeros(len(weight), np.float16)), values

    return pack


def awq(bits, group):
    def interleaved(codes):
        by_word = codes.T.reshape(codes.shape[1], -1, 32 // bits)
        return in_words(np.concatenate([by_word[..., 0::2], by_word[..., 1::2]], -1).reshape(codes.T.shape), bits)

    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        codes, scales, zeros, _, values = draw_integers(weight, random, bits, group)
        return named(name, qweight=interleaved(codes), qzeros=interleaved(zeros), scales=scales.T), values

    return pack


def compressed_integers(bits, group, shuffled=False):
    def pack(name, weight, random):
        if not is_linear(name, weight):
            return None
        codes, scales, zeros, groups, values = draw_integers(weight, random, bits, group, shuffled)
        stored = named(name, weight_packed=in_words(codes, bits), weight_scale=scales, weight_g_idx=groups)
        return stored | named(name, weight_zero_point=in_words(zeros.T, bits).T, weight_shape=weight.shape), values

    return pack


def mlx_affine(name, weight, random):
    """Four bits in groups of 32, and for the maps down, eight in groups of 16: both have four words to a scale."""
    if weight.ndim != 2:
        return None
    bits, group = (8, 16) if "down_proj" in name else (4, 32)
    codes, scales, _, groups, _ = draw_integers(weight, random, bits, group)
    biases = (scales * -(1 << bits - 1) * random.uniform(0.9, 1.1, scales.shape)).astype(np.float16)
    values = codes.astype(np.float32) * scales[:, groups] + biases[:, groups]
    return named(name, weight=in_words(codes, bits).view(np.uint32), scales=scales, biases=biases), values


def draw_e2m1(weight, random):
    codes = random.integers(0, 16, weight.shape, np.uint8)
    return in_words(codes, 4).view(np.uint8), codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def modelopt_mixed(name, weight, random):
    """NVFP4 for the MLP, FP8 for queries, and the rest plain."""
    if "q_proj" in name:
        codes = (weight * 64).astype(FP8)
        return named(name, weight=codes, weight_scale=np.float32(1 / 64)), codes.astype(np.float32) / 64
    if "mlp" not in name:
        return None
    codes, values = draw_e2m1(weight, random)
    scales = random.uniform(0, 448, (len(weight), weight.shape[1] // 16)).astype(FP8)
    overall = np.float32(random.uniform(1, 2) * weight.std() / 1000)
    stored = named(name, weight=codes, weight_scale=scales, weight_scale_2=overall, input_scale=overall)
    return stored, values * (scales.astype(np.float32) * overall).repeat(16, 1)


def fp4_experts(name, weight, random):
    """As DeepSeek stores them beside FP8: in signed bytes, with the exponents in `scale`."""
    if ".experts." not in name:
        return None
    codes, values = draw_e2m1(weight, random)
    scales = random.integers(121, 124, (len(weight), weight.shape[1] // 32), np.uint8).view(ml_dtypes.float8_e8m0fnu)
    return named(name, weight=codes.view(np.int8), scale=scales), values * scales.astype(np.float32).repeat(32, 1)
