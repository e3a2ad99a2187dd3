"""The layers that families are made of. Each `forward` is a straight line of modules and `moezoo.ops`."""

from moezoo.layers import peft_hook  # noqa: F401
from moezoo.layers.base import Layer
from moezoo.layers.cache import Cache, RecurrentState, TokenBuffer
from moezoo.layers.hyper_connection import HyperConnection, HyperHead
from moezoo.layers.linear import Embedding, Head, Linear
from moezoo.layers.mixers.attention import Attention, GatedAttention, WideNormAttention
from moezoo.layers.mixers.compressed_attention import CompressedAttention
from moezoo.layers.mixers.compressor import CompressedIndexer, Compressor
from moezoo.layers.mixers.convolution import ShortConvolution
from moezoo.layers.mixers.delta_attention import DeltaAttention, GatedDeltaNet
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice
from moezoo.layers.mixers.indexer import Indexer, PooledIndexer
from moezoo.layers.mixers.latent_attention import LatentAttention
from moezoo.layers.mixers.mamba import Mamba2
from moezoo.layers.mlp import MLP, Experts, GatedMLP
from moezoo.layers.moe import HashMoE, HashRouter, MoE, Router
from moezoo.layers.norm import LayerNorm, RMSNorm, ZeroCenteredRMSNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step
from moezoo.ops.activations import GeGLU, SquaredReLU, SwiGLU

__all__ = [
    "MLP",
    "Attention",
    "Cache",
    "CompressedAttention",
    "CompressedIndexer",
    "Compressor",
    "DeltaAttention",
    "Embedding",
    "Experts",
    "GatedAttention",
    "GatedDeltaNet",
    "GatedMLP",
    "GeGLU",
    "HashMoE",
    "HashRouter",
    "Head",
    "HeadLayout",
    "HeadSlice",
    "HyperConnection",
    "HyperHead",
    "Indexer",
    "LatentAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Mamba2",
    "MoE",
    "PooledIndexer",
    "RMSNorm",
    "RecurrentState",
    "Rope",
    "Router",
    "ShortConvolution",
    "SquaredReLU",
    "Step",
    "SwiGLU",
    "TokenBuffer",
    "WideNormAttention",
    "ZeroCenteredRMSNorm",
]
