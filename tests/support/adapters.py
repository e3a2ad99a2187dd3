"""LoRA adapters that are far from neutral, and their gradients."""

import zlib

import peft
import torch
from helpers import prompt

from moezoo.layers import Mamba2

ATTENTION = r".*layers\.\d+\.self_attn\.(q|k|v|o|q_a|q_b|kv_b)_proj"


def targets(model):
    """Every projection in the blocks, but Mamba's last, which PEFT refuses, and a grouped one, which it cannot run."""
    refused = [f"{name}.out_proj" for name, module in model.named_modules() if isinstance(module, Mamba2)]
    names = [name for name, _ in model.named_modules() if name.endswith("_proj") or ".in_proj_" in name]
    return [name for name in names if ".indexer." not in name and name not in refused and "o_a_proj" not in name]


def adapt(model, modules, seed=0, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=modules, task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            noise = torch.randn(
                parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
            )
            parameter.data.mul_(".lora_A." not in name).add_(0.05 * noise)
    return adapted.eval()


def gradients(model, **options):
    model.zero_grad()
    model(prompt(2, 21), labels=prompt(2, 21), **options).loss.backward()
    found = {name.replace(".language_model.", "."): parameter.grad for name, parameter in model.named_parameters()}
    return {name: gradient.clone() for name, gradient in found.items() if gradient is not None}
