"""The Mamba-2 mixer. For each head:  state = exp(log_decay) * state + x B^T;  y = state C.

Shapes: b batch, t and s tokens, g group, h head of a group, p channel of a head, n state size.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import silu, softplus

from moezoo.layers.base import Layer, needs_torch, parameter
from moezoo.layers.cache import LayerCache, RecurrentState
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.linear import Linear
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step
from moezoo.ops.native import Kernels

CHUNK = 64  # it changes only the rounding, so the config's size for GPUs is not used


def mamba_scan(
    state: Tensor | None,
    x: Tensor,
    log_decay: Tensor,
    B: Tensor,
    C: Tensor,
    chunk: int = CHUNK,
    kernels: Kernels | None = None,
) -> tuple[Tensor, Tensor]:
    """state [b g h p n], x [b t g h p], log_decay [b t g h], B and C [b t g n] -> y like x, and the new state"""
    if state is None:
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[-1])
    if kernels and not needs_torch(state, x, log_decay, B, C):
        return kernels.mamba(state, x, log_decay, B, C)
    outputs = []
    for inputs in zip(*(tensor.split(chunk, 1) for tensor in (x, log_decay, B, C)), strict=True):
        y, state = (_one_token if inputs[0].shape[1] == 1 else _one_chunk)(state, *inputs)
        outputs.append(y)
    return torch.cat(outputs, 1), state


def _one_token(state: Tensor, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()[:, 0, ..., None, None] + einsum(x, B, "b t g h p, b t g n -> b g h p n")
    return einsum(state, C, "b g h p n, b t g n -> b t g h p"), state


def _one_chunk(state: Tensor, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = rearrange(log_decay, "b t g h -> b g h t")
    # decay[t, s] carries token s to token t. Each span is summed afresh: differences of one long sum lose digits.
    decay = log_decay[..., None].expand(*log_decay.shape, x.shape[1]).tril(-1).cumsum(-2).exp().tril()
    from_start = log_decay.cumsum(-1).exp()
    # Within the chunk the mixer is attention, with C as queries and B as keys.
    scores = einsum(C, B, "b t g n, b s g n -> b g t s")[:, :, None] * decay
    inside = einsum(scores, x, "b g h t s, b s g h p -> b t g h p")
    carried = einsum(state, C, "b g h p n, b t g n -> b t g h p") * rearrange(from_start, "b g h t -> b t g h 1")
    x_at_end = x * rearrange(decay[..., -1, :], "b g h s -> b s g h 1")
    state = state * from_start[..., -1, None, None] + einsum(x_at_end, B, "b s g h p, b s g n -> b g h p n")
    return inside + carried, state


class Mamba2(Layer):
    def __init__(
        self,
        width: int,
        *,
        heads: int,
        head_width: int,
        groups: int,
        state_size: int,
        taps: int,
        in_bias: bool = False,
        conv_bias: bool = True,
        out_bias: bool = False,
        norm_eps: float | None = None,  # None: no norm
        norm_before_gate: bool = False,
        step_limits: Sequence[float] = (0.0, math.inf),
        multipliers: Sequence[float] = (1.0,) * 5,  # on z, x, B, C and dt
    ) -> None:
        super().__init__()
        if heads % groups:
            raise ValueError(f"{heads} Mamba heads do not divide into {groups} groups")
        inner, shared = heads * head_width, groups * state_size
        self.sizes, self.heads_shape = (inner, inner, shared, shared, heads), (groups, heads // groups)
        self.norm_before_gate, (self.least_step, self.most_step) = norm_before_gate, step_limits
        self.in_proj = Linear(width, sum(self.sizes), bias=in_bias)
        self.multipliers = [float(value) for value, _ in zip(multipliers, self.sizes, strict=True)]
        self.conv1d = ShortConvolution(inner + 2 * shared, taps, bias=conv_bias)
        self.dt_bias, self.A_log, self.D = parameter(heads), parameter(heads), parameter(heads, fill=1.0)
        self.norm = None if norm_eps is None else RMSNorm(inner, norm_eps, groups)
        self.out_proj = Linear(inner, width, bias=out_bias)

    @cached_property
    @torch.inference_mode(False)
    def channel_scales(self) -> Tensor:
        return torch.tensor(self.multipliers, dtype=torch.float32).repeat_interleave(torch.tensor(self.sizes))

    def new_cache(self) -> LayerCache:
        return {
            "convolution": self.conv1d.new_cache(),
            "recurrent": RecurrentState(partial(mamba_scan, kernels=self.kernels)),
        }

    def forward(self, u: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """u [batch, token, width] -> the same"""
        inner, _, shared, _, heads = self.sizes
        z, xBC, dt = (self.in_proj(u) * self.channel_scales.to(u.device)).split([inner, inner + 2 * shared, heads], -1)
        x, B, C = self.conv1d(xBC, step, cache["convolution"]).split([inner, shared, shared], -1)
        # A step of zero leaves the state as it is, which is what padding must do.
        dt = step.zero_padding(softplus(dt + self.dt_bias).clamp(self.least_step, self.most_step))
        by_head = *u.shape[:2], *self.heads_shape  # consecutive heads share a group's B and C
        x, B, C = x.view(*by_head, -1), B.view(*by_head[:3], -1), C.view(*by_head[:3], -1)
        log_decay = (dt * -self.A_log.exp()).view(by_head)
        y = cache["recurrent"].advance(step.past, x * dt.view(*by_head, 1), log_decay, B, C)
        y = y.addcmul(x, self.D.view(*self.heads_shape, 1)).flatten(2)
        if self.norm is None:
            return self.out_proj(y * silu(z))
        return self.out_proj(self.norm(y) * silu(z) if self.norm_before_gate else self.norm(y * silu(z)))
