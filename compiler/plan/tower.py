"""The plan of an image tower: its `[image]` table, ordinary layers, and blocks for what goes in and what comes out."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tomlm.compiler.plan.base import Node, Positive, Size
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.tower import ImageStep, PatchLayout, Preprocessing

MAX_STEPS = 16
MAX_PATCHES = 2**18


def _for_each_colour(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value] * 3


LayerNumber = Annotated[int, Field(ge=0)]


class ImageSettings(Node):
    """How a picture becomes patches, and how patches become rows. docs/reference/towers.md describes each key."""

    steps: Annotated[tuple[ImageStep, ...], Field(max_length=MAX_STEPS)] = ()
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    marker: Annotated[str, Field(min_length=1)]
    token: Annotated[str, Field(min_length=1)]
    text: str
    let: dict[str, str] = Field(default_factory=dict)

    scale: Positive = 1 / 255
    mean: Annotated[tuple[float, float, float], BeforeValidator(_for_each_colour)] = (0, 0, 0)
    std: Annotated[tuple[Positive, Positive, Positive], BeforeValidator(_for_each_colour)] = (1, 1, 1)

    patch: Size
    merge: Size = 1
    max_rows: Size
    min_rows: Size | None = None
    class_tokens: Annotated[int, Field(ge=0, le=64)] = 0
    window: Size | None = None
    windowed_layers: tuple[LayerNumber, ...] = ()
    sources: tuple[LayerNumber, ...] | None = None
    taps: tuple[LayerNumber, ...] = ()

    @property
    def layout(self) -> PatchLayout:
        return PatchLayout(patch=self.patch, merge=self.merge, window=self.window)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.max_rows * self.merge**2 > MAX_PATCHES:
            raise ValueError(f"a tile may have {MAX_PATCHES:,} patches at most. Lower max_rows.")
        if self.windowed_layers and (self.window is None or self.class_tokens):
            raise ValueError("windowed_layers needs a window, and no class_tokens.")
        if list(self.taps) != sorted(set(self.taps)):
            raise ValueError("taps must list distinct layers, in rising order.")
        return self


class TowerPlan(Node):
    """Everything that a tower's program, and the preparing of its pictures, depend on."""

    format: Literal[1] = 1
    image: ImageSettings
    constants: dict[str, Any]
    """The values from the config that the formulas of `image` read."""
    body: Plan
    """The layers. Of its `model`, only `hidden` and `layers` matter."""
    patches: Graph
    projector: Graph
    taps: tuple[Graph, ...] = ()

    @property
    def preprocessing(self) -> Preprocessing:
        shared = {name: getattr(self.image, name) for name in ("steps", "resample", "marker", "token", "text")}
        return Preprocessing(**shared, formulas=self.image.let, constants=self.constants)
