"""The plan of a whole model: its settings, and a plan for each layer."""

from typing import Literal, Self

from pydantic import model_validator

from tomlm.compiler.plan.base import Node
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.compiler.plan.output import Pooler
from tomlm.compiler.plan.position import Learned, LongScaling, Rope, Sinusoidal
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.kernels.operands import Mask


class Plan(Node):
    """Everything that the forward pass depends on. An artifact stores it as JSON, which `stored_plan` reads back."""

    format: Literal[2] = 2
    model: ModelSettings
    layers: tuple[LayerPlan, ...]
    pooler: Pooler | None = None
    """Set if the model gives a vector or scores for a whole text, and does not generate."""
    enter: Graph | None = None
    leave: Graph | None = None
    logits: Graph | None = None
    shared_weights: tuple[tuple[str, str], ...] = ()
    """Each weight that is stored in the same rows as an earlier one, and that one, which serves for both."""

    @property
    def stream_width(self) -> int:
        """How many numbers each token has between layers."""
        return self.enter.out_width if self.enter else self.model.hidden

    @property
    def added_position(self) -> Learned | Sinusoidal | None:
        """The position scheme, if it is one that is added to the embedding."""
        return next((each.position for each in self.layers if isinstance(each.position, Learned | Sinusoidal)), None)

    @property
    def rotations(self) -> list[tuple[Rope, int]]:
        """Each distinct RoPE, with the width of the vectors that it is applied to."""
        return list(dict.fromkeys(rotation for layer in self.layers for rotation in layer.rotations))

    @property
    def masks(self) -> set[Mask]:
        """The masks that its branches attend with."""
        return {branch.token_mask for layer in self.layers for branch in layer.branches.values()}

    @property
    def rope_thresholds(self) -> set[int]:
        """The lengths past which a sequence changes to other frequencies."""
        scalings = [rope.scaling for rope, _ in self.rotations]
        return {each.original_max_position_embeddings for each in scalings if isinstance(each, LongScaling)}

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        if len(self.layers) != self.model.layers:
            raise ValueError(f"model.layers is {self.model.layers}, but there are {len(self.layers)}.")
        if len(self.rope_thresholds) > 1:
            raise ValueError("all longrope layers must share one original_max_position_embeddings.")
        added_position = self.added_position
        for index, layer in enumerate(self.layers):
            if "position" in layer.tables and added_position not in (None, layer.position):
                raise ValueError("positions that are added to the embedding cannot differ by layer.")
            for name, branch in layer.branches.items():
                branch.check_in_model(self.model, [earlier.branches.get(name) for earlier in self.layers[:index]])
        return self
