"""What the rest of tomlm knows about an image tower: how a picture is prepared for it, and how it is called."""

from typing import Any, Literal

from tomlm.core.contract.programs import Counts, Port, Program
from tomlm.core.contract.record import Record

TOWER = "tower"
"""The name of a tower's one program."""
IMAGE_PREFILL = "image_prefill"
"""The name of the decoder's prefill that also takes a tower's rows. Steps of text alone never run it."""


class ImageStep(Record):
    """One step of preprocessing. It is applied to each tile so far, and at first the whole picture is the one tile."""

    type: Literal["resize", "crop", "pad", "tile"]
    size: str
    """A formula that gives `[height, width]`: of the result, or of each tile."""
    fill: tuple[int, int, int] = (0, 0, 0)
    """The colour that `pad` adds."""
    whole: Literal["none", "first", "last"] = "none"
    """Where `tile` keeps the uncut picture among the tiles, if it cuts at all."""


class Preprocessing(Record):
    """How a picture becomes tiles, and the text that stands for them in a prompt."""

    steps: tuple[ImageStep, ...]
    resample: Literal[0, 1, 2, 3, 4, 5]
    """Pillow's number for the filter that resizes."""
    marker: str
    """What the chat template writes for an image."""
    token: str
    """The placeholder, whose embedding is replaced by a row of the tower's."""
    text: str
    """A formula that gives the pieces of the text which takes the marker's place."""
    formulas: dict[str, str]
    """Named formulas that the others may read."""
    constants: dict[str, Any]
    """The value of every other name that they read, but for the picture's own sizes."""


class PatchLayout(Record):
    """A tile is a grid of cells, each of which becomes one row. A cell is a square of patches."""

    patch: int
    """The side of a patch, in pixels."""
    merge: int
    """The side of a cell, in patches."""
    window: int | None
    """If some layers attend only within square windows, their side in cells."""

    @property
    def cell(self) -> int:
        """The side of a cell, in pixels."""
        return self.patch * self.merge


class TowerInfo(Record):
    """The part of a manifest that only a tower's has."""

    preprocessing: Preprocessing
    layout: PatchLayout
    buckets: tuple[Counts, ...]
    """The sizes that the program is compiled for, in rising order: patches, windows and rows."""

    @property
    def max_rows(self) -> int:
        return self.buckets[-1].rows


def tower_program(layout: PatchLayout, rows: Port) -> Program:
    """The program that reads one tile. Its tokens are patches, cell by cell, and the cells come window by window.

    | Input            | Meaning                                                             |
    |------------------|---------------------------------------------------------------------|
    | `pixels`         | Each patch, by colour, row and column                               |
    | `positions`      | Each patch's row and column                                         |
    | `grid`           | How many rows and columns of patches there are. The rest is padding |
    | `window_offsets` | Window `w` has the patches from `window_offsets[w]` up to the next  |
    """
    inputs = {
        "pixels": Port(per="token", shape=(3, layout.patch, layout.patch), dtype="uint8"),
        "positions": Port(per="token", shape=(2,)),
        "grid": Port(per="call", shape=(2,)),
    }
    if layout.window:
        inputs["window_offsets"] = Port(per="boundary")
    return Program(inputs=inputs, outputs={"rows": rows}, stateful=False)
