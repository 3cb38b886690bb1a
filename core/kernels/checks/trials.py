"""Awkward inputs on which a GPU kernel must agree with its XLA twin."""

import abc
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tomlm.core.formats.encodings import Encoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.registry import Verdict

BFLOAT16_STEP = 2.0**-7
MOST_WEIGHTS = 2**26
"""A matrix and its twin's unpacked copy must fit in the memory that a running model leaves free."""


class KernelTrial(abc.ABC):
    @property
    @abc.abstractmethod
    def tolerance(self) -> float:
        """The most that `disagreement` may be."""

    @abc.abstractmethod
    def verdict(self, kernels: Kernels) -> Verdict:
        """Which kernel the trial reaches."""

    @abc.abstractmethod
    def run(self, kernels: Kernels) -> Array:
        """Every call draws the same inputs."""

    def subject(self, kernels: Kernels) -> str:
        return f"{self.verdict(kernels).kernel}: {self}"

    def problem(self, kernels: Kernels) -> str | None:
        error = disagreement(self, kernels)
        return None if error <= self.tolerance else f"it is off by {error:.2g}, and {self.tolerance:.2g} is allowed"


@dataclasses.dataclass(frozen=True)
class AttentionTrial(KernelTrial):
    """Ragged lengths at and around page edges, padding, and NaN in every slot that no query sees."""

    shape: AttentionShape
    decoding: bool
    longest: int = 10_000

    @classmethod
    def of(cls, shape: AttentionShape, decoding: bool) -> "AttentionTrial":
        """A layer's own shape, but with a window short enough that a key too many would show."""
        window = None if shape.window is None else min(shape.window, 150)
        return cls(dataclasses.replace(shape, window=window), decoding)

    @property
    def tolerance(self) -> float:
        # The two round their softmax weights at different scales, and a kernel may round each split's result too.
        return 2 * BFLOAT16_STEP

    def verdict(self, kernels: Kernels) -> Verdict:
        return kernels.attention_verdict(self.shape, self.decoding)

    def run(self, kernels: Kernels) -> Array:
        shape, page, random = self.shape, kernels.page_size, np.random.default_rng(0)
        if self.decoding:
            new, lengths = np.array([1, 1, 1, 1, 0]), np.array([1, page, page + 1, self.longest, 0])
        else:
            new, lengths = np.array([page + 3, 0, 1, 11, 0]), np.array([page + 3, 0, 2 * page, self.longest, 0])
        tokens = new.size if self.decoding else int(new.sum()) + 5
        pool, table = self._cache(kernels, lengths, lengths - new, random)

        @jax.jit
        def attend(queries: Array, keys: Array, values: Array, pool: tuple[Array, ...], per_head: Array) -> Array:
            batch = Batch.of(jnp.asarray(np.pad(new.cumsum(), (1, 0))), jnp.asarray(lengths), tokens, self.decoding)
            sinks = 3 * per_head if shape.sinks else None
            bias = per_head**2 / 20 if shape.alibi else None
            if shape.bias_reach is not None:
                bias = jnp.sin(per_head[:, None] * jnp.arange(2.0 * shape.bias_reach + 1)[None, :])
            new_values = None if shape.latent else values
            out, _ = kernels.attend(shape, queries, keys, new_values, pool, jnp.asarray(table), batch, sinks, bias)
            return _ignore_padding(out, batch.live)

        sharpness = 2 / (shape.scale * shape.key_dim**0.5)  # A flat softmax would hide a key too few or too many.
        out: Array = attend(
            _normal(random, tokens, shape.heads, shape.key_dim, scale=sharpness),
            _normal(random, tokens, shape.kv_heads, shape.key_dim),
            _normal(random, tokens, shape.kv_heads, shape.value_dim),
            pool,
            random.standard_normal(shape.heads, np.float32),
        )
        return out

    def _cache(
        self, kernels: Kernels, lengths: np.ndarray, cached: np.ndarray, random: np.random.Generator
    ) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """A pool in which each sequence has `cached` tokens, on shuffled pages, and its block table."""
        page = kernels.page_size
        counts = -(-lengths // page)
        free = iter(random.permutation(counts.sum()) + 1)  # Page 0 belongs to no sequence.
        # int8 has no NaN, so there the scales carry it.
        pool = tuple(
            np.full((counts.sum() + 1, *each.shape), 127 if each.dtype == np.int8 else np.nan, each.dtype)
            for each in kernels.page_shapes(self.shape)
        )
        table = np.zeros((lengths.size, counts.max()), np.int32)
        for sequence, stop in enumerate(cached):
            table[sequence, : counts[sequence]] = [next(free) for _ in range(counts[sequence])]
            seen = np.arange(int(self.shape.first_visible(jnp.asarray(stop))), stop)
            slots = table[sequence, seen // page], seen % page
            if self.shape.cache_dtype == "int8":
                codes, scales = pool
                codes[slots] = random.integers(-127, 128, codes[slots].shape)
                scales[slots] = random.uniform(0.01, 0.02, scales[slots].shape)
            else:
                pool[0][slots] = _normal(random, seen.size, *pool[0].shape[2:])
        return pool, table


@dataclasses.dataclass(frozen=True)
class MatrixTrial(KernelTrial):
    """A few rows and many, with padding; for a stack, skewed routing and an expert that must not be read."""

    shape: tuple[int, ...]
    encoding: Encoding
    group: int
    rows: tuple[int, ...] = (3, 300)

    @classmethod
    def of(cls, matrix: Matrix) -> "MatrixTrial":
        """A matrix's own widths, which decide how its work is split and how often the kernel's pipeline refills.

        A stack keeps four experts. A very large matrix loses whole tiles of outputs, and keeps its ragged edge.
        """
        outputs, inputs = matrix.shape[-2:]
        experts = (4,) if len(matrix.shape) == 3 else ()
        most_tiles = max(MOST_WEIGHTS // (math.prod(experts) * inputs * 128), 1)
        outputs = min(outputs, most_tiles * 128 + outputs % 128)
        return cls((*experts, outputs, inputs), matrix.encoding, matrix.group, rows=(8, 30, 300))

    @property
    def tolerance(self) -> float:
        # Both round their operands alike, so only the order of the sums differs. A stack's result is then rounded.
        return BFLOAT16_STEP if len(self.shape) == 3 else 2e-4

    def verdict(self, kernels: Kernels) -> Verdict:
        return kernels.linear_verdict(Matrix.abstract(self.shape, kernels.dtype, self.encoding, self.group))

    def run(self, kernels: Kernels) -> Array:
        random = np.random.default_rng(0)
        matrix = jax.device_put(kernels.tile(self._draw(random)))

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
                values[1] = np.nan  # No row is routed to this expert.
        else:
            values = random.integers(0, 256, matrix.values.shape, np.uint8).view(matrix.values.dtype)
        if self.encoding == "plain":
            return Matrix.plain(values)
        low, high = (123, 128) if self.encoding == "fp4" else (0.01, 0.1)  # fp4's scales are exponents.
        scales = random.uniform(low, high, matrix.scales.shape).astype(matrix.scales.dtype)
        return dataclasses.replace(matrix, values=values, scales=scales)


Trial = AttentionTrial | MatrixTrial


def disagreement(trial: KernelTrial, kernels: Kernels) -> float:
    """The largest difference from the twin, relative to the largest value of its row. NaN if either has one."""
    ours = np.asarray(trial.run(kernels), np.float32)
    twin = np.asarray(trial.run(Kernels(kernels.platform, kernels.dtype)), np.float32)
    largest = np.maximum(np.abs(twin).max(-1, keepdims=True), 1e-6)
    return float((np.abs(ours - twin) / largest).max())


def _normal(random: np.random.Generator, *shape: int, scale: float = 1) -> np.ndarray:
    return (random.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def _ignore_padding(rows: Array, live: Array | int) -> Array:
    """Zero the padding rows, which may hold anything finite. A NaN there is kept, and fails the trial."""
    is_live = jnp.expand_dims(jnp.arange(rows.shape[0]) < live, tuple(range(1, rows.ndim)))
    return jnp.where(is_live | ~jnp.isfinite(rows), rows, 0)
