"""Experts that live in two places: some with the rest of the model, and the others in CPU memory."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from moezoo.layers.mlp import Experts
from moezoo.layers.moe import MoE
from moezoo.ops.dispatch import active_kernels, run_with
from moezoo.ops.marks import only_computes
from moezoo.ops.matrices import is_bare
from moezoo.parallel.streaming import TURN, Streamer, copy_of, helper_thread

SWAP_TOKENS = 64  # routed between two chances to swap
HALF_LIFE = 1024  # tokens, after which a choice counts half
SWAP_MARGIN = 1.25  # how much busier a newcomer must be, so that two rivals are not copied back and forth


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
        self.streamer: Streamer | None = None
        self.layer = 0  # as the streamer counts them
        self.load: Tensor | None = None  # [expert]: fading counts of choices, if the device's experts follow them
        self.unheeded = 0  # tokens since the last chance to swap

    def stream_through(self, streamer: Streamer) -> None:
        if self.on_cpu is not None:
            self.layer = streamer.add(self.on_cpu)
            self.streamer = streamer

    def follow_routing(self, first_ids: list[int], device: torch.device) -> None:
        """The CPU holds every expert, and the device gets copies."""
        assert self.on_cpu is not None and not self.is_on_device.any()
        self.on_device = copy_of(self.on_cpu, first_ids, device)
        self.places[first_ids] = torch.arange(len(first_ids), device="cpu")
        self.is_on_device[first_ids] = True
        self.load = torch.zeros(self.count, device="cpu")

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], None] | None = None) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts

        `meanwhile` is more work for the device, to start while the CPU is busy.
        """
        if not ((ids := ids.cpu()) >= 0).all() or not (ids < self.count).all():
            raise ValueError(f"an expert id is outside 0 to {self.count - 1}")
        has_gradients = torch.is_grad_enabled() and (x.requires_grad or _is_trained(self))
        may_copy = (self.streamer or self.load is not None) and not has_gradients and self._is_copyable()
        with TURN if may_copy else nullcontext():
            if may_copy and self.load is not None:
                self._follow(ids, self.load)
            if may_copy and self.streamer and len(x) >= self.streamer.threshold:
                return self._streamed(x, ids, weights, meanwhile, self.streamer)
            if may_copy and self.streamer:
                self.streamer.forget()
            return self._side_by_side(x, ids, weights, meanwhile)

    def _side_by_side(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], None] | None) -> Tensor:
        """The kernels release the GIL, so they run on another thread while the caller's drives the device."""
        inferring = torch.is_inference_mode_enabled()
        wants_grad = torch.is_grad_enabled()
        on_device = self.is_on_device[ids]
        places = self.places[ids]

        def on_cpu(x: Tensor, weights: Tensor) -> Tensor:
            with torch.inference_mode(inferring), torch.set_grad_enabled(wants_grad):  # modes belong to a thread
                return _partly(self.on_cpu, ~on_device, x, places, weights)

        worker = helper_thread(os.getpid(), "experts")
        from_cpu = worker.submit(run_with, active_kernels(), on_cpu, x.cpu(), weights.cpu())
        # Where the device is the CPU, its experts run their definition and leave the kernels' threads to the others.
        kernels = None if x.is_cpu else active_kernels()
        from_device = run_with(kernels, _partly, self.on_device, on_device, x, places, weights)
        if meanwhile:
            meanwhile()
        return from_device + from_cpu.result().to(x.device)

    def _streamed(
        self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Callable[[], None] | None, streamer: Streamer
    ) -> Tensor:
        on_device = self.is_on_device[ids]
        places = self.places[ids]
        out = _partly(self.on_device, on_device, x, places, weights)
        if meanwhile:
            meanwhile()
        if self.layer == 0:
            streamer.forget()
        with closing(streamer.visit(self.layer, x.device)) as pieces:
            for span, visitors in pieces:
                chosen = ~on_device & (places >= span.start) & (places < span.stop)
                out += _partly(visitors, chosen, x, places - span.start, weights)
                del visitors
        return out

    def _is_copyable(self) -> bool:
        """A copy would lack a hook or an adapter."""
        parts = [part for part in (self.on_cpu, self.on_device) if part is not None]
        is_streamed = self.streamer is None or self.streamer.layers[self.layer] is self.on_cpu
        return is_streamed and all(
            only_computes(part, "experts") and all(map(is_bare, part.children())) for part in parts
        )

    def _follow(self, ids: Tensor, load: Tensor) -> None:
        """Swaps by the earlier passes' counts, and then adds this one's."""
        if self.unheeded >= SWAP_TOKENS:
            self.unheeded = 0
            by_load = load.argsort(stable=True)
            idlest = by_load[self.is_on_device[by_load]].tolist()
            busiest = by_load[~self.is_on_device[by_load]].flip(0).tolist()
            for leaving, coming in zip(idlest, busiest, strict=False):
                if load[coming] <= SWAP_MARGIN * load[leaving]:
                    break
                self._swap(leaving, coming)
        self.load = load * 0.5 ** (len(ids) / HALF_LIFE) + ids.flatten().bincount(minlength=self.count)
        self.unheeded += len(ids)

    def _swap(self, leaving: int, coming: int) -> None:
        """In an order that leaves every expert right if it is interrupted."""
        assert self.on_cpu is not None and self.on_device is not None
        slot = int(self.places[leaving])
        self._move(leaving, leaving, False)
        sources = self.on_cpu.state_dict()
        with torch.inference_mode():  # in which a tensor of either mode can be written to
            for name, target in self.on_device.state_dict().items():
                target.data[slot].copy_(sources[name][coming])  # through `data`, since it is no edit of the model
        self._move(coming, slot, True)

    def _move(self, expert: int, place: int, is_on_device: bool) -> None:
        places, flags = self.places.clone(), self.is_on_device.clone()
        places[expert] = place
        flags[expert] = is_on_device
        vars(self).update(places=places, is_on_device=flags)  # at once

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(device)` leaves the CPU's experts where they are."""
        if self.on_device is not None:
            self.on_device._apply(fn)
        return self


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _partly(experts: Experts | None, chosen: Tensor, x: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over the `chosen` [token, top_k] alone. `chosen` and `places` are on the CPU."""
    if experts is None or not chosen.any():
        return torch.zeros_like(x)
    if chosen.all():
        return experts(x, places, weights)
    tokens, slots = (index.to(x.device) for index in torch.where(chosen))
    results = experts(x[tokens], places[chosen][:, None], weights[tokens, slots, None])
    return torch.zeros_like(x).index_add(0, tokens, results)


class SplitMoE(MoE):
    """Runs the shared experts on the device while the CPU works on its routed ones."""

    def forward(self, x: Tensor) -> Tensor:
        if self.shared_experts is None or not isinstance(self.experts, SplitExperts):
            return super().forward(x)
        tokens = x.flatten(0, -2)
        shared: list[Tensor] = []
        routed = self.experts(tokens, *self.router(tokens), meanwhile=lambda: shared.append(self.shared(x)))
        return routed.view_as(x) + shared[0]


class NoShare(nn.Module):
    """Stands for an MLP, or experts, too narrow to give this rank a share."""

    def forward(self, x: Tensor, *routing: Tensor) -> Tensor:
        return torch.zeros_like(x)
