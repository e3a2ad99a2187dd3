"""`moezoo generate --image`"""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moezoo.engine.vision import need_vision
from moezoo.loaders.hub import DEFAULT_HUB
from moezoo.loaders.opening import find_adapter, find_base, find_model, open_checkpoint
from moezoo.loaders.remote import Unreachable
from moezoo.loaders.tower import find_tower
from moezoo.text.images import decoded, encode_with_images, new_mark, patches_of
from moezoo.text.vocabulary import Vocabulary

MOST_FILE_BYTES = 1 << 29  # more than an image within the limit on pixels needs


def read_images(paths: list[Path]) -> dict[str, bytes]:
    """Each file, under the mark that stands for it in the prompt."""
    files = {}
    for path in paths:
        try:
            with path.expanduser().open("rb") as file:
                data = file.read(MOST_FILE_BYTES)
            decoded(data)
        except OSError as error:
            raise ValueError(f"--image takes a file, and cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise ValueError(f"{path} cannot be used: {error}") from None
        files[new_mark()] = data
    return files


def check_tower(name: str, mmproj: Path | None) -> None:
    """From the headers, before the long load."""
    named = find_model(name)
    location = find_base(named, find_adapter(named), DEFAULT_HUB)
    with suppress(Unreachable):
        if isinstance(fault := find_tower(open_checkpoint(location), location, mmproj and mmproj.expanduser()), str):
            raise ValueError(f"this model cannot see images: {fault}")


def image_inputs(
    model: Any, text: str, files: dict[str, bytes], vocabulary: Vocabulary
) -> tuple[list[int], dict[str, Tensor]]:
    """The prompt's ids, and the other arguments for `generate`. Only the first rank's text and files count."""
    if model.ranks:
        text, sent = model.ranks.broadcast(
            [text, {mark: base64.b64encode(own).decode() for mark, own in files.items()}]
        )
        files = {mark: base64.b64decode(own) for mark, own in sent.items()}
    vision = need_vision(model)
    images = {mark: patches_of(data, vision) for mark, data in files.items()}
    counts = {mark: len(patches) // vision.merge_size**2 for mark, (patches, _) in images.items()}
    ids, starts = encode_with_images(text, counts, vision.tokens, vocabulary.encode)
    if [mark for mark, _ in starts] != list(files):
        raise ValueError("this model's chat template leaves out the user's message, or repeats it")
    pixel_values = torch.cat([patches for patches, _ in images.values()])
    return ids, dict(
        pixel_values=pixel_values, image_grid_thw=torch.tensor([(1, *grid) for _, grid in images.values()])
    )
