"""Blocks, a decoder and a draft layer whose residual is several streams, which hyper-connections read and write."""

from dataclasses import dataclass

from einops import repeat
from torch import Tensor, nn

from moezoo import ops
from moezoo.layers import Cache, Embedding, HyperConnection, HyperHead, Linear, RMSNorm, Step
from moezoo.layers.cache import LayerCache
from moezoo.models.decoder import EVERY_TOKEN, Block, Decoder, DraftLayer, Kept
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
    def forward(self, streams: Tensor, step: Step, cache: LayerCache, kept: Kept = EVERY_TOKEN) -> Tensor:
        """streams [batch, token, stream, width] -> the same"""
        connection = self.hc_attn(streams)
        streams = connection.update(streams, self.mix(connection.input, step, cache))[:, kept]
        connection = self.hc_ffn(streams)
        return connection.update(streams, self.feed_forward(connection.input, step))


def hyper_head(c: StreamConfig) -> HyperHead:
    return HyperHead(c.hidden_size, c.hc_mult, norm_eps=c.rms_norm_eps, eps=c.hc_eps)


class StreamDecoder(Decoder):
    """Each stream starts as the embedding. The head gets their mean or, with `learnt_head`, a learnt mix."""

    def __init__(self, c: StreamConfig, blocks: list[Block], *, learnt_head: bool = False) -> None:
        super().__init__(Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.rms_norm_eps), None)
        self.streams = c.hc_mult
        self.hc_head = hyper_head(c) if learnt_head else None

    @ops.replayable
    def enter(self, x: Tensor) -> Tensor:
        return repeat(x, "batch token width -> batch token stream width", stream=self.streams)

    @ops.replayable
    def leave(self, x: Tensor) -> Tensor:
        if self.hc_head:
            return self.hc_head(x)
        first, *others = x.unbind(2)
        return sum(others, first) * (1 / self.streams)


class StreamDraftLayer(DraftLayer):
    """Its state is the streams, before any head. Each is projected alone, and gets the projected embedding added."""

    reads_residual = True

    def __init__(self, c: StreamConfig, block: Block) -> None:
        super().__init__(block, c.hidden_size, c.rms_norm_eps)
        del self.eh_proj
        self.e_proj = Linear(c.hidden_size, c.hidden_size)
        self.h_proj = Linear(c.hidden_size, c.hidden_size)
        self.hc_head = hyper_head(c)

    @ops.replayable
    def forward(self, hidden: Tensor, embeddings: Tensor, step: Step, cache: Cache | None = None) -> Tensor:
        """hidden [batch, token, stream, width], embeddings [batch, token, width] -> like hidden"""
        streams = self.h_proj(self.hnorm(hidden)) + self.e_proj(self.enorm(embeddings))[:, :, None]
        return self.block(streams, step, self.block.new_cache() if cache is None else cache.layers[0])

    def head_input(self, state: Tensor) -> Tensor:
        return self.norm(self.hc_head(state))
