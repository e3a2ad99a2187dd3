"""A prompt's images: where each lies, its embeddings, and the keys by which a cache tells it from another."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moezoo.engine.vision import need_vision
from moezoo.layers.cache import PADDING
from moezoo.models.vision import Grid, Stages
from moezoo.ops.dispatch import run_with

LARGEST_KEY = PADDING - 1  # a cache holds an image's keys in place of its placeholders' ids

Patches = tuple[Tensor, Grid]


class Image:
    """The tower runs only if a pass needs the embeddings, so not for an image that a kept prefix covers."""

    def __init__(self, model: Any, tokens: int, digest: bytes, read: Callable[[], Patches]) -> None:
        self.model = model
        self.tokens = tokens
        self.read = read
        self.keys = LARGEST_KEY - torch.from_numpy((np.frombuffer(digest, np.uint64) >> 2).astype(np.int64))
        self.embeddings: Tensor | None = None  # [token, width]
        self._stages: Stages | None = None

    def encode(self, stages: float = math.inf) -> None:
        """Goes on with the tower, for at most so many of its stages."""
        if self.embeddings is None:
            with torch.no_grad():
                run_with(self.model.model.kernels, self._encode, stages)

    def forget(self) -> None:
        self.embeddings = self._stages = None

    def _encode(self, stages: float) -> None:
        work, self._stages = self._stages or self._begin(), None  # after an interrupt it must begin again
        try:
            while stages > 0:
                next(work)
                stages -= 1
        except StopIteration as end:
            if len(end.value) != self.tokens:
                raise ValueError(f"an image has {self.tokens} placeholders, but {len(end.value)} embeddings") from None
            self.embeddings = end.value
        else:
            self._stages = work

    def _begin(self) -> Stages:
        patches, grid = self.read()
        device = self.model.device
        return need_vision(self.model).tower.to(device).stages(patches.to(device), grid)


@dataclass(frozen=True)
class PlacedImage:
    """An image in the slots `start` to `stop` of a row. If a pass cuts it, they hold its tokens from `first` on."""

    image: Image
    row: int
    start: int
    stop: int
    first: int = 0

    @property
    def own(self) -> slice:
        return slice(self.first, self.first + self.stop - self.start)

    def moved(self, distance: int) -> "PlacedImage":
        return replace(self, start=self.start + distance, stop=self.stop + distance)


def within(images: Sequence[PlacedImage], start: int, stop: int) -> list[PlacedImage]:
    """What those slots hold of the images, counted from `start`."""
    cut = [
        replace(own, start=max(own.start, start), stop=min(own.stop, stop), first=own.first + max(start - own.start, 0))
        for own in images
    ]
    return [own.moved(-start) for own in cut if own.start < own.stop]


def with_embeddings(x: Tensor, images: Sequence[PlacedImage]) -> Tensor:
    """x [batch, token, width], with the images' embeddings in their slots."""
    x = x.clone()
    for placed in images:
        placed.image.encode()
        assert placed.image.embeddings is not None
        x[placed.row, placed.start : placed.stop] = placed.image.embeddings[placed.own].to(x)
    return x


def with_keys(ids: Tensor, images: Sequence[PlacedImage]) -> Tensor:
    """Every placeholder is the same token, so each gives way to a word of its image's digest."""
    if not images:
        return ids
    ids = ids.to(torch.long, copy=True)
    for placed in images:
        keys = placed.image.keys
        ids[placed.row, placed.start : placed.stop] = keys[torch.arange(placed.own.start, placed.own.stop) % len(keys)]
    return ids


def checked_images(model: Any, pixel_values: object, image_grid_thw: object) -> list[Image]:
    """From what transformers' image processor gives."""
    if pixel_values is None and image_grid_thw is None:
        return []
    if model.vision is None:
        name = "image_grid_thw" if pixel_values is None else "pixel_values"
        raise ValueError(f"{name} was given, but this model cannot see images: {model.why_blind}")
    side, width = model.vision.merge_size, model.vision.patch_width
    grids = image_grid_thw
    if not isinstance(grids, Tensor) or grids.shape[1:] != (3,) or grids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"pixel_values needs image_grid_thw, an integer tensor [image, 3], not {_described(grids)}")
    for frames, rows, columns in grids.tolist():
        if frames != 1:
            raise ValueError(f"image_grid_thw gives an image {frames} frames, but video is not supported")
        if min(rows, columns) < 1 or rows % side or columns % side:
            raise ValueError(f"image_grid_thw has {rows} by {columns} patches, but needs positive multiples of {side}")
    counts = [rows * columns for _, rows, columns in grids.tolist()]
    shape = sum(counts), width
    if not isinstance(pixel_values, Tensor) or pixel_values.shape != shape or not pixel_values.is_floating_point():
        raise ValueError(
            f"pixel_values must be floats {list(shape)} for this image_grid_thw, not {_described(pixel_values)}"
        )
    values = pixel_values.detach().to("cpu", torch.float32, copy=True).contiguous()  # the caller's own may change
    if not values.isfinite().all():
        raise ValueError("pixel_values holds a value that is infinite or not a number")
    pairs = zip(values.split(counts), grids.tolist(), strict=True)
    return [_image_of(model, patches, (rows, columns)) for patches, (_, rows, columns) in pairs]


def _image_of(model: Any, patches: Tensor, grid: Grid) -> Image:
    digest = hashlib.sha256(repr(grid).encode())
    digest.update(patches.numpy().data)
    return Image(model, len(patches) // model.vision.merge_size**2, digest.digest(), lambda: (patches, grid))


def place(ids: Tensor, images: Sequence[Image], placeholder: int, cached: int = 0) -> list[PlacedImage]:
    """Each image takes the next placeholders, row by row. Those in the first `cached` slots may all be left out."""
    is_placeholder = ids == placeholder
    found, wanted = int(is_placeholder.sum()), sum(image.tokens for image in images)
    if found != wanted:
        is_placeholder[:, : max(cached, 0)] = False
    slots = is_placeholder.nonzero().tolist()
    if len(slots) != wanted:
        counts = " + ".join(str(image.tokens) for image in images)
        raise ValueError(
            f"input_ids has {found} image placeholders (token {placeholder}), but the images need {counts}"
        )
    placed, taken = [], 0
    for number, image in enumerate(images, 1):
        row, start = slots[taken]
        taken += image.tokens
        if slots[taken - 1] != [row, start + image.tokens - 1]:
            raise ValueError(f"image {number} needs a run of {image.tokens} placeholders; are the images in order?")
        placed.append(PlacedImage(image, row, start, start + image.tokens))
    return placed


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
