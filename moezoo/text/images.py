"""From an image's file to the tower's patches, and from a prompt that marks its images to token ids."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np

from moezoo.engine.images import Patches
from moezoo.engine.vision import NO_PILLOW, VisionEncoder
from moezoo.models.vision import ImageTokens

if TYPE_CHECKING:
    from PIL.Image import Image

# docs/images.md states these.
FORMATS = "PNG", "JPEG", "WEBP", "GIF"  # Pillow reads dozens more, some by running another program
MOST_PIXELS = 1 << 26
LONGEST_SIDE = 65_535
MOST_SCANS = 500  # of a progressive JPEG. Each takes a pass over the whole image, and encoders write about ten
START_OF_SCAN = b"\xff\xda"
MARK = re.compile("image[0-9a-f]{32}")


def new_mark() -> str:
    return f"image{secrets.token_hex(16)}"


@dataclass(frozen=True)
class Attachment:
    """An image in a message, whose text holds `mark` in its place.

    A template may reorder messages, and the mark shows where the image has gone. It is random, so no text can forge it.
    """

    kind: str  # the type of the part that it came in
    url: str  # not yet checked
    mark: str = field(default_factory=new_mark)


def count_pixels(data: bytes) -> int:
    """From the file's header alone. Refuses an image that is past the limits."""
    width, height = _opened(data).size
    return width * height


def decoded(data: bytes) -> "Image":
    """As a viewer shows it on a white page: upright, and in 8-bit RGB."""
    image = _opened(data)
    from PIL import Image, ImageOps

    with _image_errors():
        is_animated = getattr(image, "is_animated", False) and image.format != "MPO"  # a photo with a depth map
    if is_animated:
        raise ValueError("it is animated, and video is not supported; send one frame")
    with _image_errors():
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            levels = np.asarray(image)
            is_clear = levels == image.info.get("transparency", -1)
            image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def patches_of(data: bytes, vision: VisionEncoder) -> Patches:
    pixels = vision.processor([decoded(data)], return_tensors="pt")
    _, rows, columns = pixels["image_grid_thw"][0].tolist()
    return pixels["pixel_values"].float(), (rows, columns)


def encode_with_images(
    text: str, counts: Mapping[str, int], tokens: ImageTokens, encode: Callable[[str], list[int]]
) -> tuple[list[int], list[tuple[str, int]]]:
    """`counts` gives the placeholders for each mark. Also returns the marks found, each with its first slot."""
    first, *others = re.split(f"({'|'.join(counts)})", text)
    ids, starts = encode(first), []
    for mark, following in zip(others[::2], others[1::2], strict=True):
        starts.append((mark, len(ids) + 1))
        ids += [tokens.start, *[tokens.placeholder] * counts[mark], tokens.end, *encode(following)]
    return ids, starts


def _opened(data: bytes) -> "Image":
    if not find_spec("PIL"):
        raise ValueError(NO_PILLOW)
    from PIL import Image

    with _image_errors():
        image = Image.open(BytesIO(data), formats=FORMATS)
    width, height = image.size
    if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
        raise ValueError(f"it has {width:,} by {height:,} pixels, {_limits()}")
    if image.format in ("JPEG", "MPO") and data.count(START_OF_SCAN) > MOST_SCANS:
        raise ValueError(f"it is a JPEG of more than {MOST_SCANS} scans; save it again")
    return image


def _limits() -> str:
    return f"but the limit is {MOST_PIXELS:,} pixels, and {LONGEST_SIDE:,} a side; make it smaller"


@contextmanager
def _image_errors() -> Iterator[None]:
    """Pillow's readers report a damaged file with errors of many types."""
    from PIL import Image

    try:
        yield
    except Image.UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file, or its header is damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"it has more than {Image.MAX_IMAGE_PIXELS:,} pixels, {_limits()}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"it is damaged or truncated ({error})") from None
