"""What a loaded model remembers of its checkpoint, in order to write all of it again."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from moezoo.formats import Weight
from moezoo.loaders.adapters import Base
from moezoo.loaders.companions import TOKENIZER_CORES, side_files
from moezoo.loaders.files import File
from moezoo.loaders.load import Storage, read_weight
from moezoo.loaders.plan import BaseCheckpoint, build, model_items
from moezoo.loaders.settings import Settings
from moezoo.loaders.write import Contents


@dataclass
class Origin:
    path: Path | None  # a folder, or a GGUF file
    fields: dict[str, Any]  # of config.json
    settings: dict[str, Any]  # of the config object as it was loaded, to tell what the user has changed since
    modules: Settings  # as they were loaded
    carried: Contents = field(default_factory=Contents)  # the tensors that the load skipped
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # as stored, of the tensors that were widened
    companions: dict[str, bytes] = field(
        default_factory=dict
    )  # the tokenizer and the licence, as they were at the load
    mapped: list[File] = field(default_factory=list)  # the files in which the weights lie
    base: Base = field(default_factory=Base)  # what an adapter must remember
    has_draft: bool = False
    gguf: BaseCheckpoint | None = None  # its tokenizer and its draft layer cannot be copied as they are
    draft: dict[str, Weight] = field(default_factory=dict)  # a GGUF file's, in a model that was pickled

    def side_files(self) -> dict[str, bytes]:
        if self.path is None or not self.companions.keys().isdisjoint(TOKENIZER_CORES):
            return self.companions
        if self.gguf:
            return self.gguf.side_files() | self.companions
        return self.companions | side_files(self.path)  # `load_tokenizer` may have downloaded them since

    def stored_draft(self) -> dict[str, Weight]:
        """A GGUF file's draft layer."""
        if not (self.gguf and self.gguf.has_draft):
            return self.draft
        network = build(self.gguf.family, self.gguf.config, self.gguf.path, draft=True)
        items = [item for item in model_items(network) if item.name.startswith("mtp.") and self.gguf.find(item)]
        return {i.name: read_weight(i, Storage()) if i.is_matrix else Weight.of(i.read_floats()) for i in items}

    def check_files(self) -> None:
        for file in self.mapped:
            file.check()

    def __deepcopy__(self, memo: dict) -> "Origin":
        """A copy of a model has its weights in memory, and shares the files of the skipped tensors."""
        self.check_files()
        return replace(self, fields=copy.deepcopy(self.fields), mapped=[])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle depends on no file, since the files may be replaced or deleted."""
        self.check_files()
        read = dict(carried=self.carried.in_memory(), companions=self.side_files(), draft=self.stored_draft())
        return vars(self) | read | dict(mapped=[], gguf=None)
