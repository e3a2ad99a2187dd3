"""Linear attention by the gated delta rule."""

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, RecurrentState
from moezoo.layers.linear import Linear
from moezoo.layers.mixers.convolution import ShortConvolution
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice, Rows, channels, length
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step


class DeltaAttention(Layer):
    """Kimi delta attention (KDA): a state S [key, value] that forgets by key channel and corrects its own errors.

    For each head, at each token:  S = exp(log_decay) * S;  S += k (beta * (v - S^T k))^T;  out = S^T q.
    """

    splits_among_ranks = True

    def __init__(
        self, width: int, heads: int, head_dim: int, *, kernel_size: int, norm_eps: float, lower_bound: float | None
    ) -> None:
        super().__init__()
        inner = heads * head_dim
        self.head_shape = heads, head_dim
        self.lower_bound = lower_bound  # of log_decay
        self.q_proj = Linear(width, inner)
        self.k_proj = Linear(width, inner)
        self.v_proj = Linear(width, inner)
        self.q_conv1d = ShortConvolution(inner, kernel_size)
        self.k_conv1d = ShortConvolution(inner, kernel_size)
        self.v_conv1d = ShortConvolution(inner, kernel_size)
        self.f_a_proj = Linear(width, head_dim)  # the forget gate, in low rank
        self.f_b_proj = Linear(head_dim, inner)
        self.A_log = parameter(heads)
        self.dt_bias = parameter(inner)
        self.b_proj = Linear(width, heads)
        self.g_a_proj = Linear(width, head_dim)  # the output gate, in low rank
        self.g_b_proj = Linear(head_dim, inner)
        self.o_norm = RMSNorm(head_dim, norm_eps)
        self.o_proj = Linear(inner, width)

    def new_cache(self) -> LayerCache:
        histories = {"q": self.q_conv1d.new_cache(), "k": self.k_conv1d.new_cache(), "v": self.v_conv1d.new_cache()}
        return histories | {"recurrent": RecurrentState(ops.delta_scan)}

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        q = self.q_conv1d(self.q_proj(x), step, cache["q"]).unflatten(-1, self.head_shape)
        k = self.k_conv1d(self.k_proj(x), step, cache["k"]).unflatten(-1, self.head_shape)
        v = self.v_conv1d(self.v_proj(x), step, cache["v"]).unflatten(-1, self.head_shape)
        q = l2_norm(q) * q.shape[-1] ** -0.5
        k = l2_norm(k)
        forget = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).unflatten(-1, self.head_shape)
        rate = ops.exp(self.A_log)[:, None]
        if self.lower_bound is None:
            log_decay = -rate * ops.softplus(forget)
        else:
            log_decay = self.lower_bound * ops.sigmoid(rate * forget)
        beta = ops.sigmoid(self.b_proj(x))
        out = ops.scan(cache["recurrent"], step, q, k, v, log_decay, beta)
        gate = ops.sigmoid(self.g_b_proj(self.g_a_proj(x)))
        return self.o_proj(self.o_norm(out).flatten(2) * gate)

    def head_layout(self) -> HeadLayout:
        return HeadLayout(self.head_shape[0], groups=self.head_shape[0])

    def keep_heads(self, own: HeadSlice) -> Rows:
        head_dim = self.head_shape[1]
        self.head_shape = length(own.heads), head_dim
        names = [*(f"{x}_{part}" for x in "qkv" for part in ("proj", "conv1d")), "f_b_proj", "g_b_proj", "dt_bias"]
        return dict(dict.fromkeys(names, channels(own.heads, head_dim)), A_log=own.heads, b_proj=own.heads)


class GatedDeltaNet(Layer):
    """The same rule with one decay a head. Consecutive value heads share a key head, and z gates the result."""

    splits_among_ranks = True
    sensitive = ("in_proj_b", "in_proj_a")  # tiny, and an error in a decay lasts for many tokens

    def __init__(
        self,
        width: int,
        *,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        kernel_size: int,
        norm_eps: float,
    ) -> None:
        super().__init__()
        if value_heads % key_heads:
            raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads evenly")
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.in_proj_q = Linear(width, key_heads * key_dim)
        self.in_proj_k = Linear(width, key_heads * key_dim)
        self.in_proj_v = Linear(width, value_heads * value_dim)
        self.in_proj_z = Linear(width, value_heads * value_dim)
        self.in_proj_b = Linear(width, value_heads)
        self.in_proj_a = Linear(width, value_heads)
        self.q_conv1d = ShortConvolution(key_heads * key_dim, kernel_size)
        self.k_conv1d = ShortConvolution(key_heads * key_dim, kernel_size)
        self.v_conv1d = ShortConvolution(value_heads * value_dim, kernel_size)
        self.A_log = parameter(value_heads)
        self.dt_bias = parameter(value_heads)
        self.norm = RMSNorm(value_dim, norm_eps)
        self.out_proj = Linear(value_heads * value_dim, width)

    def new_cache(self) -> LayerCache:
        histories = {"q": self.q_conv1d.new_cache(), "k": self.k_conv1d.new_cache(), "v": self.v_conv1d.new_cache()}
        return histories | {"recurrent": RecurrentState(ops.delta_scan)}

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        q, k, v, z = self.in_proj_q(x), self.in_proj_k(x), self.in_proj_v(x), self.in_proj_z(x)
        b, a = self.in_proj_b(x), self.in_proj_a(x)
        q = self.q_conv1d(q, step, cache["q"]).unflatten(-1, (-1, self.key_dim))
        k = self.k_conv1d(k, step, cache["k"]).unflatten(-1, (-1, self.key_dim))
        v = self.v_conv1d(v, step, cache["v"]).unflatten(-1, (-1, self.value_dim))
        q = l2_norm(q) * self.key_dim**-0.5
        log_decay = -ops.exp(self.A_log) * ops.softplus(a + self.dt_bias)
        out = ops.scan(cache["recurrent"], step, q, l2_norm(k), v, log_decay[..., None], ops.sigmoid(b))
        return self.out_proj(self.norm(out).flatten(2) * ops.silu(z))

    def head_layout(self) -> HeadLayout:
        return HeadLayout(len(self.A_log), groups=self.in_proj_k.shape[0] // self.key_dim, output="out_proj")

    def keep_heads(self, own: HeadSlice) -> Rows:
        return {
            **dict.fromkeys(("in_proj_q", "in_proj_k", "q_conv1d", "k_conv1d"), channels(own.groups, self.key_dim)),
            **dict.fromkeys(("in_proj_v", "in_proj_z", "v_conv1d"), channels(own.heads, self.value_dim)),
            **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), own.heads),
        }


def l2_norm(x: Tensor) -> Tensor:
    """x / sqrt(sum(x^2) + 1e-6)"""
    return ops.rms_norm(x, None, 1e-6 / x.shape[-1]) * x.shape[-1] ** -0.5
