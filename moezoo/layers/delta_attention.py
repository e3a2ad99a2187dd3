"""Kimi delta attention (KDA): linear attention whose state forgets by key channel and corrects its own errors.

For each head:  S = exp(log_decay) * S;  S += k (beta * (v - S^T k))^T;  output S^T q.
Shapes: b batch, t and s tokens, h head, k key channel, v value channel.
"""

from functools import partial

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import softplus

from moezoo.layers.base import Layer, needs_torch, parameter
from moezoo.layers.cache import LayerCache, RecurrentState
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.linear import Linear
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step
from moezoo.ops.native import Kernels

CHUNK = 16  # a chunk holds a decay for every pair of tokens and every channel


def delta_scan(
    state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    chunk: int = CHUNK,
    kernels: Kernels | None = None,
) -> tuple[Tensor, Tensor]:
    """state [b h k v]; q, k and log_decay [b t h k]; v [b t h v]; beta [b t h] -> outputs like v, and the new state"""
    if state is None:
        state = v.new_zeros(len(v), *k.shape[2:], v.shape[-1])
    if kernels and not needs_torch(state, q, k, v, log_decay, beta):
        return kernels.delta(state, q, k, v, log_decay, beta)
    outputs = []
    by_head = (tensor.transpose(1, 2).split(chunk, 2) for tensor in (q, k, v, log_decay, beta[..., None]))
    for inputs in zip(*by_head, strict=True):
        out, state = (_one_token if inputs[0].shape[2] == 1 else _one_chunk)(state, *inputs)
        outputs.append(out)
    return rearrange(torch.cat(outputs, 2), "b h t v -> b t h v"), state


def _one_token(S: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    S = S * log_decay.exp().mT
    S = S + k.mT @ (beta * (v - k @ S))
    return q @ S, S


def _one_chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    total = log_decay.cumsum(2)
    # Key s as token t sees it. Only exponents of at most 0 are used, so nothing overflows.
    faded = k[:, :, None] * (total[:, :, :, None] - total[:, :, None]).clamp(max=0).exp()
    key_overlap, scores = (einsum(x, faded, "b h t k, b h t s k -> b h t s").tril() for x in (k, q))
    # Each token's correction depends on those before it: a triangular system.
    errors = beta * (v - (k * total.exp()) @ S)
    corrections = torch.linalg.solve_triangular(beta * key_overlap, errors, upper=False, unitriangular=True)
    out = (q * total.exp()) @ S + scores @ corrections
    return out, S * total[:, :, -1, :, None].exp() + faded[:, :, -1].mT @ corrections


class DeltaAttention(Layer):
    def __init__(
        self, width: int, heads: int, head_width: int, *, taps: int, norm_eps: float, least_log_decay: float | None
    ) -> None:
        super().__init__()
        inner, self.heads, self.least_log_decay = heads * head_width, heads, least_log_decay
        self.q_proj, self.k_proj, self.v_proj = (Linear(width, inner) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(inner, taps) for _ in range(3))
        self.f_a_proj, self.f_b_proj = Linear(width, head_width), Linear(head_width, inner)  # forget gate
        self.A_log, self.dt_bias = parameter(heads), parameter(inner)
        self.b_proj = Linear(width, heads)
        self.g_a_proj, self.g_b_proj = Linear(width, head_width), Linear(head_width, inner)  # output gate
        self.o_norm = RMSNorm(head_width, norm_eps)
        self.o_proj = Linear(inner, width)

    def new_cache(self) -> LayerCache:
        histories = {name: self.q_conv1d.new_cache() for name in "qkv"}
        return histories | {"recurrent": RecurrentState(partial(delta_scan, kernels=self.kernels))}

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        by_head = *x.shape[:2], self.heads, -1
        q = _unit_length(self.q_conv1d(self.q_proj(x), step, cache["q"]).view(by_head))
        k = _unit_length(self.k_conv1d(self.k_proj(x), step, cache["k"]).view(by_head))
        v = self.v_conv1d(self.v_proj(x), step, cache["v"]).view(by_head)
        forget, rate = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).view(by_head), self.A_log.exp()[:, None]
        if self.least_log_decay is None:
            log_decay = -rate * softplus(forget)
        else:
            log_decay = self.least_log_decay * torch.sigmoid(rate * forget)
        beta = step.zero_padding(self.b_proj(x).sigmoid())  # padding writes nothing
        out = cache["recurrent"].advance(step.past, q * q.shape[-1] ** -0.5, k, v, log_decay, beta)
        return self.o_proj(self.o_norm(out).flatten(2) * self.g_b_proj(self.g_a_proj(x)).sigmoid())


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
