"""Reading an image's file."""

import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
from seeing import file_of, picture

from moezoo.text import images
from moezoo.text.images import decoded

RED, WHITE = (255, 0, 0), (255, 255, 255)


def claiming(width, height):
    """A PNG whose header says so."""
    data = file_of(picture(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGB", RED, dict(format="WEBP", lossless=True), RED),
        ("RGB", RED, dict(format="GIF"), RED),
        ("RGB", RED, dict(format="MPO", save_all=True, append_images=[picture(8, 8)]), RED),
        ("CMYK", (0, 255, 255, 0), dict(format="JPEG"), RED),
        ("RGBA", (0, 0, 0, 0), {}, WHITE),
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 0), {}, WHITE),
        ("P", 0, dict(transparency=0), WHITE),
        ("RGB", RED, dict(transparency=RED), WHITE),
        ("1", 1, {}, WHITE),
        ("I;16", 0x4000, {}, (64, 64, 64)),
        ("I;16", 0x4000, dict(transparency=0x4000), WHITE),
    ],
)
def test_every_mode_becomes_rgb_on_white(mode, colour, options, expected):
    image = decoded(file_of(PIL.Image.new(mode, (8, 8), colour), **options))
    assert image.mode == "RGB" and np.abs(np.asarray(image).astype(int) - expected).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_a_photo_is_turned_upright(format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera lay on its side
    turned, plain = (decoded(file_of(picture(12, 5), format, **own)) for own in (dict(exif=exif), {}))
    assert np.array_equal(turned, np.rot90(plain, -1))


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("size", [(8193, 8192), (10_000, 10_000), (2**31 - 1, 2**31 - 1), (1, 65_536)])
def test_too_many_pixels_are_refused_before_decoding(monkeypatch, size):
    data = claiming(*size)
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", None)
    assert images.count_pixels(claiming(8192, 8192)) == images.MOST_PIXELS
    with pytest.raises(ValueError, match="the limit is 67,108,864 pixels, and 65,535 a side"):
        decoded(data)


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP"])
def test_an_animation_is_refused(format):
    with pytest.raises(ValueError, match="animated"):
        decoded(file_of(picture(8, 8), format, save_all=True, append_images=[picture(8, 8, 1)]))


@pytest.mark.parametrize("format", images.FORMATS)
def test_a_file_cut_anywhere_is_refused(format):
    data = file_of(picture(24, 24), format)
    for length in range(0, len(data) - 40, 37):
        with pytest.raises(ValueError, match="damaged"):
            decoded(data[:length])


def test_other_formats_and_endless_scans_are_refused():
    for format in ("EPS", "TIFF"):
        with pytest.raises(ValueError, match="not a PNG, JPEG, WebP or GIF"):
            decoded(file_of(picture(8, 8), format))
    data = file_of(picture(8, 8), "JPEG", progressive=True)
    with pytest.raises(ValueError, match="more than 500 scans"):
        decoded(data[:-2] + data[data.rindex(images.START_OF_SCAN) : -2] * 500 + data[-2:])


def test_a_missing_pillow_is_named(monkeypatch):
    monkeypatch.setattr(images, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'moezoo\[images\]'"):
        decoded(b"")
