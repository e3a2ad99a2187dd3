"""Blocks and a decoder whose residual is several streams, which hyper-connections read and write."""

from dataclasses import dataclass

from einops import repeat
from torch import Tensor, nn

from moezoo import ops
from moezoo.layers import Embedding, HyperConnection, RMSNorm, Step
from moezoo.layers.cache import LayerCache
from moezoo.models.decoder import Block, Decoder
from moezoo.models.family import BaseConfig


@dataclass(frozen=True, kw_only=True)
class StreamConfig(BaseConfig):
    hc_mult: int  # the number of streams
    hc_eps: float
    hc_sinkhorn_iters: int


class StreamBlock(Block):
    def __init__(self, c: StreamConfig, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(self_attn, mlp, c.hidden_size, c.rms_norm_eps)
        sizes = c.hidden_size, c.hc_mult
        self.hc_attn = HyperConnection(*sizes, norm_eps=c.rms_norm_eps, eps=c.hc_eps, rounds=c.hc_sinkhorn_iters)
        self.hc_ffn = HyperConnection(*sizes, norm_eps=c.rms_norm_eps, eps=c.hc_eps, rounds=c.hc_sinkhorn_iters)

    @ops.replayable
    def forward(self, streams: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """streams [batch, token, stream, width] -> the same"""
        connection = self.hc_attn(streams)
        streams = connection.update(streams, self.mix(connection.input, step, cache))
        connection = self.hc_ffn(streams)
        return connection.update(streams, self.feed_forward(connection.input, step))


class StreamDecoder(Decoder):
    def __init__(self, c: StreamConfig, blocks: list[Block]) -> None:
        super().__init__(Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.rms_norm_eps), None)
        self.streams = c.hc_mult

    @ops.replayable
    def enter(self, x: Tensor) -> Tensor:
        return repeat(x, "batch token width -> batch token stream width", stream=self.streams)

    @ops.replayable
    def leave(self, x: Tensor) -> Tensor:
        first, *others = x.unbind(2)
        return sum(others, first) * (1 / self.streams)
