"""A conversation's images. Each is a data URL, which is checked here; nothing is ever fetched."""

import base64
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from moezoo.engine.vision import VisionEncoder
from moezoo.server.log import note_once
from moezoo.server.spec import ImageSpec
from moezoo.text.images import MARK, count_pixels, decoded, encode_with_images
from moezoo.text.template import Chat, Message

OMITTED = "[omitted: this model cannot read content of this type]"
# docs/images.md states these.
MOST_IMAGES = 512
MOST_REQUEST_PIXELS = 1 << 29


def without_unseen_images(chat: Chat, model: Any) -> Chat:
    """A note takes each one's place. An agent sends its history again, so a refusal would end it for good."""

    def fitted(message: Message) -> Message:
        if model.vision and message.role != "assistant":
            return message
        reason = "the assistant cannot show one" if model.vision else model.why_blind
        note_once(f"an image is replaced by a note to the model, since {reason}")
        marks = {image.mark for image in message.images}
        content = MARK.sub(lambda found: OMITTED if found[0] in marks else found[0], message.content)
        return replace(message, content=content, images=())

    if model.vision and sum(len(message.images) for message in chat.messages) > MOST_IMAGES:
        raise ValueError(f"a conversation may have at most {MOST_IMAGES} images")
    return replace(chat, messages=[fitted(message) if message.images else message for message in chat.messages])


class Images:
    """Only the files are kept. An image's patches can be a thousand times larger, and its request may have to wait."""

    def __init__(self, chat: Chat, vision: VisionEncoder | None) -> None:
        self.vision = vision
        self.files: dict[str, bytes] = {}  # by digest
        self.digests: dict[str, str] = {}  # by mark
        self.counts: dict[str, int] = {}  # of placeholders, by mark
        pixels = 0
        for number, image in enumerate((image for message in chat.messages for image in message.images), 1):
            with _about(number):
                data = _file_of(image.url)
                pixels += count_pixels(data)
            digest = self.digests[image.mark] = hashlib.sha256(data).hexdigest()
            self.files[digest] = data
        if pixels > MOST_REQUEST_PIXELS:
            raise ValueError(f"the images have {pixels:,} pixels, but a request may have {MOST_REQUEST_PIXELS:,}")
        for number, (mark, digest) in enumerate(self.digests.items(), 1):
            assert vision
            with _about(number):
                self.counts[mark] = vision.tokens_for(*decoded(self.files[digest]).size)

    def encode(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], list[ImageSpec]]:
        """Of a prompt that must show each image once."""
        ids, starts = self.encode_any(text, encode)
        if sorted(mark for mark, _ in starts) != sorted(self.counts):
            raise ValueError("this model's chat template leaves out a message that has an image, or repeats it")
        return ids, [ImageSpec(start, self.counts[mark], self.digests[mark]) for mark, start in starts]

    def encode_any(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], list[tuple[str, int]]]:
        if not (self.counts and self.vision):
            return encode(text), []
        return encode_with_images(text, self.counts, self.vision.tokens, encode)


def _file_of(url: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise ValueError("it must come in base64, as in data:image/png;base64,...; the server fetches no URL or file")
    try:
        return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ValueError("its data is not valid base64") from None


@contextmanager
def _about(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"image {number} cannot be used: {error}") from None
