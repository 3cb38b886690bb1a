"""The C++ kernels, as the registry calls them. They serve every shape."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tomlm.core.formats.affine import Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.base import AttentionKernel, MatmulKernel, SamplingKernel
from tomlm.core.kernels.cpu import affine_tiling, library, tiling
from tomlm.core.kernels.cpu.affine_tiling import BlockLayout
from tomlm.core.kernels.cpu.sampler import CpuSampler
from tomlm.core.kernels.machine import Machine
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool, PositionBias
from tomlm.core.kernels.sampling import Sampler

SWIGLU_MULTIPLE = 2 * tiling.PANEL
"""Only at inner widths that this divides does the task that computes a gate also compute its partner."""


class CpuMatmul(MatmulKernel):
    """Everything is computed in float32, except that under bfloat16 most builds round a matrix's inputs.

    The table under "Activations" in docs/guides/quantization.md says how, for each build and each kind of weight.
    """

    def obstacle(self, matrix: Matrix) -> str | None:
        if isinstance(matrix.encoding, Affine):
            return BlockLayout.of(matrix).obstacle
        if matrix.encoding != "plain" and matrix.encoding not in tiling.BITS:
            return f"it cannot unpack {matrix.encoding}"
        return None

    def tile(self, matrix: Matrix) -> Matrix:
        return affine_tiling.tile(matrix) if isinstance(matrix.encoding, Affine) else tiling.tile(matrix)

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        outputs, inputs = matrix.shape
        call = _handler(self.machine, _handler_name("embed", matrix), [_floats(ids.size, inputs)])
        (rows,) = call(matrix.values, ids.astype(jnp.int32), outputs=np.int64(outputs), **_layout(matrix))
        return rows

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        return self._multiply("linear", x, matrix, live, matrix.shape[-2])

    def swiglu(self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]) -> Float[Array, "rows half"]:
        half = matrix.shape[-2] // 2
        if half % SWIGLU_MULTIPLE:
            return super().swiglu(x, matrix, live)
        return self._multiply("swiglu", x, matrix, live, half)

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        return self._multiply("linear", x, matrix, sizes, matrix.shape[-2]).astype(x.dtype)

    def _multiply(self, operation: str, x: Array, matrix: Matrix, sizes: Array, width: int) -> Array:
        """To the C++ kernel, a dense matrix is a stack of one expert that takes all the live rows."""
        call = _handler(self.machine, _handler_name(operation, matrix), [_floats(x.shape[0], width)])
        exact = self.machine.dtype == "float32"
        (product,) = call(x.astype(jnp.float32), matrix.values, sizes.astype(jnp.int32), exact=exact, **_layout(matrix))
        return product


class CpuAttention(AttentionKernel):
    """One call writes the new keys and values, and attends. src/pages.h describes the pool."""

    def page_shapes(self, shape: AttentionShape, page_size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        assert page_size == tiling.PANEL, "a page is one panel of keys"
        width = shape.key_dim if shape.latent else shape.key_dim + shape.value_dim
        # XLA:CPU rewrites the whole pool to copy a page of bfloat16, so the bits are kept as integers.
        stored = "uint16" if shape.cache_dtype == "bfloat16" else shape.cache_dtype
        entries = jax.ShapeDtypeStruct((shape.kv_heads, width * page_size), stored)
        if stored != "int8":
            return (entries,)
        scales_per_token = 1 if shape.latent else 2
        return entries, _floats(shape.kv_heads, scales_per_token * page_size)

    def attend(
        self,
        shape: AttentionShape,
        queries: Float[Array, "tokens heads key_dim"],
        keys: Float[Array, "tokens kv_heads key_dim"] | None,
        values: Float[Array, "tokens kv_heads value_dim"] | None,
        pool: Pool,
        table: Int[Array, "sequences width"],
        batch: Batch,
        sinks: Float[Array, " heads"] | None,
        position_bias: PositionBias | None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        # An empty array stands for one that is absent.
        floats = [jnp.zeros(0) if part is None else part for part in (queries, keys, values, sinks, position_bias)]
        indices = [batch.offsets, batch.lengths, table, batch.last_visible]
        operands = [*(part.astype(jnp.float32) for part in floats), *indices]
        results, in_place = [_floats(*queries.shape[:2], shape.value_dim)], {}
        if keys is not None:  # The pool follows the other operands, and comes back after the first result.
            results += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in pool]
            in_place = {len(operands) + index: 1 + index for index in range(len(pool))}
        attended, *written = _handler(self.machine, "attend_masked", results, in_place)(
            *operands,
            *pool,
            encoding=_encoding(shape.cache_dtype),
            window=np.int64(shape.window or 0),
            aligned_window=shape.aligned_window,
            latent=shape.latent,
            scale=np.float32(shape.scale),
            cap=np.float32(shape.cap or 0),
        )
        return attended.astype(queries.dtype), pool if keys is None else tuple(written)


class CpuSampling(SamplingKernel):
    def sampler(self, vocab: int, top: int) -> Sampler:
        return CpuSampler(vocab, top, self.machine.cpu_build)


def _handler(
    machine: Machine, name: str, results: list[jax.ShapeDtypeStruct], in_place: dict[int, int] | None = None
) -> Callable[..., Sequence[Array]]:
    return jax.ffi.ffi_call(library.target(name, machine.cpu_build), results, input_output_aliases=in_place)


def _handler_name(operation: str, matrix: Matrix) -> str:
    return f"affine_{operation}" if isinstance(matrix.encoding, Affine) else operation


def _layout(matrix: Matrix) -> dict[str, np.int64 | np.ndarray]:
    """The attributes that tell a handler how to read a matrix."""
    if not matrix.tiled:
        raise ValueError("the CPU kernels need a matrix that has been through their `tile`")
    if isinstance(matrix.encoding, Affine):
        return {"form": BlockLayout.of(matrix).form}
    return {"encoding": _encoding(tiling.format_of(matrix)), "group": np.int64(tiling.group_of(matrix))}


def _encoding(name: str) -> np.int64:
    return np.int64(list(tiling.BITS).index(name))


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
