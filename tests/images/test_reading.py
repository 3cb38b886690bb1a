import numpy as np
import pytest
from PIL import Image

from tests.images.support import data_url, encoded
from tomlm import TomlmError
from tomlm.authoring.pictures import draw_picture
from tomlm.images import reading
from tomlm.images.reading import read_data_url, read_image

PICTURE = draw_picture(16, 24)
GREY = PICTURE.convert("L")
HALF_CLEAR = np.dstack([np.asarray(PICTURE), np.repeat([[0] * 12 + [255] * 12], 16, axis=0)]).astype(np.uint8)
ON_WHITE = np.where(HALF_CLEAR[..., 3:] == 0, 255, HALF_CLEAR[..., :3])


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(encoded(PICTURE))
    for source in (path, str(path), path.read_bytes(), PICTURE, np.asarray(PICTURE), data_url(PICTURE)):
        assert np.array_equal(read_image(source), PICTURE)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        pytest.param(encoded(PICTURE, "WEBP", lossless=True), PICTURE, id="webp"),
        pytest.param(encoded(GREY), GREY.convert("RGB"), id="grey"),
        pytest.param(encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB"), id="16"),
        pytest.param(encoded(PICTURE.convert("CMYK"), "TIFF"), PICTURE, id="cmyk"),
        pytest.param(encoded(Image.fromarray(HALF_CLEAR)), ON_WHITE, id="alpha"),
        pytest.param(encoded(PICTURE.quantize()), PICTURE.quantize().convert("RGB"), id="palette"),
        pytest.param(encoded(Image.new("P", (2, 1)), transparency=0), np.full((1, 2, 3), 255), id="clear palette"),
    ],
)
def test_a_file_becomes_plain_rgb(file, expected):
    assert np.array_equal(read_image(file), expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_is_turned_as_its_exif_says(mode):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held upright, so the stored picture lies on its left side.
    stored = PICTURE.transpose(Image.Transpose.ROTATE_90).convert(mode)
    read = read_image(encoded(stored, "JPEG", exif=exif, quality=100, subsampling=0))
    assert np.abs(np.asarray(read, int) - np.asarray(PICTURE, int)).max() <= 6


def test_a_cameras_jpeg_with_a_second_frame_is_one_picture():
    assert read_image(encoded(PICTURE, "MPO", save_all=True, append_images=[GREY.resize((8, 8))])).size == (24, 16)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"plain text", "is not a JPEG, PNG"),
        (encoded(PICTURE)[:200], "damaged or cut short"),
        (encoded(PICTURE, "GIF", save_all=True, append_images=[GREY]), "video is not supported"),
        (encoded(GREY.convert("F"), "TIFF"), "floating-point"),
        ("absent.png", "Cannot read the image absent.png"),
        ("https://example.invalid/cat.png", "fetches nothing"),
        ("data:video/mp4;base64,AAAA", "holds video"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        (3, "not int"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_refused(source, message):
    with pytest.raises(TomlmError, match=message):
        read_image(source)


def test_a_url_is_never_taken_for_a_path(tmp_path):
    (path := tmp_path / "picture.png").write_bytes(encoded(PICTURE))
    for url in (str(path), path.as_uri()):
        with pytest.raises(TomlmError, match="must hold the image"):
            read_data_url(url)


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "100 bytes"), ("MAX_PIXELS", "100 pixels")])
def test_a_picture_past_a_limit_is_refused_before_it_is_decoded(monkeypatch, limit, message):
    monkeypatch.setattr(reading, limit, 100)
    with pytest.raises(TomlmError, match=f"limit of {message}"):
        read_image(encoded(PICTURE)[:200])
