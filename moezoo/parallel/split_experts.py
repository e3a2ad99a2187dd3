"""Experts that live in two places: some with the rest of the model, and the others in CPU memory."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Self

import torch
from torch import Tensor, nn

from moezoo.layers.mlp import Experts
from moezoo.layers.moe import MoE
from moezoo.ops.dispatch import active_kernels, run_with


@cache
def _cpu_worker(process: int) -> ThreadPoolExecutor:
    """The kernels release the GIL, so they run on this thread while the caller's drives the device.

    A forked process has none of its parent's threads, so each process has its own.
    """
    return ThreadPoolExecutor(1, thread_name_prefix="moezoo-experts")


class SplitExperts(nn.Module):
    """Each part holds the experts of its list of ids, in that order. An expert in both lists runs on the device."""

    def __init__(
        self, on_device: Experts | None, device_ids: Sequence[int], on_cpu: Experts | None, cpu_ids: Sequence[int]
    ) -> None:
        super().__init__()
        self.on_device = on_device
        self.on_cpu = on_cpu
        self.count = len({*device_ids, *cpu_ids})
        places = {expert: i for ids in (cpu_ids, device_ids) for i, expert in enumerate(ids)}
        self.places = torch.tensor([places[expert] for expert in range(self.count)], device="cpu")
        self.is_on_device = torch.tensor([expert in device_ids for expert in range(self.count)], device="cpu")

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts

        `meanwhile` is more work for the device, to start while the CPU is busy.
        """
        ids = ids.cpu()
        inferring = torch.is_inference_mode_enabled()
        wants_grad = torch.is_grad_enabled()

        def run(part: Experts | None, chosen: Tensor, x: Tensor, weights: Tensor) -> Tensor:
            with torch.inference_mode(inferring), torch.set_grad_enabled(wants_grad):  # modes belong to a thread
                if part is None:
                    return torch.zeros_like(x)
                if chosen.all():
                    return part(x, self.places[ids], weights)
                tokens, slots = torch.where(chosen)
                results = part(x[tokens], self.places[ids[tokens, slots], None], weights[tokens, slots, None])
                return torch.zeros_like(x).index_add(0, tokens.to(x.device), results)

        on_device = self.is_on_device[ids]
        worker = _cpu_worker(os.getpid())
        from_cpu = worker.submit(run_with, active_kernels(), run, self.on_cpu, ~on_device, x.cpu(), weights.cpu())
        # The device's experts run their PyTorch definition, even where the device is the CPU.
        from_device = run_with(None, run, self.on_device, on_device, x, weights)
        if meanwhile:
            meanwhile()
        return from_device + from_cpu.result().to(x.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(device)` leaves the CPU's experts where they are."""
        if self.on_device is not None:
            self.on_device._apply(fn)
        return self


class SplitMoE(MoE):
    """Runs the shared experts on the device while the CPU works on its routed ones."""

    def forward(self, x: Tensor) -> Tensor:
        if self.shared_experts is None or not isinstance(self.experts, SplitExperts):
            return super().forward(x)
        tokens = x.flatten(0, -2)
        shared_experts = self.shared_experts
        shared: list[Tensor] = []
        routed = self.experts(tokens, *self.router(tokens), meanwhile=lambda: shared.append(shared_experts(x)))
        return routed.view_as(x) + shared[0]


class NoShare(nn.Module):
    """Stands for an MLP, or experts, too narrow to give this rank a share."""

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        return torch.zeros_like(x)
