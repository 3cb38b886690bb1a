"""Small, awkward inputs on which a kernel must agree with its XLA twin."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tomlm.core.formats.matrix import Encoding, Matrix
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.registry import Verdict

BFLOAT16_STEP = 2.0**-7


@dataclasses.dataclass(frozen=True)
class AttentionTrial:
    """Ragged lengths at and around page edges, padding, and NaN in every slot that no query sees."""

    shape: AttentionShape
    decoding: bool
    longest: int = 10_000

    @classmethod
    def of(cls, shape: AttentionShape, decoding: bool) -> "AttentionTrial":
        return cls(dataclasses.replace(shape, window=shape.window and min(shape.window, 150)), decoding)

    def verdict(self, kernels: Kernels) -> Verdict:
        return kernels.attention_verdict(self.shape, self.decoding)

    @property
    def tolerance(self) -> float:
        """The two round their softmax weights at different scales, and the kernel rounds each split's result too."""
        return 2 * BFLOAT16_STEP

    def run(self, kernels: Kernels) -> Array:
        shape, page, random = self.shape, kernels.page_size, np.random.default_rng(0)
        if self.decoding:
            new, lengths = np.array([1, 1, 1, 1, 0]), np.array([1, page, page + 1, self.longest, 0])
        else:
            new, lengths = np.array([page + 3, 0, 1, 11, 0]), np.array([page + 3, 0, 2 * page, self.longest, 0])
        tokens = new.size if self.decoding else int(new.sum()) + 5

        (entry,) = kernels.page_shapes(shape)
        pages = -(-lengths // page)
        free = iter(random.permutation(pages.sum()) + 1)
        entries = np.full((pages.sum() + 1, *entry.shape), np.nan, entry.dtype)
        table = np.zeros((new.size, pages.max()), np.int32)
        for sequence, cached in enumerate(lengths - new):
            table[sequence, : pages[sequence]] = [next(free) for _ in range(pages[sequence])]
            seen = np.arange(int(shape.first_visible(jnp.asarray(cached))), cached)
            entries[table[sequence, seen // page], seen % page] = _normal(random, seen.size, *entry.shape[1:])

        @jax.jit
        def attend(queries: Array, keys: Array, values: Array, entries: Array, per_head: Array) -> Array:
            batch = Batch.of(jnp.asarray(np.pad(new.cumsum(), (1, 0))), jnp.asarray(lengths), tokens, self.decoding)
            sinks, slopes = 3 * per_head if shape.sinks else None, per_head**2 / 20 if shape.alibi else None
            new_values = None if shape.latent else values
            out, _ = kernels.attend(
                shape, queries, keys, new_values, (entries,), jnp.asarray(table), batch, sinks, slopes
            )
            return _ignore_padding(out, batch.live)

        sharpness = 2 / (shape.scale * shape.key_dim**0.5)  # A flat softmax would hide a key too few or too many.
        out: Array = attend(
            _normal(random, tokens, shape.heads, shape.key_dim, scale=sharpness),
            _normal(random, tokens, shape.kv_heads, shape.key_dim),
            _normal(random, tokens, shape.kv_heads, shape.value_dim),
            entries,
            random.standard_normal(shape.heads, np.float32),
        )
        return out


@dataclasses.dataclass(frozen=True)
class MatrixTrial:
    """A few rows and many, with padding; for a stack, skewed routing and an expert that must not be read."""

    shape: tuple[int, ...]
    encoding: Encoding
    group: int
    rows: tuple[int, ...] = (3, 300)

    @classmethod
    def of(cls, matrix: Matrix) -> "MatrixTrial":
        *experts, outputs, inputs = matrix.shape
        return cls((*(4 for _ in experts), min(outputs, 256 + outputs % 128), inputs), matrix.encoding, matrix.group)

    def verdict(self, kernels: Kernels) -> Verdict:
        return kernels.linear_verdict(Matrix.abstract(self.shape, kernels.dtype, self.encoding, self.group))

    @property
    def tolerance(self) -> float:
        """Both round their operands alike, so only the order of the sums differs. A stack's result is then rounded."""
        return BFLOAT16_STEP if len(self.shape) == 3 else 2e-4

    def run(self, kernels: Kernels) -> Array:
        random = np.random.default_rng(0)
        matrix = kernels.tile(self._draw(random))

        @jax.jit
        def multiply(x: Array, matrix: Matrix) -> Array:
            live = x.shape[0] - 1
            if len(self.shape) == 2:
                return _ignore_padding(kernels.linear(x, matrix, jnp.asarray(live)), live)
            sizes = jnp.array([1, 0, live - 1 - live // 8, live // 8])
            return kernels.grouped_linear(x, matrix, sizes)[:live]

        inputs = [_normal(random, rows, self.shape[-1]) for rows in self.rows]
        return jnp.concatenate([multiply(x, matrix) for x in inputs])

    def _draw(self, random: np.random.Generator) -> Matrix:
        matrix = Matrix.abstract(self.shape, jnp.bfloat16, self.encoding, self.group)
        if self.encoding in ("plain", "fp8"):
            values = _normal(random, *self.shape).astype(matrix.values.dtype)
            if len(self.shape) == 3:
                values[1] = np.nan
        else:
            values = random.integers(0, 256, matrix.values.shape, np.uint8).view(matrix.values.dtype)
        if self.encoding == "plain":
            return Matrix.plain(values)
        low, high = (123, 128) if self.encoding == "fp4" else (0.01, 0.1)
        scales = random.uniform(low, high, matrix.scales.shape).astype(matrix.scales.dtype)
        return dataclasses.replace(matrix, values=values, scales=scales)


Trial = AttentionTrial | MatrixTrial


def disagreement(trial: Trial, kernels: Kernels) -> float:
    """The largest difference from the twin, relative to the largest value of its row. NaN if either has one."""
    ours, twins = (
        np.asarray(trial.run(each), np.float32) for each in (kernels, Kernels(kernels.platform, kernels.dtype))
    )
    return float((np.abs(ours - twins) / np.maximum(np.abs(twins).max(-1, keepdims=True), 1e-6)).max())


@functools.cache
def failure(trial: Trial, kernels: Kernels) -> str | None:
    """What went wrong on JAX's default device, if anything did."""
    try:
        error = disagreement(trial, kernels)
    except Exception as problem:  # Mosaic, ptxas and the driver each raise their own.
        return f"{type(problem).__name__}: {problem}"
    return None if error <= trial.tolerance else f"it is off by {error:.2g}, and {trial.tolerance:.2g} is allowed"


def _normal(random: np.random.Generator, *shape: int, scale: float = 1) -> np.ndarray:
    return (random.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def _ignore_padding(rows: Array, live: Array | int) -> Array:
    """Padding may be anything finite."""
    is_live = jnp.expand_dims(jnp.arange(rows.shape[0]) < live, tuple(range(1, rows.ndim)))
    return jnp.where(is_live | ~jnp.isfinite(rows), rows, 0)
