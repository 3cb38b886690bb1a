"""Kernels for a CPU: calls into the C++ library in src/."""

import dataclasses
import functools
import logging
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cpu import library, tiling
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    """Everything is computed in float32, except that under bfloat16 the x86 builds round a matrix's inputs.

    Those of a quantised matrix become integers, with one scale for each 32: of 16 bits for int8 and fp4, and of 8 bits
    for int4. On the avx512bf16 build, each input of a bfloat16 matrix becomes one bfloat16, or the sum of two if it is
    over four times its row's root mean square.
    """

    name: ClassVar[str] = "cpu"
    version: ClassVar[int] = 1

    build: str = library.BEST

    def tile(self, matrix: Matrix) -> Matrix:
        return tiling.tile(matrix)

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        outputs, inputs = matrix.shape
        call = self._call("embed", [_floats(ids.size, inputs)])
        rows: Array = call(matrix.values, ids.astype(jnp.int32), outputs=np.int64(outputs), **_describe(matrix))[0]
        return rows

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        return self._multiply(x, matrix, live)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        return self._multiply(x, matrix, sizes).astype(x.dtype)

    def page_shapes(self, shape: AttentionShape) -> tuple[jax.ShapeDtypeStruct, ...]:
        width = shape.key_dim + (0 if shape.latent else shape.value_dim)
        # XLA:CPU rewrites the whole pool to copy a page of bfloat16, so the bits are kept as integers.
        stored = "uint16" if shape.cache_dtype == "bfloat16" else shape.cache_dtype
        entries = jax.ShapeDtypeStruct((shape.kv_heads, width * tiling.PANEL), stored)
        scales = _floats(shape.kv_heads, (1 if shape.latent else 2) * tiling.PANEL)
        return (entries, scales) if stored == "int8" else (entries,)

    def attend(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens kv_heads key_dim"] | None,
        values: Float[Array, "tokens kv_heads value_dim"] | None,
        pool: Pool,
        table: Int[Array, "sequences width"],
        batch: Batch,
        sinks: Float[Array, " heads"] | None = None,
        slopes: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        floats = [jnp.zeros(0) if part is None else part for part in (queries, keys, values, sinks, slopes)]
        operands = [*(part.astype(jnp.float32) for part in floats), batch.offsets, batch.lengths, table]
        written = [] if keys is None else [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in pool]
        in_place = {len(operands) + index: 1 + index for index in range(len(written))}
        out, *updated = self._call("attend", [_floats(*queries.shape[:2], shape.value_dim), *written], in_place)(
            *operands,
            *pool,
            encoding=_encoding(shape.cache_dtype),
            window=np.int64(shape.window or 0),
            aligned_window=shape.aligned_window,
            latent=shape.latent,
            scale=np.float32(shape.scale),
            cap=np.float32(shape.cap or 0),
        )
        return out.astype(queries.dtype), tuple(updated) or pool

    def explain_linear(self, matrix: Matrix) -> str:
        return f"cpu ({library.register(self.build)})"

    def explain_attention(self, shape: AttentionShape, decoding: bool) -> str:
        return f"cpu ({library.register(self.build)})"

    def _multiply(self, x: Array, matrix: Matrix, sizes: Array) -> Array:
        call = self._call("linear", [_floats(x.shape[0], matrix.shape[-2])])
        operands = x.astype(jnp.float32), matrix.values, sizes.astype(jnp.int32)
        out: Array = call(*operands, exact=self.dtype == "float32", **_describe(matrix))[0]
        return out

    def _call(self, handler: str, results: list[jax.ShapeDtypeStruct], in_place: dict[int, int] | None = None) -> Any:
        return jax.ffi.ffi_call(library.target(handler, self.build), results, input_output_aliases=in_place)


def available_kernels(dtype: Literal["float32", "bfloat16"], build: str = library.BEST) -> CpuKernels | None:
    """The C++ kernels, registered and ready, or None if this installation lacks them."""
    return CpuKernels("cpu", dtype, build) if _loads(build) else None


@functools.cache
def _loads(build: str) -> bool:
    try:
        library.register(build)
    except OSError as error:
        logger.warning(
            "The C++ kernels are missing (%s), so the CPU runs on XLA, several times slower. "
            "Install GCC or Clang, then reinstall tomlm.",
            error,
        )
        return False
    return True


def _describe(matrix: Matrix) -> dict[str, np.int64]:
    if not matrix.tiled:
        raise ValueError("the CPU kernels need a matrix that has been through their `tile`")
    return {"encoding": _encoding(tiling.format_of(matrix)), "group": np.int64(tiling.group_of(matrix))}


def _encoding(name: str) -> np.int64:
    return np.int64(list(tiling.BITS).index(name))


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
