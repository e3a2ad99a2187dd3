"""PEFT has no register of layers beyond each config's own, so its LoRA layer becomes ours as it wraps one of ours."""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from moezoo.layers.linear import Matrix


def _adopt_adapter(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if type(child).__module__.startswith("peft.") and isinstance(getattr(child, "base_layer", None), Matrix):
        from moezoo.layers.lora import adopt  # here, since PEFT is optional

        assert child is not None
        adopt(child)


register_module_module_registration_hook(_adopt_adapter)
