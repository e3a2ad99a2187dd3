"""The file in which llama.cpp keeps a model's vision tower: which one is meant, and what it holds."""

import re
from collections.abc import Iterable
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.weights import dtype_name
from moezoo.loaders.config import config_errors
from moezoo.loaders.encodings import Encoded
from moezoo.loaders.files import File
from moezoo.loaders.gguf import tensors
from moezoo.loaders.gguf.header import StoredTensor, Strings, Value, read_file
from moezoo.loaders.hub import Location
from moezoo.loaders.plan import Item
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.vision import Mmproj, PatchProjection

# What tells apart the files of one model: the word itself, a type such as Q4_K_M, and a split's number.
LABELS = re.compile(r"mmproj|(?<![a-z0-9])(ud|model|b?f16|f32|i?q\d\w*|mxfp4\w*|\d{5}-of-\d{5})(?![a-z0-9])|\.gguf$")
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)  # the best first: published weights are bfloat16


class MmprojFile:
    def __init__(self, file: File, declared: Mmproj, width: int) -> None:
        """Refuses one that cannot be the tower of a model of this width."""
        self.file = file
        self.declared = declared
        self.name = _model_name(file.path)
        self.keys, self.tensors = read_file(file)
        for name, wanted in ("clip.projector_type", declared.projector_type), ("clip.vision.projection_dim", width):
            found = self.keys.get(name)
            if type(found) is not type(wanted) or found != wanted:
                raise CheckpointError(f"{file.path.name} has {name} {found!r:.40}, but this model needs {wanted!r}")

    def rank(self, model: str) -> tuple[int, int, int]:
        """The name that is most like the model's comes first, and then the best type."""
        dtypes = {tensor.entry.dtype for tensor in self.tensors.values()}
        is_quantized = not dtypes <= {*FLOAT_TYPES}
        precision = min((FLOAT_TYPES.index(own) for own in dtypes if own in FLOAT_TYPES), default=0)
        shared = min(len(self.name), len(model))  # one of the names starts with the other
        return -shared, len(self.name), len(FLOAT_TYPES) if is_quantized else precision

    def fields(self, model_keys: dict[str, Value]) -> tuple[Fields, Fields]:
        """Those of config.json that the model's own file lacks, and the image processor's."""
        with config_errors(self.file.path):
            keys = self.keys | {"general.architecture": "clip.vision"}
            key = GgufKeys(keys, self.tensors, (), lambda name: tensors.values(self.tensors[name]))
            vision = self.declared.fields(key, {name: tensor.shape for name, tensor in self.tensors.items()})
            processor = {name: _as_written(key.values[key.prefix + name]) for name in ("image_mean", "image_std")}
            processor |= self.declared.processor_fields(key)
            stored = model_keys.get("tokenizer.ggml.tokens")
            words = stored.read() if isinstance(stored, Strings) else []
        ids = {name: words.index(token) for name, token in self.declared.tokens.items() if token in words}
        return dict(vision_config=vision, **ids), processor

    def find(self, item: Item) -> Encoded:
        stem, _, ending = item.name.rpartition(".")
        names = [found.expand(own.theirs) for own in self.declared.sources if (found := re.fullmatch(own.ours, stem))]
        name = f"{names[0] if names else stem}.{ending}"
        if isinstance(item.module, PatchProjection) and item.is_matrix:
            return self._convolution(name, item.shape[0], item.module.kernel)
        tensor = self._shaped(name, item.shape)
        return tensors.matrix(tensor) if item.is_matrix else tensors.floats(tensor, None)

    def _convolution(self, name: str, outputs: int, kernel: tuple[int, ...]) -> Encoded:
        """One over several frames is stored as a tensor for each."""
        channels, *frames, height, width = kernel
        names = [name, *(f"{name}.{frame}" for frame in range(1, prod(frames)))]
        stored = [self._shaped(own, (outputs, channels, height, width)) for own in names]
        entries = [tensor.entry for tensor in stored]
        is_alike = {entry.dtype for entry in entries} in ({dtype} for dtype in FLOAT_TYPES)
        dtype = entries[0].dtype if is_alike else torch.float32

        def read(index: int | None, span: slice) -> Tensor:
            return torch.stack([tensors.values(tensor) for tensor in stored], 2).flatten(1)[span].to(dtype)

        return Encoded(dtype_name(dtype), entries, read)

    def _shaped(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{name} is missing from {self.file.path}; download it again")
        return tensors.shaped(self.tensors[name], shape)


def _as_written(numbers: Iterable[object]) -> list[float]:
    return [float(str(number)) for number in numbers]


def find_mmproj(location: Location, declared: Mmproj, width: int) -> MmprojFile:
    """Beside the model's file or, since large uploads keep each type in a folder of its own, one folder up."""
    model = _model_name(location.path)
    faults = []
    for folder in location.path.parents[:2]:
        fitting = []
        for path in _candidates(location, folder):
            try:
                fitting.append(MmprojFile(location.open(path), declared, width))
            except CheckpointError as fault:
                faults.append(str(fault))
        if folder != location.path.parent or len({own.name for own in fitting}) > 1:  # then only its name can tell
            faults += [f"{own.file.path.name} may be another model's" for own in fitting]
            fitting = [own for own in fitting if own.name.startswith(model) or model.startswith(own.name)]
        if fitting:
            best = min(fitting, key=lambda own: own.rank(model)).file.path
            return MmprojFile(File(replace(location, path=best, weights=[best]).fetch()), declared, width)
    found = f" that fits ({faults[0]})" if faults else ""
    raise CheckpointError(f"{location.path.name} has no mmproj file beside it{found}; name one with the option mmproj")


def _candidates(location: Location, folder: Path) -> list[Path]:
    if location.repository is None:
        names = [path.name for path in folder.glob("*")]
    else:
        names = location.repository.files(folder) if folder.is_relative_to(location.repository.snapshot) else []
    return [folder / name for name in sorted(names) if re.fullmatch(r"(?i)(?!\.)[^/]*mmproj[^/]*\.gguf", name)]


def _model_name(path: Path) -> str:
    """Empty for a file such as mmproj-F16.gguf."""
    return re.sub("[^a-z0-9]", "", LABELS.sub("", path.name.lower()))
