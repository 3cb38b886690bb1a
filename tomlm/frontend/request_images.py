"""A request's images on their way to the engine: read, written into its text, and placed on its tokens."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.tower import IMAGE_PREFILL, TowerInfo
from tomlm.core.errors import TomlmError
from tomlm.frontend.context import ImagesTooLongError, LongTextError
from tomlm.images.preprocessing import PreparedImage, prepare_image
from tomlm.images.reading import read_data_url, read_image
from tomlm.runtime.prompt_images import PromptImages, Tile
from tomlm.text.tokenizer import Tokenizer

MAX_IMAGES = 64


@dataclasses.dataclass(frozen=True)
class RequestImages:
    """The images of one request, in its order, read and cut into tiles."""

    images: list[PreparedImage]
    tower: TowerInfo

    @classmethod
    def read(cls, parts: Sequence[Mapping[str, Any]], tower: TowerInfo, context: int) -> "RequestImages":
        if len(parts) > MAX_IMAGES:
            raise TomlmError(f"The request has {len(parts):,} images, and the limit is {MAX_IMAGES}. Send fewer.")
        images, placeholders = [], 0
        for part in parts:
            images.append(prepare_image(_picture(part), tower))
            placeholders += images[-1].placeholders
            if placeholders > 2 * context:  # The rest are not read, so that the context bounds time and memory.
                raise ImagesTooLongError(LongTextError(placeholders * len(parts) // len(images), context))
        return cls(images, tower)

    def written_into(self, text: str) -> str:
        """The text, with each image's own text in the place of the marker that the template wrote for it."""
        marker = self.tower.preprocessing.marker
        first, *between = text.split(marker)
        if len(between) > len(self.images):
            raise TomlmError(f"The messages' text holds {marker}, which stands for an image. Remove it.")
        if len(between) < len(self.images):
            raise TomlmError(
                f"The chat template writes {marker} for only {len(between)} of the {len(self.images)} images. "
                "Put them in the user's messages, and use a template that shows images."
            )
        return first + "".join(image.text + after for image, after in zip(self.images, between, strict=True))

    def placed_in(self, ids: Sequence[int], tokenizer: Tokenizer, manifest: Manifest) -> PromptImages:
        """Give each tile its placeholders among the prompt's tokens."""
        token = self.tower.preprocessing.token
        token_id = tokenizer.token_id(token)
        if token_id is None:
            raise TomlmError(f"The tokenizer has no token {token}, which stands for an image. Use the model's own.")
        slots, needed = np.flatnonzero(np.equal(ids, token_id)), sum(image.placeholders for image in self.images)
        if len(slots) != needed:
            raise TomlmError(
                f"The prompt holds {token} {len(slots):,} times, and its images fill {needed:,}. "
                "Remove it from the messages' text. If it is not there, the processor's files do not fit the model."
            )
        ports = manifest.programs[IMAGE_PREFILL].inputs
        return PromptImages(tuple(self._tiles(iter(slots))), "grid_positions" in ports, "last_visible" in ports)

    def _tiles(self, slots: Iterator[int]) -> Iterator[Tile]:
        for image in self.images:
            for index, (pixels, (rows, cols)) in enumerate(zip(image.tiles, image.grids, strict=True)):
                own = np.fromiter(itertools.islice(slots, rows * cols), np.int64).reshape(rows, cols)
                yield Tile(pixels, image.digest + index.to_bytes(4), own)


def _picture(part: Mapping[str, Any]) -> Any:
    """Read the image in a content part. A URL may come from an untrusted client, so it is never taken for a path."""
    match part:
        case {"url": str(url)} | {"image_url": {"url": str(url)} | str(url)}:
            return read_data_url(url)
        case {"image": source} | {"path": source}:
            return read_image(source)
    raise TomlmError('An image part holds no image. Write it as {"type": "image", "image": PATH}.')
