"""Runs the experts of transformers' own models on our kernels, using their weights in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moezoo.formats import FLOAT_FORMATS, Weight
from moezoo.models.family import FAMILIES
from moezoo.ops.activations import Activation, GeGLU, SquaredReLU, SwiGLU, kernel_form
from moezoo.ops.dispatch import Kernels, array, needs_torch
from moezoo.ops.matrices import handle

# By the class of transformers' `act_fn`.
GATED: dict[str, Activation] = dict(SiLU=SwiGLU(), SiLUActivation=SwiGLU(), GELUTanh=GeGLU(), NewGELUActivation=GeGLU())
UNGATED: dict[str, Activation] = dict(ReLUSquaredActivation=SquaredReLU())


def register_experts() -> None:
    """Lets stock transformers models take `experts_implementation="moezoo"`. The arithmetic is exact float32."""
    kernels = Kernels(exact=True)

    def experts_forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        ids, weights = sorted((*routing, *named_routing.values()), key=torch.is_floating_point)
        if not _can_serve(module, hidden_states, ids, weights):
            return type(module).forward.__wrapped__(module, hidden_states, ids, weights)  # their eager loop
        activation = _known_activation(module)
        inputs = hidden_states.float(), ids.long(), weights.float()
        out = _fused(kernels, module, activation, *inputs) if activation else _unfused(kernels, module, *inputs)
        return out.to(hidden_states.dtype)

    moe.ALL_EXPERTS_FUNCTIONS.register("moezoo", experts_forward)


def _can_serve(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    if getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False):
        return False
    matrices = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    plain = all(type(m) is nn.Parameter and m.dtype in FLOAT_FORMATS.values() and m.is_contiguous() for m in matrices)
    usable_input = (
        x.ndim == 2 and x.dtype in FLOAT_FORMATS.values() and ids.numel() > 0 and ids.max() < len(matrices[0])
    )
    return plain and bool(usable_input) and not needs_torch(x, weights, module)


def _known_activation(module: Any) -> Activation | None:
    if module.is_transposed or module.has_bias or not module.is_concatenated:
        return None
    gate = getattr(module._apply_gate, "__qualname__", "")
    if gate == "_default_apply_gate" or not module.has_gate:
        return (GATED if module.has_gate else UNGATED).get(type(module.act_fn).__name__)
    known = (family.reference.activations for family in FAMILIES.values())
    return next((activations[gate](module) for activations in known if gate in activations), None)


def _fused(kernels: Kernels, module: Any, activation: Activation, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate, up = module.gate_up_proj.chunk(2, 1) if module.has_gate else (None, module.up_proj)
    handles = [None if stack is None else handle(Weight.of(stack)) for stack in (gate, up, module.down_proj)]
    out = kernels.ops.experts(array(x), array(ids), array(weights), *handles, kernel_form(activation))
    return torch.from_numpy(out)


def _unfused(kernels: Kernels, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Our products around the module's own activation. This also serves GPT-OSS, whose matrices are transposed."""

    def project(x: Tensor, name: str) -> Tensor:
        stack = handle(Weight.of(getattr(module, name)))
        out = torch.from_numpy(kernels.ops.routed(array(x), array(ids), stack, module.is_transposed))
        return out + getattr(module, f"{name}_bias")[ids] if module.has_bias else out

    name, activation = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    hidden = activation(project(x[:, None], name).flatten(0, 1)).float()  # [token x top_k, inner]
    return (project(hidden.unflatten(0, ids.shape), "down_proj") * weights[..., None]).sum(1)
