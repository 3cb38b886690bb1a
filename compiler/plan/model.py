"""The whole plan: what surrounds the layers, and how each layer joins its branches."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from tomlm.compiler.plan.attention import Attention, GroupedAttention, Kv, LatentAttention
from tomlm.compiler.plan.base import NORMED, Node, Norm, NormSlot, Positive, Size
from tomlm.compiler.plan.ffn import Ffn, Moe, Side
from tomlm.compiler.plan.position import Learned, LongScaling, NoPosition, Position, Rope, Sinusoidal
from tomlm.compiler.plan.recurrent import Recurrent

MAX_LAYERS = 1024
BranchName = Literal["attention", "recurrent", "ffn", "moe", "side"]
BRANCHES: tuple[BranchName, ...] = get_args(BranchName)


class SideInput(Node):
    """An extra input for each layer: a second embedding plus a normed projection of the first, both cut by layer."""

    width: Size
    """Of one layer's slice."""
    table_scale: float = 1.0
    """Multiplies the second embedding."""
    projection_scale: float = 1.0
    """Multiplies the projection, before its norm."""
    norm: NormSlot = NORMED
    """The norm on each slice of the projection."""
    scale: float = 1.0
    """Multiplies the sum."""


class Model(Node):
    """The sizes, the embedding and the head."""

    vocab: Size
    """Rows of the embedding and of the head."""
    hidden: Size
    """The width of the residual stream."""
    layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """How many."""
    context: Size
    """The longest sequence that the model was made for."""
    embedding_width: Size | None = None
    """If it is not `hidden`, maps lead from the embedding and to the head."""
    embedding_scale: float = 1.0
    """Multiplies the embedding."""
    embedding_norm: NormSlot = None
    """A norm on the embedding, after positions are added."""
    side_input: SideInput | None = None
    """What `side` branches read."""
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


def _split_block(block: Any) -> Any:
    return [name.strip() for name in block.split("+")] if isinstance(block, str) else block


Block = Annotated[tuple[BranchName, ...], BeforeValidator(_split_block, json_schema_input_type=str)]


class Wiring(Node):
    """How a layer joins its branches."""

    blocks: Annotated[tuple[Block, ...], Field(min_length=1)] = (("attention",), ("ffn",))
    """Branches in order, each added to the residual. Those joined by `+` read the same residual and are summed."""
    sum_norm: NormSlot = None
    """A norm on the sum of branches joined by `+`."""
    gain: bool = False
    """The layer's result is multiplied by a learned scalar."""

    @property
    def branches(self) -> list[BranchName]:
        return [name for block in self.blocks for name in block]

    @model_validator(mode="after")
    def _branches_are_distinct(self) -> Self:
        if len(set(self.branches)) < len(self.branches) or not all(self.blocks):
            raise ValueError("each block needs a branch, and a layer may use each branch once.")
        return self


class LayerPlan(Node):
    """One layer. Only the branches that its wiring names are present."""

    layer: Wiring = Wiring()
    position: Position = NoPosition()
    kv: Kv = Kv()
    attention: Attention | None = None
    recurrent: Recurrent | None = None
    ffn: Ffn | None = None
    moe: Moe | None = None
    side: Side | None = None

    @property
    def rotation(self) -> tuple[Rope, int] | None:
        """The rotation, and the width of the vectors that it is applied to."""
        if self.attention is None or not isinstance(self.position, Rope):
            return None
        is_latent = isinstance(self.attention, LatentAttention)
        return self.position, getattr(self.attention, "rotary_dim" if is_latent else "head_dim")

    @property
    def kv_from(self) -> int | None:
        return self.attention.kv_from if isinstance(self.attention, GroupedAttention) else None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        for name in BRANCHES:
            if (name in self.layer.branches) != (getattr(self, name) is not None):
                raise ValueError(f"layer.blocks names '{name}', so the spec needs a [{name}] table.")
        if self.rotation is not None:
            rope, head_dim = self.rotation
            width = rope.rotated(head_dim)
            if width % 2 or not 0 < width <= head_dim:
                raise ValueError(f"position rotates {width} elements, which must be even and at most {head_dim}.")
            long = rope.scaling
            if isinstance(long, LongScaling) and not len(long.short_factor) == len(long.long_factor) == width // 2:
                raise ValueError(f"short_factor and long_factor each need {width // 2} entries, one for each pair.")
        return self


class Tables(LayerPlan):
    """Every table of settings that a spec may hold."""

    model: Model
    norm: Norm = Norm()


class Plan(Node):
    format: Literal[1] = 1
    model: Model
    layers: tuple[LayerPlan, ...]

    @property
    def added_position(self) -> Learned | Sinusoidal | None:
        return next((each.position for each in self.layers if isinstance(each.position, Learned | Sinusoidal)), None)

    @property
    def rope_thresholds(self) -> set[int]:
        """The lengths past which a sequence changes to other frequencies."""
        scalings = [layer.rotation[0].scaling for layer in self.layers if layer.rotation]
        return {each.original_max_position_embeddings for each in scalings if isinstance(each, LongScaling)}

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        if len(self.layers) != self.model.layers:
            raise ValueError(f"model.layers is {self.model.layers}, but there are {len(self.layers)}.")
        if len(self.rope_thresholds) > 1:
            raise ValueError("all longrope layers must share one original_max_position_embeddings.")
        for index, layer in enumerate(self.layers):
            if layer.attention and self.added_position not in (None, layer.position):
                raise ValueError("positions that are added to the embedding cannot differ by layer.")
            if layer.side and not self.model.side_input:
                raise ValueError("a side branch needs [model.side_input].")
            if layer.kv_from is not None and (
                layer.kv_from >= index or _cached(self.layers[layer.kv_from]) != (None, *_cached(layer)[1:])
            ):
                raise ValueError(
                    f"layer {index} reads the keys of layer {layer.kv_from}, which must come earlier, make its own, "
                    "and have the same KV heads, widths and window."
                )
        return self


def _cached(layer: LayerPlan) -> tuple[object, ...]:
    if not isinstance(own := layer.attention, GroupedAttention):
        return ()
    return own.kv_from, own.key_heads, own.head_dim, own.value_dim or own.head_dim, own.window, own.window_type
