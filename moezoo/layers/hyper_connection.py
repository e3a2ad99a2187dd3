"""Hyper-connections: a residual of several streams, which each token mixes in its own way."""

from typing import NamedTuple

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.linear import Linear


class Connection(NamedTuple):
    write: Tensor  # [batch, token, stream]
    mix: Tensor  # [batch, token, old stream, new stream]
    input: Tensor  # [batch, token, width], for the sublayer

    def update(self, streams: Tensor, output: Tensor) -> Tensor:
        return ops.mix_streams(self.mix, streams) + self.write[..., None] * output[:, :, None]


class HyperConnection(Layer):
    """Computes a token's `read`, `write` and `mix` from all its streams.

    Sinkhorn's iteration makes `mix` nearly doubly stochastic, so that it neither amplifies a stream nor loses one:
    a softmax of each row, plus eps; then the columns are divided by their sums plus eps, `rounds` times, and between
    those the rows are.
    """

    def __init__(self, width: int, streams: int, *, norm_eps: float, eps: float, rounds: int) -> None:
        super().__init__()
        self.sizes = streams, streams, streams**2
        self.norm_eps = norm_eps
        self.eps = eps
        self.rounds = rounds
        self.fn = Linear(streams * width, sum(self.sizes), quantizable=False)
        self.base = parameter(sum(self.sizes))
        self.scale = parameter(3, fill=1.0)

    @ops.replayable
    def forward(self, streams: Tensor) -> Connection:
        """streams [batch, token, stream, width]"""
        read, write, mix = self.fn(ops.rms_norm(streams.flatten(2), None, self.norm_eps)).split(self.sizes, -1)
        read_base, write_base, mix_base = self.base.split(self.sizes)
        read = ops.sigmoid(read * self.scale[0] + read_base) + self.eps
        write = 2 * ops.sigmoid(write * self.scale[1] + write_base)
        mix = (mix * self.scale[2] + mix_base).unflatten(-1, (streams.shape[2], -1))
        x = ops.mix_streams(read[..., None], streams)[:, :, 0]
        return Connection(write, ops.sinkhorn(mix, self.rounds, self.eps), x)


class HyperHead(Layer):
    """Joins the streams for the head, as a `HyperConnection` reads them for a sublayer."""

    def __init__(self, width: int, streams: int, *, norm_eps: float, eps: float) -> None:
        super().__init__()
        self.norm_eps = norm_eps
        self.eps = eps
        self.fn = Linear(streams * width, streams, quantizable=False)
        self.base = parameter(streams)
        self.scale = parameter(1, fill=1.0)

    @ops.replayable
    def forward(self, streams: Tensor) -> Tensor:
        """streams [batch, token, stream, width] -> [batch, token, width]"""
        logits = self.fn(ops.rms_norm(streams.flatten(2), None, self.norm_eps))
        read = ops.sigmoid(logits * self.scale + self.base) + self.eps
        return ops.mix_streams(read[..., None], streams)[:, :, 0]
