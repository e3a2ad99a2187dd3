"""A GGUF file, or a split set of them, on the one load path."""

import re
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast

from moezoo.errors import CheckpointError
from moezoo.loaders.config import config_errors
from moezoo.loaders.files import File, Opener
from moezoo.loaders.gguf import tensors
from moezoo.loaders.gguf.config import config_fields
from moezoo.loaders.gguf.header import read_set
from moezoo.loaders.gguf.names import gguf_names
from moezoo.loaders.gguf.tokenizer import build_tokenizer, has_tokenizer
from moezoo.loaders.names import DRAFT_RULE, stored_rows
from moezoo.loaders.overrides import NO_OVERRIDES, Overrides
from moezoo.loaders.plan import BaseCheckpoint, Item
from moezoo.models import Network
from moezoo.models.family import Source

SAMPLING: dict[str, tuple[str, type, int]] = {  # each key's name in transformers, its type and its largest value
    "temp": ("temperature", float, 1 << 30),
    "top_k": ("top_k", int, 1 << 30),
    "top_p": ("top_p", float, 1),
    "min_p": ("min_p", float, 1),
}


class GgufCheckpoint(BaseCheckpoint):
    carries = False

    def __init__(self, path: Path, opener: Opener = File, overrides: Overrides = NO_OVERRIDES) -> None:
        self.path = self.config_path = path
        self.keys, self.tensors = read_set(path, opener)
        with config_errors(path):
            gguf, fields = config_fields(self.keys, self.tensors, path.name)
        self.family, self.config, self.fields = overrides.parse(fields, path)
        self.text = self.config.get_text_config()
        self.sources = gguf.sources(self.text)
        self.skipped = gguf.skipped(self.text)
        self.entries = {name: tensor.entry for name, tensor in self.tensors.items()}
        self.skippable = {name: rule for name in self.tensors if (rule := self.rule_to_skip(name))}

    def rule_to_skip(self, name: str) -> str | None:
        for rule, starts in self.skipped.items():
            if name.startswith(starts):
                return rule
        match = re.fullmatch(r"blk\.(\d{1,6})\.(.*)", name)
        if not match:
            return None
        layer, part = int(match[1]), match[2]
        if layer >= self.text.num_hidden_layers:
            is_draft = self.family.draft and f"blk.{layer}.nextn.eh_proj.weight" in self.tensors
            return DRAFT_RULE if is_draft else None
        if part in ("attn_k_b.weight", "attn_v_b.weight") and f"blk.{layer}.attn_kv_b.weight" in self.tensors:
            return "a half of attn_kv_b"
        return None

    def generation_config(self) -> GenerationConfig:
        settings = GenerationConfig.from_model_config(self.config)
        given = {}
        for theirs, (ours, kind, most) in SAMPLING.items():
            if (value := self.keys.get(name := f"general.sampling.{theirs}")) is None:
                continue
            if not (isinstance(value, int | float) and -most <= value <= most):
                raise CheckpointError(f"{name} in {self.path} must be a number up to {most:,}, not {value!r:.60}")
            given[ours] = kind(max(value, 0))  # to llama.cpp, 0 or less is greedy for a temperature, and otherwise off
        if given.get("temperature") != 0 and any(given.values()):
            settings.update(
                do_sample=True, **{name: value for name, value in given.items() if value or name == "top_k"}
            )
        return settings

    def tokenizer(self) -> PreTrainedTokenizerFast:
        with config_errors(self.path):
            return build_tokenizer(self.keys)

    def side_files(self) -> dict[str, bytes]:
        with TemporaryDirectory() as folder:
            if has_tokenizer(self.keys):
                self.tokenizer().save_pretrained(folder)
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def missing(self, item: Item, network: Network) -> CheckpointError:
        name, *_ = gguf_names(item.name, self.text.num_hidden_layers, self.sources)
        return CheckpointError(f"{name} is missing from {self.path}; it must be a whole model, not a draft layer alone")

    def find(self, item: Item) -> bool:
        names = gguf_names(item.name, self.text.num_hidden_layers, self.sources)
        name = next((name for name in names if name in self.tensors), None)
        if name is None:
            return self.find_halves(item, next(iter(names)))
        source = names[name]
        shape = list(item.shape)
        item.source = Source(item.name, name, source.shares, source.share, axis=0)
        if "ffn_gate_up_exps" in name:
            item.source = Source(item.name, name, (shape[1], shape[1]), int(".up_proj." in item.name))
        axis = -2 if item.is_matrix else 0
        shape[axis] = stored_rows(item.source, shape[axis])
        grouped = (source.groups, shape[0] // source.groups, *shape[1:])
        tensor = tensors.shaped(self.tensors[name], tuple(shape), grouped)
        item.pieces = [(tensors.matrix if item.is_matrix else tensors.floats)(tensor, source.transform)]
        if source.reorder_inputs and item.is_matrix:
            item.pieces = [tensors.with_columns(item.pieces[0], source.reorder_inputs(torch.arange(shape[-1])))]
        item.stored_bits = 8 * tensor.entry.nbytes / prod(shape)
        return True

    def find_halves(self, item: Item, name: str) -> bool:
        """Latent attention's kv_b_proj, from a file that holds its keys' and values' halves apart."""
        if "attn_kv_b" not in name:
            return False
        k_b, v_b = (self.tensors.get(name.replace("attn_kv_b", f"attn_{half}_b")) for half in "kv")
        if not (k_b and v_b) or k_b.blocks or v_b.blocks:
            return False
        heads, rank = self.text.num_attention_heads, self.text.kv_lora_rank
        k_b = tensors.shaped(k_b, (heads, rank, self.text.qk_nope_head_dim))
        v_b = tensors.shaped(v_b, (heads, self.text.v_head_dim, rank))
        item.source = Source(item.name, k_b.entry.name)
        item.pieces = [tensors.joined_keys_and_values(k_b, v_b)]
        return True
