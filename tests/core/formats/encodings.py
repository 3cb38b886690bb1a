"""An affine encoding and its group size for each kind of published format."""

from tomlm.core.formats.affine import DOUBLED_E2M1, Affine

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IN_BLOCKS = {"scale_dtype": "int8", "factor_dtype": "float16", "block": 256}

AFFINE = {
    "Q4_1": (Affine(4, offset="added"), 32),
    "Q5_0": (Affine(5, zero=16), 32),
    "Q2_K": (Affine(2, offset="added", **IN_BLOCKS), 16),
    "Q3_K": (Affine(3, zero=4, **IN_BLOCKS), 16),
    "Q4_K": (Affine(4, offset="added", **IN_BLOCKS), 32),
    "Q6_K": (Affine(6, zero=32, **IN_BLOCKS), 16),
    "IQ4_XS": (Affine(4, table=NONLINEAR, **IN_BLOCKS), 32),
    "NVFP4": (Affine(4, "float8_e4m3fn", table=DOUBLED_E2M1, factor_dtype="float32"), 16),
    "AWQ": (Affine(4, offset="zero_point"), 128),
    "GPTQ8": (Affine(8, "float32", offset="zero_point"), 256),
    "MLX6": (Affine(6, "bfloat16", offset="added"), 64),
    "int7": (Affine(7, "bfloat16", zero=64), 768),
}
