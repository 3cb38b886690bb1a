"""The settings that hold for the whole model: a spec's `[model]` table."""

from typing import Annotated

from pydantic import Field

from tomlm.compiler.plan.base import NORMED, Node, NormSlot, Positive, Size

MAX_LAYERS = 1024


class SideInput(Node):
    """An extra input for each layer: a second embedding plus a normed projection of the first, both cut by layer."""

    width: Size
    """The width of one layer's slice."""
    table_scale: float = 1.0
    """Multiplies the second embedding."""
    projection_scale: float = 1.0
    """Multiplies the projection, before its norm."""
    norm: NormSlot = NORMED
    """The norm on each slice of the projection."""
    scale: float = 1.0
    """Multiplies the sum."""


class ModelSettings(Node):
    """The sizes, the embedding and the head."""

    vocab: Size
    """Rows of the embedding and of the head."""
    hidden: Size
    """The width of the residual stream."""
    layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """The number of layers."""
    context: Size
    """The longest sequence that the model was made for."""
    embedding_width: Size | None = None
    """The width of the embedding and of the head. If it is not `hidden`, a linear map joins each to the stream."""
    embedding_scale: float = 1.0
    """Multiplies the embedding."""
    embedding_norm: NormSlot = None
    """A norm on the embedding, after positions are added."""
    token_types: Annotated[int, Field(ge=0, le=2**16)] = 0
    """Rows of a table that is added to the embedding. The second text of a pair has type 1, and all else type 0."""
    padding_id: Annotated[int, Field(ge=0)] | None = None
    """In a model that embeds or scores, a token with this id is at position -1, and later tokens don't count it."""
    side_input: SideInput | None = None
    """What `side` branches read."""
    image_layers: Annotated[int, Field(ge=0)] = 0
    """After each of this many first layers, one more of the tower's features is added to an image's tokens."""
    enter: str | None = None
    """A block that turns the embedding into the first layer's input, which may have more axes than `hidden`."""
    leave: str | None = None
    """A block from the last layer's output to the head's input. With one, there is by default no `final_norm`."""
    logits: str | None = None
    """A block that is applied to the logits, last of all. They have the axis `vocab`."""
    placeholder_id: Annotated[int, Field(ge=0)] | None = None
    """The id that an image's tokens count as, wherever ids are looked up. By default, their own."""
    final_norm: NormSlot = NORMED
    """A norm after the last layer."""
    tied_head: bool = False
    """The head is the embedding. A stored head that differs from it is used all the same, with a warning."""
    head_bias: bool = False
    """The head has a bias."""
    logit_scale: float = 1.0
    """Multiplies the logits."""
    logit_cap: Positive | None = None
    """Scaled logits pass through `logit_cap * tanh(logit / logit_cap)`."""

    @property
    def head_width(self) -> int:
        """The width of a row of the embedding and of the head."""
        return self.embedding_width or self.hidden
