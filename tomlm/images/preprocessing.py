"""Follow a tower's steps, from a picture to its tiles and the text that stands for them."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from tomlm.core.contract.tower import ImageStep, Preprocessing, TowerInfo
from tomlm.core.errors import TomlmError
from tomlm.core.expressions import Evaluator, ExpressionError, parse
from tomlm.images.reading import MAX_PIXELS

MAX_TILES = 1024

Pixels = UInt8[np.ndarray, "height width 3"]


@dataclasses.dataclass(frozen=True)
class PreparedImage:
    tiles: list[Pixels]
    grids: list[tuple[int, int]]
    """How many rows and columns of placeholders each tile has."""
    text: str
    digest: bytes

    @property
    def placeholders(self) -> int:
        return sum(rows * cols for rows, cols in self.grids)


def prepare_image(image: Image.Image, tower: TowerInfo) -> PreparedImage:
    recipe = tower.preprocessing
    tiles, cuts = [image], (0, 0)
    for step in recipe.steps:
        sizes = [_size(step, recipe, tile) for tile in tiles]
        if sum(height * width for height, width in sizes) > MAX_PIXELS:
            raise _unusable(image, f"it would be resized to over {MAX_PIXELS:,} pixels")
        if step.type == "tile":
            cuts = _cuts(tiles[0], *sizes[0])
            if len(tiles) * cuts[0] * cuts[1] > MAX_TILES:
                raise _unusable(image, f"it would be cut into over {MAX_TILES:,} tiles")
        tiles = [each for tile, size in zip(tiles, sizes, strict=True) for each in _apply(step, recipe, tile, *size)]

    grids = [_grid(image, tile, tower) for tile in tiles]
    cell = tower.layout.cell
    pixels = [np.asarray(tile)[: rows * cell, : cols * cell] for tile, (rows, cols) in zip(tiles, grids, strict=True)]
    digest = hashlib.sha256(repr(grids).encode())
    for each in pixels:
        digest.update(each.tobytes())
    sizes_for_text = dict(zip(("rows", "cols", "tile_rows", "tile_cols"), (*grids[0], *cuts), strict=True))
    pieces = _evaluate(recipe.text, recipe, height=image.height, width=image.width, **sizes_for_text)
    return PreparedImage(pixels, grids, "".join(_flattened(pieces)), digest.digest())


def _apply(step: ImageStep, recipe: Preprocessing, tile: Image.Image, height: int, width: int) -> list[Image.Image]:
    if step.type == "resize":
        return [tile.resize((width, height), Image.Resampling(recipe.resample))]
    if step.type == "crop":
        left, top = (tile.width - width) // 2, (tile.height - height) // 2
        return [tile.crop((left, top, left + width, top + height))]
    if step.type == "pad":
        padded = Image.new("RGB", (width, height), step.fill)
        padded.paste(tile, ((width - tile.width) // 2, (height - tile.height) // 2))
        return [padded]
    if _cuts(tile, height, width) == (0, 0):
        return [tile]
    corners = itertools.product(range(0, tile.height, height), range(0, tile.width, width))
    pieces = [tile.crop((x, y, min(x + width, tile.width), min(y + height, tile.height))) for y, x in corners]
    return {"none": pieces, "first": [tile, *pieces], "last": [*pieces, tile]}[step.whole]


def _cuts(tile: Image.Image, height: int, width: int) -> tuple[int, int]:
    """How many rows and columns of pieces of this size a tile is cut into. Both are 0 if it fits in one."""
    cuts = -(-tile.height // height), -(-tile.width // width)
    return (0, 0) if cuts == (1, 1) else cuts


def _size(step: ImageStep, recipe: Preprocessing, tile: Image.Image) -> tuple[int, int]:
    match size := _evaluate(step.size, recipe, height=tile.height, width=tile.width):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise _unusable(tile, f"the tower's {step.type} step gives it the size {size!r:.60}")


def _grid(image: Image.Image, tile: Image.Image, tower: TowerInfo) -> tuple[int, int]:
    """A tile's rows and columns of cells. Pixels past the last whole patch are left out, as by a convolution."""
    layout = tower.layout
    rows, cols = tile.height // layout.cell, tile.width // layout.cell
    if not rows * cols or max(tile.height % layout.cell, tile.width % layout.cell) >= layout.patch:
        raise _unusable(image, f"the tower takes only sides that are multiples of {layout.cell} pixels")
    if rows * cols > tower.max_rows:
        raise _unusable(image, f"it would take {rows * cols:,} tokens, and the tower gives {tower.max_rows:,} at most")
    return rows, cols


def _evaluate(formula: str, recipe: Preprocessing, **sizes: int) -> Any:
    evaluate, values = Evaluator(), recipe.constants | sizes

    def lookup(name: str) -> Any:
        if name not in values:
            values[name] = evaluate(parse(recipe.formulas[name]), lookup)
        return values[name]

    try:
        return evaluate(parse(formula), lookup)
    except (ExpressionError, RecursionError) as error:
        picture = f"{sizes['width']:,} by {sizes['height']:,} pixels"
        raise TomlmError(f"The tower's [image] table fails for an image of {picture}: {error}") from None


def _flattened(pieces: Any) -> Iterator[str]:
    if isinstance(pieces, list):
        for piece in pieces:
            yield from _flattened(piece)
    else:
        yield str(pieces)


def _unusable(image: Image.Image, reason: str) -> TomlmError:
    return TomlmError(
        f"An image of {image.width:,} by {image.height:,} pixels can't be used: {reason}. Crop or resize it."
    )
