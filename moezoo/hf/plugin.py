"""Runs the experts of transformers' own models on our kernels, using their weights in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moezoo.formats import FLOAT_FORMATS, Weight
from moezoo.layers import SwiGLU
from moezoo.models.family import FAMILIES
from moezoo.ops.dispatch import Kernels, array, needs_torch
from moezoo.ops.matrices import handle


def register_experts() -> None:
    """Lets stock transformers models take `experts_implementation="moezoo"`. The arithmetic is exact float32."""
    kernels = Kernels(exact=True)

    def experts_forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        ids, weights = sorted((*routing, *named_routing.values()), key=torch.is_floating_point)
        if not _can_serve(module, hidden_states, ids, weights):
            return type(module).forward.__wrapped__(module, hidden_states, ids, weights)  # their eager loop
        activation = _known_activation(module)
        inputs = hidden_states.float(), ids.long(), weights.float()
        out = (
            _expert_by_expert(kernels, module, *inputs)
            if activation is None
            else _fused(kernels, module, activation, *inputs)
        )
        return out.to(hidden_states.dtype)

    moe.ALL_EXPERTS_FUNCTIONS.register("moezoo", experts_forward)


def _can_serve(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> bool:
    if (
        not module.has_gate
        or getattr(module, "has_post_expert_norm", False)
        or getattr(module, "_is_expert_parallel", False)
    ):
        return False
    matrices = module.gate_up_proj, module.down_proj
    plain = all(type(m) is nn.Parameter and m.dtype in FLOAT_FORMATS.values() and m.is_contiguous() for m in matrices)
    usable_input = (
        x.ndim == 2 and x.dtype in FLOAT_FORMATS.values() and ids.numel() > 0 and ids.max() < len(matrices[0])
    )
    return plain and bool(usable_input) and not needs_torch(x, weights, module)


def _known_activation(module: Any) -> SwiGLU | None:
    gate = getattr(module._apply_gate, "__qualname__", "")
    if module.is_transposed or module.has_bias or not module.is_concatenated:
        return None
    if gate == "_default_apply_gate" and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
        return SwiGLU()
    known = (family.reference.activations for family in FAMILIES.values())
    return next((activations[gate](module) for activations in known if gate in activations), None)


def _fused(kernels: Kernels, module: Any, activation: SwiGLU, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    handles = [handle(Weight.of(stack)) for stack in (*module.gate_up_proj.chunk(2, 1), module.down_proj)]
    return torch.from_numpy(kernels.ops.experts(array(x), array(ids), array(weights), *handles, activation))


def _expert_by_expert(kernels: Kernels, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Our products around the module's own activation. This also serves GPT-OSS, whose matrices are transposed."""

    def project(x: Tensor, name: str, expert: int) -> Tensor:
        matrix = getattr(module, name)[expert]
        if module.is_transposed:
            product = kernels.ops.head_linear(array(x[:, None]), handle(Weight.of(matrix)), 0, len(matrix), True)[:, 0]
        else:
            product = kernels.ops.linear(array(x), handle(Weight.of(matrix)))
        out = torch.from_numpy(product)
        return out + getattr(module, f"{name}_bias")[expert] if module.has_bias else out

    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        hidden = module._apply_gate(project(x[tokens], "gate_up_proj", expert)).float()
        out.index_add_(0, tokens, project(hidden, "down_proj", expert) * weights[tokens, slots, None])
    return out
