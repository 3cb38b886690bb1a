"""The order in which the Triton matmul keeps a quantised matrix: the same bits, as 32-bit words.

A row is cut into steps of 16 words. A step is a few pieces of 32 inputs: four if a code has 4 bits, two if it has 8.
Word `w` holds inputs `2w` and `2w + 1` of every piece, one in its low half and one in its high half, with the first
piece in the lowest bits of each. One shift and one mask then leave two neighbouring codes in the two halves of a
register, which is how the tensor cores take their operands.

The values become `[*experts, steps, outputs, 16]`, so that what a block reads in a step is contiguous. The scales
become words too, `[*experts, words, outputs]`, because nothing narrower can be copied asynchronously. Zeros fill the
last step.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped, UInt32

from tomlm.core.formats.encodings import CODECS
from tomlm.core.formats.matrix import Matrix

STEP_WORDS = 16
PIECE = 2 * STEP_WORDS
CHUNK_BYTES = 1 << 18
"""How much is reordered at a time, so that the temporaries stay in cache."""


@dataclasses.dataclass(frozen=True)
class WordLayout:
    """The sizes of a quantised matrix's rows, once tiled."""

    value_dtype: np.dtype
    scale_dtype: np.dtype
    bits: int
    """The width of one code."""
    inputs: int
    group: int

    @classmethod
    def of(cls, matrix: Matrix) -> "WordLayout":
        codec = CODECS[matrix.encoding]
        bits = 8 // codec.per_value
        return cls(np.dtype(codec.value_dtype), np.dtype(codec.scale_dtype), bits, matrix.shape[-1], matrix.group)

    @property
    def pieces(self) -> int:
        """The pieces in a step."""
        return 16 // self.bits

    @property
    def depth(self) -> int:
        """The inputs in a step."""
        return self.pieces * PIECE

    @property
    def steps(self) -> int:
        return math.ceil(self.inputs / self.depth)

    @property
    def inputs_per_scale(self) -> int:
        """A row's only scale covers the padding too."""
        return self.group if self.group < self.inputs else self.steps * self.depth

    @property
    def inputs_per_scale_word(self) -> int:
        return self.inputs_per_scale * 4 // self.scale_dtype.itemsize

    @property
    def scale_words(self) -> int:
        return math.ceil(self.steps * self.depth / self.inputs_per_scale_word)

    @property
    def bytes_per_step(self) -> int:
        """What a step reads for one output. If groups cut the pieces, it reads a scale for every pair of inputs."""
        is_cut = self.inputs_per_scale % PIECE != 0
        inputs_per_read = 2 if is_cut else math.gcd(self.inputs_per_scale_word, self.depth)
        return 4 * (STEP_WORDS + self.depth // inputs_per_read)


def tile(matrix: Matrix) -> Matrix:
    """Reorders a NumPy matrix or stack, or its abstract shapes. Plain weights stay as they are."""
    if matrix.encoding == "plain":
        return matrix
    layout, (*experts, outputs, _) = WordLayout.of(matrix), matrix.shape
    value_shape = (*experts, layout.steps, outputs, STEP_WORDS)
    if isinstance(matrix.values, jax.ShapeDtypeStruct):
        return dataclasses.replace(
            matrix,
            values=jax.ShapeDtypeStruct(value_shape, np.uint32),
            scales=jax.ShapeDtypeStruct((*experts, layout.scale_words, outputs), np.uint32),
            tiled=True,
        )
    words = np.empty(value_shape, np.uint32)
    chunk = max(CHUNK_BYTES // matrix.values.shape[-1], 1)
    for expert in np.ndindex(*experts):
        for start in range(0, outputs, chunk):
            rows = slice(start, start + chunk)
            words[expert][:, rows] = _interleave(matrix.values[expert][rows], layout).swapaxes(0, 1)
    scales = _padded_bytes(matrix.scales, 4 * layout.scale_words).view(np.uint32)
    return dataclasses.replace(matrix, values=words, scales=np.ascontiguousarray(scales.swapaxes(-1, -2)), tiled=True)


def take(matrix: Matrix, ids: Int[Array, " rows"]) -> Matrix:
    """Returns rows of a tiled matrix, untiled."""
    layout = WordLayout.of(matrix)
    like = Matrix.abstract((ids.size, layout.inputs), jnp.bfloat16, matrix.encoding, matrix.group)
    words = matrix.values[:, ids].swapaxes(0, 1)
    mask = (1 << layout.bits) - 1
    pieces = [words >> (piece * layout.bits) for piece in range(layout.pieces)]
    pairs = jnp.stack([(piece & mask) | ((piece >> 16) & mask) << layout.bits for piece in pieces], axis=2)
    values = pairs.astype(f"uint{2 * layout.bits}").reshape(ids.size, -1).view(layout.value_dtype)
    scales = matrix.scales[:, ids].T.view(layout.scale_dtype)
    return dataclasses.replace(like, values=values[:, : like.values.shape[1]], scales=scales[:, : like.scales.shape[1]])


def _interleave(values: Shaped[np.ndarray, "rows stored"], layout: WordLayout) -> UInt32[np.ndarray, "rows steps 16"]:
    """Moves each stored pair of neighbouring codes to its piece's place in the two halves of a word."""
    pairs = _padded_bytes(values, 4 * STEP_WORDS * layout.steps).view(f"uint{2 * layout.bits}")
    pairs = pairs.reshape(len(values), layout.steps, layout.pieces, STEP_WORDS)
    low_code_of_each_half = ((1 << layout.bits) - 1) * 0x00010001
    words = np.zeros((len(values), layout.steps, STEP_WORDS), np.uint32)
    for piece in range(layout.pieces):
        pair = pairs[:, :, piece].astype(np.uint32)
        in_halves = (pair | pair << (16 - layout.bits)) & low_code_of_each_half
        words |= in_halves << (piece * layout.bits)
    return words


def _padded_bytes(rows: np.ndarray, width: int) -> np.ndarray:
    own = np.ascontiguousarray(rows).view(np.uint8)
    padded = np.zeros((*own.shape[:-1], width), np.uint8)
    padded[..., : own.shape[-1]] = own
    return padded
