"""Hyper-connections: the residual is several streams, and each token decides how a sublayer reads and writes them."""

from typing import NamedTuple

from einops import einsum
from torch import Tensor

from moezoo.layers.base import Layer, parameter
from moezoo.layers.linear import Linear
from moezoo.layers.norm import unit_rms


class Connection(NamedTuple):
    write: Tensor  # [batch, token, stream]
    mix: Tensor  # [batch, token, old stream, new stream]
    input: Tensor  # [batch, token, width], for the sublayer

    def update(self, streams: Tensor, output: Tensor) -> Tensor:
        kept = einsum(self.mix, streams, "b t old new, b t old w -> b t new w")
        return kept + einsum(self.write, output, "b t stream, b t w -> b t stream w")


class HyperConnection(Layer):
    def __init__(self, width: int, streams: int, *, norm_eps: float, eps: float, rounds: int) -> None:
        super().__init__()
        self.sizes, self.norm_eps, self.eps, self.rounds = [streams, streams, streams**2], norm_eps, eps, rounds
        self.fn = Linear(streams * width, sum(self.sizes), quantizable=False)
        self.base, self.scale = parameter(sum(self.sizes)), parameter(3, fill=1.0)

    def forward(self, streams: Tensor) -> Connection:
        """streams [batch, token, stream, width]"""
        logits = self.fn(unit_rms(streams.flatten(2), self.norm_eps)).split(self.sizes, -1)
        read, write, mix = (x * a + b for x, a, b in zip(logits, self.scale, self.base.split(self.sizes), strict=True))
        x = einsum(read.sigmoid() + self.eps, streams, "b t stream, b t stream w -> b t w")
        return Connection(2 * write.sigmoid(), self.doubly_stochastic(mix.unflatten(-1, (streams.shape[2], -1))), x)

    def doubly_stochastic(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration. Rows and columns that sum to one neither amplify a stream nor lose it."""
        mix = logits.softmax(-1) + self.eps
        for axis in [-2] + [-1, -2] * (self.rounds - 1):
            mix = mix / (mix.sum(axis, keepdim=True) + self.eps)
        return mix
