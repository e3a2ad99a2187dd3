"""The layers that families are made of. Each defines its op in plain PyTorch, and calls a kernel where it may."""

from moezoo.layers.attention import Attention
from moezoo.layers.cache import Cache
from moezoo.layers.delta_attention import DeltaAttention
from moezoo.layers.hyper_connection import HyperConnection
from moezoo.layers.indexer import Indexer, PooledIndexer
from moezoo.layers.latent_attention import LatentAttention
from moezoo.layers.linear import Embedding, Head, Linear
from moezoo.layers.mamba import Mamba2
from moezoo.layers.mlp import Experts, GatedMLP, SwiGLU
from moezoo.layers.moe import MoE, Router
from moezoo.layers.norm import RMSNorm
from moezoo.layers.rope import Rope

__all__ = [
    "Attention",
    "Cache",
    "DeltaAttention",
    "Embedding",
    "Experts",
    "GatedMLP",
    "Head",
    "HyperConnection",
    "Indexer",
    "LatentAttention",
    "Linear",
    "Mamba2",
    "MoE",
    "PooledIndexer",
    "RMSNorm",
    "Rope",
    "Router",
    "SwiGLU",
]
