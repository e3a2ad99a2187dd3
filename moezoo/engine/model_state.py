"""Whether a model still computes what it did, and so whether the caches that it has filled may be reused."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moezoo.layers.base import TORCHS_OWN, Layer
from moezoo.loaders.files import bytes_of
from moezoo.loaders.settings import settings_of

HASHED_BYTES = 1 << 26  # at a time, by one thread
KEYED_MEMBERS = "_format", "_block", "scaling"  # that `settings_of` leaves out: a matrix's format, an adapter's scale
PACKAGE = Path(__file__).parents[1]


def model_state(model: nn.Module) -> list[object]:
    """Differs after a change to a module, a hook, a layer's setting, or a weight, in place or not."""
    facts: list[object] = [RemovableHandle.next_id]  # which also shows a hook that has come and gone
    for module in model.modules():
        facts += id(module), type(module), len(module._forward_hooks), len(module._forward_pre_hooks)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                facts += tensor.data_ptr(), tensor.is_inference() or tensor._version
        if isinstance(module, Layer):  # another module may count its calls in an attribute
            facts += [_setting(value) for name, value in vars(module).items() if name not in TORCHS_OWN]
    return facts


def _setting(value: object) -> object:
    if isinstance(value, dict | list):
        return list(map(_setting, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else id(value)


def model_digest(model: Any) -> bytes:
    """The same in another process only if the model fills its caches alike there. It reads every weight once."""
    kernels = model.model.kernels
    tensors = [*model.named_parameters(), *model.named_buffers()]
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    facts = [
        config,
        settings_of(model),
        [
            (name, type(module).__name__, *map(vars(module).get, KEYED_MEMBERS))
            for name, module in model.named_modules()
        ],
        [(name, tensor.dtype, tensor.shape) for name, tensor in tensors],
        [kernels and (kernels.isa, kernels.exact), model.model.cache_dtype, model.device.type, torch.__version__],
        model.ranks and (model.ranks.rank, model.ranks.size),
    ]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode())
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.so")]):  # another build may compute otherwise
        digest.update(path.read_bytes())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        parts = [part for _, own in tensors for part in own.detach().flatten().split(HASHED_BYTES // own.itemsize)]
        digest.update(b"".join(pool.map(_hashed, parts)))
    return digest.digest()


def _hashed(values: Tensor) -> bytes:
    return hashlib.sha256(bytes_of(values.cpu()) if len(values) else b"").digest()
