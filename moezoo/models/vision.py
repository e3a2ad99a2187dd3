"""What a family declares so that it sees images, and what vision towers share."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moezoo.layers import Layer, Linear
from moezoo.models.gguf import GgufSource
from moezoo.models.gguf_keys import Fields, GgufKeys

SLICE = 512  # patches, or tokens, that a stage works on

Grid = tuple[int, int]  # an image's height and width, in patches
Stages = Generator[None, None, Tensor]


class Tower(Layer):
    """From one image's patches to the embeddings that take the place of its placeholders.

    A large image takes minutes. So a tower is written as a generator, which yields after each slice of its work, and
    the engine gives the other requests their tokens in between.
    """

    def __init__(self, patch_width: int, merge_size: int) -> None:
        super().__init__()
        self.patch_width = patch_width  # values in a patch
        self.merge_size = merge_size  # a square of so many patches a side becomes one token

    def stages(self, patches: Tensor, grid: Grid) -> Stages:
        """patches [patch, patch_width], as the image processor orders them -> [token, the decoder's width]"""
        raise NotImplementedError


def in_slices(function: Callable[..., Tensor], *inputs: Tensor) -> Stages:
    """For a function that treats each row of its inputs alone."""
    results = []
    for rows in zip(*(x.split(SLICE) for x in inputs), strict=True):
        results.append(function(*rows))
        yield
    return torch.cat(results)


class PatchProjection(Linear):
    """A convolution whose stride is its size, and so a product with each flattened patch."""

    def __init__(self, kernel: tuple[int, ...], outputs: int) -> None:
        super().__init__(prod(kernel), outputs, bias=True)
        self.kernel = kernel  # (channel, height, width), or with frames after the channels. Files hold [out, *kernel]


class ImageTokens(NamedTuple):
    """In a prompt an image is `start`, a `placeholder` for each of its embeddings, and `end`."""

    start: int
    placeholder: int
    end: int


@dataclass(frozen=True)
class Mmproj:
    """How the tower opens from llama.cpp's file of that name. Keys are named without "clip.vision."."""

    projector_type: str
    fields: Callable[[GgufKeys, Mapping[str, tuple[int, ...]]], Fields]  # of `vision_config`; also given the shapes
    processor_fields: Callable[[GgufKeys], Fields]  # beyond the mean and the deviation
    sources: Sequence[GgufSource]  # here both names include the block
    tokens: Mapping[str, str]  # {a field of config.json: its token}. No file has these ids, so they are looked up


@dataclass(frozen=True)
class Vision:
    build: Callable[[PreTrainedConfig], Tower]
    prefix: str  # of the tower's tensors, which otherwise have its modules' names
    tokens: Callable[[PreTrainedConfig], ImageTokens]
    processor_fields: Callable[[PreTrainedConfig], Fields]  # the image processor's settings that the tower fixes
    mmproj: Mmproj | None = None
