"""Schemes whose codes are floats of 8 or 4 bits."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from tomlm.core.formats.affine import DOUBLED_E2M1, Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.schemes.scheme import (
    PLAIN,
    Form,
    Grid,
    Headers,
    Scheme,
    Stored,
    as_scales,
    companion,
    expect,
    module_of,
    present,
)
from tomlm.core.formats.stores import Store

MX_GROUP, NVFP4_GROUP = 32, 16
MXFP8_BLOCK = (1, MX_GROUP)
NVFP4 = Affine(4, "float8_e4m3fn", table=DOUBLED_E2M1, factor_dtype="float32")
"""The table is doubled, so the factors are halved."""
EXPONENTS = ("uint8", "float8_e8m0fnu")


def scale_names(name: str) -> tuple[str, ...]:
    """Where publishers put the scales of a tensor of small floats."""
    module = module_of(name)
    by_module = (f"{module}.{end}" for end in ("weight_scale", "scale", "qscale_weight"))
    is_weight = name.endswith((".weight", ".weight_packed"))
    return (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", *(by_module if is_weight else ()))


@dataclasses.dataclass(frozen=True)
class Fp8Scheme(Scheme):
    """E4M3 values, with a scale for each `block` of rows and columns, or else for the tensor or for each row."""

    block: tuple[int, int] | None = None
    scales_stacks_by_column: bool = False
    """Whether a stack of experts has a scale for each column, whatever the shape that those scales are stored in."""

    def find(self, name: str, headers: Headers) -> Stored | None:
        shape = headers[name].shape
        if headers[name].dtype != jnp.float8_e4m3fn or len(shape) < 2:
            return None
        scales = companion(name, headers, *scale_names(name))
        dtype = headers[scales].dtype
        if dtype != np.uint8 and not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"'{scales}' holds {dtype}, but scales must be floats, or exponents in bytes.")
        grid = Grid.fitting(scales, headers, shape, self._possible_blocks(shape, headers[scales].shape))

        def repack(store: Store) -> Matrix:
            return Matrix(store.read(name), grid.by_row(as_scales(store.read(scales))), shape, "fp8", grid.columns)

        # Floats are symmetric, but compressed-tensors used to save their zero points all the same.
        return Stored(name, shape, "fp8", grid.columns, (scales, *present(headers, f"{name}_zero_point")), repack)

    def _possible_blocks(self, shape: tuple[int, ...], stored_grid: tuple[int, ...]) -> list[tuple[int, int]]:
        """The declared block comes first. One checkpoint may also scale other matrices by row, or whole."""
        *stack, rows, columns = shape
        declared = [self.block] if self.block else []
        is_by_column = self.scales_stacks_by_column or stored_grid == (*stack, 1, columns)
        if stack and is_by_column and math.prod(stored_grid) > 1:
            return [(rows, 1)]
        return [*declared, (1, columns), (rows, columns)]

    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        return "fp8", min(self.block[1], inputs) if self.block else inputs


@dataclasses.dataclass(frozen=True)
class Mxfp4Scheme(Scheme):
    """Two E2M1 values to a byte, and an exponent for each 32.

    OpenAI's `NAME_blocks` has an axis for each scale's 16 bytes, and its scales are `NAME_scales`.
    """

    experts_only: bool = False

    def find(self, name: str, headers: Headers) -> Stored | None:
        stored, in_blocks = headers[name].shape, name.endswith("_blocks")
        if headers[name].dtype.name not in ("uint8", "int8") or len(stored) < 2 + in_blocks:
            return None
        shape = (*stored[:-2], 2 * stored[-2] * stored[-1]) if in_blocks else (*stored[:-1], 2 * stored[-1])
        choices = (name.removesuffix("blocks") + "scales",) if in_blocks else scale_names(name)
        scales = companion(name, headers, *choices)
        expect(scales, headers, (*shape[:-1], math.ceil(shape[-1] / MX_GROUP)), *EXPONENTS)

        def repack(store: Store) -> Matrix:
            exponents = store.read(scales).view(np.uint8)
            return Matrix.from_packed(store.read(name), shape, "fp4", MX_GROUP, scales=exponents)

        return Stored(name, shape, "fp4", MX_GROUP, (scales,), repack, keeps_transposition=False)

    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        return PLAIN if self.experts_only and not is_expert else ("fp4", MX_GROUP)


@dataclasses.dataclass(frozen=True)
class Nvfp4Scheme(Scheme):
    """Two E2M1 values to a byte, an E4M3 scale for each group, and one more for the tensor.

    ModelOpt's `weight_scale_2` multiplies the scales, and compressed-tensors' `weight_global_scale` divides them.
    """

    group: int = NVFP4_GROUP

    def find(self, name: str, headers: Headers) -> Stored | None:
        if headers[name].dtype != np.uint8 or len(headers[name].shape) < 2:
            return None
        *stack, rows, stored_columns = headers[name].shape
        shape, scales = (*stack, rows, 2 * stored_columns), companion(name, headers, *scale_names(name))
        expect(scales, headers, (*stack, rows, math.ceil(shape[-1] / self.group)), "float8_e4m3fn")
        expect(name, headers, (*stack, rows, stored_columns + -stored_columns % 4))
        divisor = f"{module_of(name)}.weight_global_scale"
        overall = companion(name, headers, f"{scales}_2", divisor)
        grid = Grid.fitting(overall, headers, shape, [(rows, shape[-1]), (1, shape[-1])])

        def repack(store: Store) -> Matrix:
            numbers = grid.by_row(store.read(overall).astype(np.float32))
            factors = 0.5 / numbers if overall == divisor else 0.5 * numbers
            return Matrix.from_packed(
                store.read(name), shape, NVFP4, self.group, scales=store.read(scales), factors=factors
            )

        return Stored(name, shape, NVFP4, self.group, (scales, overall), repack)

    def usual_form(self, inputs: int, is_expert: bool) -> Form:
        return NVFP4, self.group
