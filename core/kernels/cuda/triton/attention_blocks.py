"""The block sizes of Triton's paged attention, which follow from the layer's shape and the card's shared memory."""

import dataclasses

from tomlm.core.kernels.machine import Card
from tomlm.core.kernels.operands import AttentionShape

BFLOAT16_BYTES = 2
SMALLEST = 16
"""No side of a matrix that tensor cores multiply is shorter."""


@dataclasses.dataclass(frozen=True)
class AttentionBlocks:
    """How much one program of the kernel takes at a time. The sides of Triton's blocks are powers of two."""

    fold: int
    """A program takes this many of the query heads that share a key head, so that it reads their keys once."""
    folds: int
    """This many programs share out the query heads of one key head."""
    rows: int
    """A full tile has this many rows, each of which is one head of one token."""
    fewest_rows: int
    """A tile with few tokens is computed in this many rows."""
    keys: int
    """A step of the loop takes this many keys, all from one page."""
    front: int
    back: int
    """A head is multiplied in two parts, so that 576 is 512 + 64 and not 1,024. With one part, `back` is zero."""
    values: int
    """The columns of a block of values."""
    warps: int
    stages: int

    @property
    def tokens(self) -> int:
        """The tokens in a full tile."""
        return self.rows // self.fold

    @classmethod
    def choose(cls, shape: AttentionShape, card: Card, decoding: bool) -> "AttentionBlocks":
        group = shape.heads // shape.kv_heads
        folds = -(-group // SMALLEST)
        values = block_side(shape.value_dim)
        front, back = _cut_head(shape)
        rows, warps = (SMALLEST, 4) if decoding else _prefill_rows_and_warps(card, front + back, values)

        # A block is at most a page. Widening 8-bit codes takes registers, of which a full tile has none to spare.
        entry_bytes = BFLOAT16_BYTES * (front + back + (0 if shape.latent else values))
        keys = 32 if entry_bytes > 512 or (shape.cache_dtype == "int8" and rows > SMALLEST) else 64

        # Shared memory holds the queries, the softmax weights of a short tile on their way between warps, and a buffer
        # of keys and values for each stage of the pipeline but the last. Codes and their widened copy take no more.
        short_rows = rows if rows <= 32 else SMALLEST
        room = card.shared_bytes_per_block - BFLOAT16_BYTES * (rows * (front + back) + short_rows * keys)
        return cls(
            fold=-(-group // folds),
            folds=folds,
            rows=rows,
            fewest_rows=SMALLEST,
            keys=keys,
            front=front,
            back=back,
            values=values,
            warps=warps,
            stages=3 if 2 * keys * entry_bytes <= room else 2,
        )


def block_side(size: int) -> int:
    """Rounds a size up to one that a block's side can have."""
    return max(1 << (size - 1).bit_length(), SMALLEST)


def _prefill_rows_and_warps(card: Card, key_columns: int, value_columns: int) -> tuple[int, int]:
    """Picks the tallest tile whose results stay in registers."""
    # Tensor cores of these generations read shared memory directly, which leaves more registers for results.
    widest_values = 256 if card.capability[0] in (9, 10) else 128
    if value_columns <= widest_values and key_columns <= 256:
        return 128, 8
    if value_columns <= 256 and key_columns < 512:
        return 32, 4
    return SMALLEST, 4


def _cut_head(shape: AttentionShape) -> tuple[int, int]:
    """Returns the sides of a head's front and back. It has a back where that saves padding.

    A latent head is cut where its values end, so that the front of a key serves as its value too.
    """
    whole = block_side(shape.key_dim)
    if shape.latent:
        front = block_side(shape.value_dim)
    elif whole > SMALLEST and block_side(shape.key_dim - whole // 2) < whole // 2:
        front = whole // 2
    else:
        front = whole
    back = block_side(shape.key_dim - front) if shape.key_dim > front else 0
    return front, back
