"""A model's vision tower and image processor, each of which is loaded when it is first used."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from moezoo.layers.base import use_kernels
from moezoo.loaders.config import config_errors
from moezoo.loaders.tower import PROCESSOR_FILE, StoredTower
from moezoo.models.vision import ImageTokens, Tower
from moezoo.ops.dispatch import Kernels

NO_PILLOW = "reading an image needs Pillow; run pip install 'moezoo[images]'"


class VisionEncoder:
    """`model.vision`. It is no submodule, so the model's state dict, adapters, ranks and replays know nothing of it."""

    def __init__(self, stored: StoredTower, model_type: str, tokens: ImageTokens, kernels: Kernels | None) -> None:
        self.stored = stored
        self.model_type = model_type
        self.tokens = tokens
        self.kernels = kernels
        self.processor_fields = stored.processor_fields
        outline = stored.build()
        self.patch_width = outline.patch_width
        self.merge_size = outline.merge_size

    @cached_property
    def tower(self) -> Tower:
        tower = self.stored.load()
        use_kernels(tower, self.kernels)
        return tower

    @cached_property
    def processor(self) -> Any:
        """transformers' own class, whatever code the checkpoint names, and in the form that needs no torchvision."""
        if not find_spec("PIL"):
            raise ValueError(NO_PILLOW)
        kind = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[self.model_type]["pil"])
        with config_errors(Path(PROCESSOR_FILE)):
            return kind.from_dict({name: value for name, value in self.processor_fields.items() if name != "auto_map"})

    def tokens_for(self, width: int, height: int) -> int:
        """Of an image of so many pixels."""
        processor = self.processor
        with config_errors(Path(PROCESSOR_FILE)):
            return processor.get_number_of_image_patches(height, width, {}) // self.merge_size**2

    def __deepcopy__(self, memo: dict) -> "VisionEncoder":
        """Nothing trains the tower, so the copies of a model share it."""
        return self

    def __getstate__(self) -> dict[str, object]:
        """A pickle depends on no file."""
        kept = {name: value for name, value in vars(self).items() if name not in ("stored", "processor")}
        if "tower" not in kept:
            kept["tower"] = self.stored.load()
            use_kernels(kept["tower"], self.kernels)
        return kept


def need_vision(model: Any) -> VisionEncoder:
    if model.vision is None:
        raise ValueError(f"this model cannot see images: {model.why_blind}")
    return model.vision
