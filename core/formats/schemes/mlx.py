"""MLX's packed matrices, and the two ways in which it regroups a model's tensors."""

import dataclasses
import re

import jax.numpy as jnp
import numpy as np

from tomlm.core.formats.affine import Affine
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.schemes.floats import NVFP4
from tomlm.core.formats.schemes.scheme import (
    PLAIN,
    Form,
    Headers,
    Scheme,
    Stored,
    as_scales,
    companion,
    expect,
    float_name,
    module_of,
)
from tomlm.core.formats.stores import Store

MODE_BITS = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "nvfp4": (4,), "mxfp8": (8,)}
FLOAT_ENCODINGS: dict[str, NamedEncoding | Affine] = {"mxfp4": "fp4", "nvfp4": NVFP4, "mxfp8": "fp8"}
KEY_MAPS, VALUE_MAPS, JOINED_MAPS = ".embed_q.weight", ".unembed_out.weight", ".kv_b_proj.weight"
"""Latent attention's map up from the latent is stored as two stacks, with a matrix for each head."""
EXPERT_STACK = re.compile(r"(.*)\.switch_mlp\.(\w+)(\.weight)")
NUMBERED_MAPS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


@dataclasses.dataclass(frozen=True)
class MlxScheme(Scheme):
    """`weight` holds codes end to end in words, beside `scales`. The affine mode has `biases` too."""

    packs_tables = True

    bits: int
    group: int
    mode: str = "affine"

    def find(self, name: str, headers: Headers) -> Stored | None:
        if headers[name].dtype != np.uint32 or len(headers[name].shape) < 2:
            return None
        *rows, words = headers[name].shape
        inputs, module = words * 32 // self.bits, module_of(name)
        shape, grid = (*rows, inputs), (*rows, inputs // self.group)
        scales, biases = companion(name, headers, f"{module}.scales"), f"{module}.biases"
        expect(name, headers, (*rows, grid[-1] * self.group * self.bits // 32))
        encoding, group = self.usual_form(inputs, is_expert=False)
        if self.mode == "affine":
            encoding = Affine(self.bits, float_name(scales, headers), offset="added")
            expect(scales, headers, grid)
            expect(biases, headers, grid, encoding.scale_dtype)
        else:
            expect(scales, headers, grid, "uint8")

        def repack(store: Store) -> Matrix:
            arrays = {"scales": store.read(scales)}
            if self.mode == "affine":
                arrays["offsets"] = store.read(biases)
            elif self.mode == "mxfp8":
                arrays["scales"] = as_scales(arrays["scales"])
            elif self.mode == "nvfp4":
                arrays = {"scales": arrays["scales"].view(jnp.float8_e4m3fn), "factors": np.full(rows, 0.5, np.float32)}
            return Matrix.from_packed(store.read(name), shape, encoding, group, **arrays)

        companions = (scales, biases) if self.mode == "affine" else (scales,)
        return Stored(name, shape, encoding, group, companions, repack, keeps_transposition=False)

    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        if inputs % self.group:
            return PLAIN
        if self.mode == "affine":
            return Affine(self.bits, "bfloat16", offset="added"), self.group
        return FLOAT_ENCODINGS[self.mode], self.group


def usual_names(headers: Headers) -> dict[str, str]:
    """For each tensor that MLX has regrouped, the names that specs know it by. A stack keeps `{expert}` in its name."""
    names = {}
    for name in headers:
        if name.endswith(KEY_MAPS):
            names[name.removesuffix(KEY_MAPS) + JOINED_MAPS] = name
        elif stack := EXPERT_STACK.fullmatch(name):
            block, role, ending = stack.groups()
            for each in (role, NUMBERED_MAPS.get(role, role)):
                names[f"{block}.experts.{{expert}}.{each}{ending}"] = name
    return names


def join_latent_maps(keys: Stored, values: Stored) -> Stored:
    """The one map that the two stacks came from, unpacked. Each head's keys' map is stored transposed."""
    if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
        raise ValueError(f"'{keys.name}' and '{values.name}' must each have a matrix for every head, on one latent.")
    heads, latent, key_width = keys.shape
    shape = (heads * (key_width + values.shape[1]), latent)

    def repack(store: Store) -> np.ndarray:
        stacks = [each.read(store) for each in (keys, values)]
        key_maps, value_maps = (each.to_numpy() if isinstance(each, Matrix) else each for each in stacks)
        return np.concatenate([key_maps.mT, value_maps], axis=1).reshape(shape)

    return Stored(keys.name, shape, companions=(*keys.companions, values.name, *values.companions), repack=repack)
