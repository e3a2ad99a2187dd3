"""Whether a model still computes what it did, and so whether the caches that it has filled may be reused."""

from torch import nn
from torch.utils.hooks import RemovableHandle

from moezoo.layers.base import TORCHS_OWN, Layer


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
