"""Read a picture in any form in which people have one, as upright 8-bit RGB. Nothing is ever fetched."""

import base64
import binascii
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tomlm.core.errors import TomlmError

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more, but would hand some of them to other programs."""

_FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP or TIFF"
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:(?P<media_type>[^,]{0,200});base64,", re.IGNORECASE)
_WHITE = (255, 255, 255, 255)


def read_image(source: Any) -> Image.Image:
    """Read a path, a data: URL, a file's bytes, a Pillow image, or an array of bytes by row, column and colour."""
    match source:
        case str() if _URL.match(source):
            return read_data_url(source)
        case str() | os.PathLike():
            return _decode(_read_file(Path(source)), str(source))
        case bytes() | bytearray():
            return _decode(bytes(source), "The image")
        case Image.Image():
            return _decode(source, "The image")
        case np.ndarray() if source.dtype == np.uint8 and source.shape[2:] in ((), (3,), (4,)) and source.ndim > 1:
            return _decode(Image.fromarray(source), "The image")
    raise TomlmError(
        f"An image is a path, a data: URL, bytes, a Pillow image or a uint8 array, not {type(source).__name__} "
        f"{source!r:.60}."
    )


def read_data_url(url: str) -> Image.Image:
    """Read a picture that is in its URL. Any other URL, and any path, is refused."""
    header = _DATA_URL.match(url)
    if header is None:
        raise TomlmError(
            f"An image's URL must hold the image, and {url!r:.60} does not: tomlm fetches nothing. "
            "Send it as data:image/png;base64,..."
        )
    if (kind := header["media_type"].partition("/")[0].lower()) in ("video", "audio"):
        raise TomlmError(f"This data: URL holds {kind}, and only text and images are supported. Send a still image.")
    try:
        data = base64.b64decode("".join(url[header.end() :].split()), validate=True)
    except (binascii.Error, ValueError):
        raise TomlmError("An image's data: URL is not valid base64. Encode the file again.") from None
    return _decode(data, "The image")


def _read_file(path: Path) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123 - Path's raises for an unknown user.
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TomlmError(f"Cannot read the image {path!s:.200}: {reason}. Check the path.") from None


def _decode(source: bytes | Image.Image, name: str) -> Image.Image:
    if isinstance(source, bytes) and len(source) > MAX_BYTES:
        raise TomlmError(f"{name} is larger than the limit of {MAX_BYTES:,} bytes. Save it smaller.")
    too_large = TomlmError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        if image.width * image.height > MAX_PIXELS:  # So far, only the header has been read.
            raise too_large
        if not image.width * image.height:
            raise TomlmError(f"{name} has no pixels. Give another.")
        # A camera's JPEG may carry a depth map or a preview as further frames.
        if isinstance(source, bytes) and getattr(image, "is_animated", False) and image.format != "MPO":
            raise TomlmError(f"{name} has several frames, and video is not supported. Give one frame as an image.")
        return _as_rgb(ImageOps.exif_transpose(image), name)
    except TomlmError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large from None
    except UnidentifiedImageError:
        raise TomlmError(f"{name} is not a {_FORMAT_NAMES} file. Convert it to one of those.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise TomlmError(f"{name} is damaged or cut short ({error}). Save it again.") from None


def _as_rgb(image: Image.Image, name: str) -> Image.Image:
    """Transparent parts become white, as in transformers' processors."""
    if image.mode == "F":
        raise TomlmError(f"{name} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        image = _with_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image.convert("RGB")


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey down. Pillow's own conversion clips it, which leaves nearly all of it white."""
    levels = np.asarray(image).astype(np.int32).clip(0, 2**16 - 1)
    if (transparent := image.info.get("transparency")) is not None:
        levels[levels == transparent] = 2**16 - 1
    return Image.fromarray(((levels + 128) // 257).astype(np.uint8))
