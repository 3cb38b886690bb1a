"""The block sizes of Triton's paged attention, which follow from the layer's shape and the card's shared memory."""

import dataclasses

from tomlm.core.kernels.cuda.targets import Card
from tomlm.core.kernels.operands import AttentionShape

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
    front: int
    back: int
    """A head is multiplied in two parts, so that 576 is 512 + 64 and not 1,024. With one part, `back` is zero."""
    values: int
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
        key_bytes = 2 * (front + back + (0 if shape.latent else values))

        # Results must fit in registers. Hopper and its data-centre successor keep no keys there, and so have more room.
        widest_values = 256 if card.capability[0] in (9, 10) else 128
        if decoding or values > 256 or front > 256:
            rows, warps = SMALLEST, 4
        elif values > widest_values or front + back > 256:
            rows, warps = 32, 4
        else:
            rows, warps = 128, 8
        keys = 64 if key_bytes <= 512 else 32

        # Shared memory holds the queries, the softmax weights on their way between warps, and a buffer of keys and
        # values for each stage of the pipeline but the last.
        weights = 2 * keys * (rows if rows <= 32 else SMALLEST)
        room = card.shared_bytes_per_block - 2 * rows * (front + back) - weights
        stages = 3 if 2 * keys * key_bytes <= room else 2
        return cls(-(-group // folds), folds, rows, SMALLEST, keys, front, back, values, warps, stages)


def block_side(size: int) -> int:
    """Rounds a size up to one that a block's side can have."""
    return max(1 << (size - 1).bit_length(), SMALLEST)


def _cut_head(shape: AttentionShape) -> tuple[int, int]:
    """A latent head is cut where its values end, so that the front of a key serves as its value too."""
    whole = block_side(shape.key_dim)
    if shape.latent:
        front = block_side(shape.value_dim)
    elif whole > SMALLEST and block_side(shape.key_dim - whole // 2) < whole // 2:
        front = whole // 2
    else:
        front = whole
    return front, block_side(shape.key_dim - front) if shape.key_dim > front else 0
