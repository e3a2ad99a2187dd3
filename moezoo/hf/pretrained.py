"""`from_pretrained`: check the options, find the files, plan, and stream the tensors in."""

import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from moezoo.engine.inputs import checked_number
from moezoo.engine.vision import VisionEncoder
from moezoo.errors import CheckpointError
from moezoo.formats import FLOAT_FORMATS
from moezoo.formats.quantize import QUANTIZERS
from moezoo.hf import options, stock_options
from moezoo.hf.model import CausalLM, model_class
from moezoo.hf.turn_ends import add_turn_ends
from moezoo.layers.base import use_kernels
from moezoo.layers.linear import Matrix
from moezoo.loaders.adapters import Adapter, Base, fingerprint, need_peft
from moezoo.loaders.fitting.sizes import fitting_size, least_weight_bytes
from moezoo.loaders.gguf.file_experts import leave_experts_in_file
from moezoo.loaders.hub import Location
from moezoo.loaders.load import Storage, load_items
from moezoo.loaders.memory import check_fits
from moezoo.loaders.opening import (
    Opened,
    find_model,
    open_checkpoint,
    open_model,
    open_tokenizer,
    overrides_for,
    with_draft_files,
)
from moezoo.loaders.origin import Origin
from moezoo.loaders.overrides import Overrides, changed_fields
from moezoo.loaders.plan import build
from moezoo.loaders.settings import settings_of
from moezoo.loaders.summary import check_download
from moezoo.loaders.tower import StoredTower, find_tower
from moezoo.loaders.write import Contents
from moezoo.parallel.heads import split_mixers
from moezoo.parallel.placement import GpuExperts, place, shared_feed_forwards
from moezoo.parallel.ranks import CompleteOutput, Ranks
from moezoo.parallel.vocabulary import split_vocabulary


def from_pretrained(
    name_or_folder: str | os.PathLike,
    *,
    quantize: str | None = None,
    backend: str | None = "auto",
    exact: bool | None = False,
    dtype: str | torch.dtype | None = "auto",
    cache_dtype: str | torch.dtype | None = "auto",
    device: str | int | torch.device | None = "cpu",
    gpu_experts: GpuExperts | None = None,
    gpu_prefill_threshold: int | None = None,
    dynamic_experts: bool | None = False,
    expert_parallel: bool | None = False,
    expert_memory: float | None = None,
    mtp: bool | None = False,
    replay: bool | None = True,
    latent_norm_eps: float | None = None,
    mmproj: str | os.PathLike | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike | None = None,
    token: str | bool | None = None,
    local_files_only: bool | None = False,
    subfolder: str | None = "",
    gguf_file: str | None = None,
    force_download: bool | None = False,
    config: PreTrainedConfig | str | os.PathLike | None = None,
    **others: Any,
) -> CausalLM:
    """Loads a checkpoint from a folder, a GGUF file or the Hugging Face Hub. "owner/repo:Q4_K_M" picks a GGUF file.

    Args:
        quantize: "int8", "int6", "int5", "int4" or "int3" quantises while loading. None keeps the weights as published,
            or for an adapter as they were in training.
            Attention and the head get "int8", unless a second format follows, as in "int4+int5". A third is the head's.
        backend: "native" (the CPU kernels), "torch" (plain PyTorch), or "auto": the fast forms on any device.
        exact: float32 activations and cache throughout, for comparisons.
        dtype: how unquantised weights are held. Layers always pass on float32.
        cache_dtype: "float32", "float16" or "int8". "auto" is float16 on the kernels without `exact`.
        device: where the model runs.
        gpu_experts: how many experts of each layer, or {layer: ids}, go to `device`. The rest stay on the CPU.
        gpu_prefill_threshold: in a pass of so many tokens or more, the CPU's experts are streamed to `device`.
        dynamic_experts: the experts on `device` follow the routing.
        expert_parallel: share each layer among the ranks that `moezoo launch` or torchrun has started.
        expert_memory: the GiB for a GGUF file's experts. The rest stay in the file, as they do if it does not fit.
        mtp: also load the model's draft layer, for `generate(use_mtp=True)`.
        replay: False runs every `forward` in Python at every step, for a debugger or a `print`.
        latent_norm_eps: the epsilon of latent attention's two norms. By default the config's rms_norm_eps.
        mmproj: the file with a GGUF model's vision tower. By default one that lies beside the model.
        revision, cache_dir, token, local_files_only, subfolder, gguf_file, force_download, config: as in transformers.
        others: fields of the config to change, and transformers' options such as `device_map`. See docs/api.md.

    Raises:
        CheckpointError: the files are at fault.
        ValueError: an argument is.
        MemoryError: the weights would not fit. This is known before any is read.
    """
    own = stock_options.translate(others, dict(quantize=quantize, dtype=dtype, device=device))
    asked = replace(options.storage_options(own["quantize"], own["dtype"]), widen=own["widen"])
    target = options.usable_device(own["device"])
    placement = options.placement(gpu_experts, gpu_prefill_threshold, dynamic_experts)
    mtp = options.flag("mtp", mtp)
    expert_memory = checked_number("expert_memory", expert_memory, math.inf)
    replay = replay is None or options.flag("replay", replay)
    latent_norm_eps = options.epsilon("latent_norm_eps", latent_norm_eps)
    mmproj = options.path("mmproj", mmproj)
    on_cpu = target.type == "cpu"
    uses_cpu = on_cpu or placement.experts is not None
    kernels = options.choose_kernels(backend, options.flag("exact", exact), uses_cpu)
    cache_type = options.cache_type(cache_dtype)
    hub = options.hub_options(revision, cache_dir, token, local_files_only, subfolder, gguf_file, force_download)
    overrides = Overrides(stock_options.config_fields(config, hub), others)
    ranks = Ranks() if options.flag("expert_parallel", expert_parallel) else None

    def fetch(location: Location, adapter: Adapter | None) -> Path:
        if adapter:
            if ranks or placement.experts is not None:
                raise ValueError(
                    "an adapter cannot go with expert_parallel or gpu_experts; merge it with `moezoo convert`"
                )
            need_peft(adapter)
        location = with_draft_files(location) if mtp else location
        if not location.is_here:
            in_memory = _storage(asked, adapter) if on_cpu and not ranks else None
            check_download(location, in_memory, overrides_for(adapter, overrides), os.fspath(name_or_folder))
        return location.fetch()

    opened = open_model(find_model(name_or_folder, hub), hub, overrides, fetch=fetch)
    storage = _storage(asked, opened.adapter)
    add_turn_ends(opened)
    checkpoint = opened.checkpoint
    tower = find_tower(checkpoint, opened.location, mmproj)
    config = checkpoint.config
    settings = config.to_dict()
    if mtp and not checkpoint.has_draft:
        raise CheckpointError(f"mtp=True, but {checkpoint.path} has no draft (MTP) layer; load it without mtp")
    if latent_norm_eps is not None:
        config.get_text_config().latent_norm_eps = latent_norm_eps
    network, items, skipped = checkpoint.plan(draft=mtp)
    carried = Contents()
    carried.carry(skipped)
    companions = opened.side_files
    if isinstance(tower, StoredTower):
        carried.tensors |= tower.tensors
        companions = companions | tower.side_files
    widened = [item for item in items if storage.dtype == "auto" and not item.is_quantizable]
    dtypes = {item.name: item.entries[0].dtype for item in widened if item.format in FLOAT_FORMATS}
    mapped = list({entry.file for item in items if uses_cpu and storage.maps(item) for entry in item.entries})
    is_plain = kernels is not None and on_cpu and not (ranks or opened.adapter or placement.experts is not None)
    if stored := leave_experts_in_file(network, items, storage, expert_memory, is_plain):
        items, mapped = stored.rest, [*mapped, *stored.files]
    shared = list(shared_feed_forwards(network))
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    items = place(network, items, storage, placement.loaded_there(network), rank, size)
    if ranks and ranks.size > 1:
        items, mixers = split_mixers(network, split_vocabulary(network, items, ranks), ranks)
        shared += mixers

    # The host's other ranks are about to take as much.
    in_memory = [item for item in items if on_cpu or item.on_cpu] * (ranks.on_this_host if ranks else 1)
    smaller = {name: sum(map(replace(storage, quantize=name).private_bytes, in_memory)) for name in QUANTIZERS}
    fitting = fitting_size(least_weight_bytes([(item, item.format) for item in in_memory]))
    check_fits(sum(map(storage.private_bytes, in_memory)), smaller, fitting, os.fspath(name_or_folder))
    load_items(items, storage, target, show_progress=not ranks or ranks.rank == 0)
    network.tie()
    placement.start(network, target)
    use_kernels(network, kernels)
    network.model.cache_dtype = cache_type
    network.model.replays = replay
    network.requires_grad_((kernels is None or not uses_cpu) and ranks is None)

    config.name_or_path = os.fspath(name_or_folder) + (f":{gguf_file}" if gguf_file else "")
    origin = Origin(
        checkpoint.path,
        checkpoint.fields,
        settings,
        settings_of(network),
        carried=carried,
        dtypes=dtypes,
        companions=companions,
        mapped=mapped,
        base=_base(config.name_or_path, opened, storage, overrides, settings),
        has_draft=checkpoint.has_draft,
        gguf=None if checkpoint.carries else checkpoint,
    )
    family = checkpoint.family
    model = model_class(family.model_type)(network, family, config, opened.generation_config, origin)
    model.gpu_prefill_threshold = placement.threshold
    if isinstance(tower, str):
        model.why_blind = tower
    elif family.vision:
        model.vision = VisionEncoder(tower, family.model_type, family.vision.tokens(config), kernels)
    if ranks:
        for name in shared:
            model.get_submodule(name).register_forward_hook(CompleteOutput(ranks))
        ranks.meet()
        model.ranks = ranks
    if opened.adapter:
        from moezoo.loaders.adapting import apply_adapter

        model.hold_adapter(apply_adapter(model, opened.adapter, model.tensor_names))
        model.check_adapter(opened.adapter)
    return model.eval()


def _storage(asked: Storage, adapter: Adapter | None) -> Storage:
    """An adapter's base is held as it was in training, unless the caller names a format."""
    return adapter.base.storage if adapter and asked == Storage() else asked


def _base(name: str, opened: Opened, storage: Storage, overrides: Overrides, settings: dict[str, Any]) -> Base:
    """What an adapter that is trained on this model must remember."""
    location, repository = opened.location, opened.location.repository
    if opened.adapter and location.path != opened.adapter.folder:
        name = opened.adapter.fields["base_model_name_or_path"]
    is_changed = overrides_for(opened.adapter, overrides) != Overrides()
    stored = open_checkpoint(location.path).config.to_dict() if is_changed else settings
    base = Base(name, **asdict(storage), config=changed_fields(stored, opened.checkpoint.config.to_dict()))
    if repository is None:
        return replace(base, path=str(location.path), fingerprint=fingerprint(opened.checkpoint.entries))
    return replace(base, revision=repository.revision, subfolder=repository.hub.subfolder)


def from_config(
    config: PreTrainedConfig,
    *,
    backend: str | None = "auto",
    exact: bool | None = False,
    dtype: str | torch.dtype | None = "auto",
    **others: Any,
) -> CausalLM:
    """A model with random weights, all trainable. The options are `from_pretrained`'s; "auto" is float32."""
    if not isinstance(config, PreTrainedConfig):
        raise ValueError(f"from_config needs a transformers config, not a {type(config).__name__}")
    own = stock_options.translate(others, dict(quantize=None, dtype=dtype, device="cpu"))
    if own["quantize"]:
        raise ValueError("from_config makes float weights; save the model, and load it with quantize")
    storage, target = options.storage_options(None, own["dtype"]), options.usable_device(own["device"])
    kernels = options.choose_kernels(backend, options.flag("exact", exact), target.type == "cpu")
    fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
    try:
        family, config, fields = Overrides(None, others).parse(fields, Path("config"))
        network = build(family, config, Path("config"))
        check_fits(sum(tensor.nbytes for tensor in network.parameters()), {})
        network = build(family, config, Path("config"), device="cpu")
    except CheckpointError as error:
        raise ValueError(str(error)) from error
    for module in network.modules():
        if isinstance(module, Matrix):
            nn.init.normal_(module.weight, std=getattr(config.get_text_config(), "initializer_range", 0.02))
    use_kernels(network, kernels)
    origin = Origin(None, fields, config.to_dict(), settings_of(network))
    model = model_class(family.model_type)(network, family, config, GenerationConfig.from_model_config(config), origin)
    return nn.Module.to(model, target, FLOAT_FORMATS.get(storage.dtype))


def load_tokenizer(
    name_or_path: str | os.PathLike,
    *,
    revision: str | None = None,
    cache_dir: str | os.PathLike | None = None,
    token: str | bool | None = None,
    local_files_only: bool | None = False,
    subfolder: str | None = "",
    gguf_file: str | None = None,
    force_download: bool | None = False,
) -> PreTrainedTokenizerBase:
    """The tokenizer, with its chat template, of anything that `from_pretrained` takes. It downloads no weights."""
    hub = options.hub_options(revision, cache_dir, token, local_files_only, subfolder, gguf_file, force_download)
    return open_tokenizer(name_or_path, hub)
