"""Checks our reader against transformers' own, on the first layers.

The reference is fed through our reader, so a fault there would otherwise be in both.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from moezoo.formats import FLOAT_FORMATS
from moezoo.harness.reference import StockReference, auto_class
from moezoo.harness.report import Check
from moezoo.harness.weights import Weights
from moezoo.loaders.memory import available_memory
from moezoo.loaders.safetensors import Checkpoint

FLOAT_TOLERANCE = 1e-6
DEQUANTIZED_TOLERANCE = 2**-8  # transformers may round them to bfloat16
WIDENED_BY = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


class Unreadable(Exception):
    """Why transformers cannot give its reading."""


def loader_checks(reference: StockReference) -> list[Check]:
    """One for each tensor. `reference` holds the checkpoint's own weights."""
    weights = reference.weights
    model, tolerance = _stock_start(weights)
    decoder = getattr(model.model, "language_model", model.model)
    embeddings, final_norm = (reference.outer(decoder, name) for name in ("embed_tokens", "norm"))
    rows = torch.linspace(0, len(model.lm_head.weight) - 1, 64).long()
    pairs = [("model.norm.weight", weights.get("model.norm.weight"), final_norm.weight)]
    for name, table in (("model.embed_tokens.weight", embeddings), ("lm_head.weight", model.lm_head)):
        pairs.append((name, weights.get(name, rows=rows), table.weight[rows]))
    checks = [Check(name, "loader", _error(ours, theirs), tolerance) for name, ours, theirs in pairs]
    for name, ours, theirs in _block_tensors(reference, decoder):
        checks.append(Check(name, "loader", _error(ours, theirs), tolerance))
    return checks


def _block_tensors(reference: StockReference, decoder: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    blocks = {f"layers.{index}": block for index, block in enumerate(decoder.layers)}
    for start, block in (blocks | {name: reference.outer(decoder, name) for name in reference.weights.exits}).items():
        for path, theirs in block.state_dict().items():
            name = reference.our_name(f"model.{start}.{path}")
            owner, _, attribute = path.rpartition(".")
            if owner.rpartition(".")[2] != "experts":
                yield name, reference.tensor(name), theirs
                continue
            for expert in sorted({0, len(theirs) // 2, len(theirs) - 1}):
                tensors = reference.expert_tensors(name.rpartition(".")[0], expert)
                yield name, reference.fused(block.get_submodule(owner), tensors)[attribute][0], theirs[expert]


def _error(ours: Tensor, theirs: Tensor) -> float:
    """A value that is no number is the file's own fault, which the other checks find."""
    if ours.shape != theirs.shape:
        return torch.inf
    ours, theirs = (torch.nan_to_num(x.float(), 0, 0, 0) for x in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))


def _stock_start(weights: Weights) -> tuple[Any, float]:
    """transformers' model, cut to the fewest layers that include one of each kind."""
    checkpoint = weights.checkpoint
    if not isinstance(checkpoint, Checkpoint) or checkpoint.layouts or not checkpoint.is_as_transformers_names_it:
        raise Unreadable("transformers does not read this kind of file")
    formats = {item.format for item in weights.items.values() if item.is_matrix} - FLOAT_FORMATS.keys()
    method = checkpoint.stored.word("quant_method")
    if (formats or method) and (method not in WIDENED_BY or formats - {method}):
        raise Unreadable("transformers needs other packages, or a GPU, for this quantisation")
    height, width = checkpoint.stored.settings.get("weight_block_size") or (1, 1)
    if any(i.shape[-2] % height or i.shape[-1] % width for i in weights.items.values() if i.format == "fp8"):
        raise Unreadable("transformers misreads FP8 with partial blocks")
    kinds = [tuple(name for name, _ in block.named_parameters()) for block in weights.network.model.layers]
    layers = 1 + max(map(kinds.index, kinds))
    size = 4 * sum(
        prod(i.shape)
        for i in weights.items.values()
        if not any(i.name.startswith(f"model.layers.{n}.") for n in range(layers, len(kinds)))
    )
    if 2 * size > (available_memory() or 2 * size):
        raise Unreadable(f"its first {layers} layers would not fit in memory")
    config = copy.deepcopy(checkpoint.config)
    text = config.get_text_config()
    for name, value in vars(text).items():
        if name.endswith("_types") and isinstance(value, list):
            setattr(text, name, value[:layers])
    text.num_hidden_layers = layers
    options = dict(quantization_config=WIDENED_BY[method](dequantize=True)) if method else {}
    try:
        with _quietly(), torch.random.fork_rng(devices=[]):
            model, found = auto_class(config).from_pretrained(
                checkpoint.path, config=config, dtype=torch.float32, output_loading_info=True, **options,
                use_safetensors=True, local_files_only=True, trust_remote_code=False,
            )  # fmt: skip
    except Exception as error:  # of many types
        raise Unreadable(f"transformers failed to load it ({str(error).strip().partition(chr(10))[0]:.120})") from error
    skipped = tuple(start for _, start in checkpoint.family.skipped)
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(skipped)):
        raise Unreadable(f"transformers does not find {missing[0]} in it")
    return model, DEQUANTIZED_TOLERANCE if method else FLOAT_TOLERANCE


@contextmanager
def _quietly() -> Iterator[None]:
    """It would list every tensor of the later layers."""
    logging = transformers.utils.logging
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
