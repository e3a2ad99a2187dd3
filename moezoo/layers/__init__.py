"""The layers that families are made of. Each `forward` is a straight line of modules and `moezoo.ops`."""

from importlib import import_module

from moezoo.layers.attention import Attention
from moezoo.layers.cache import Cache
from moezoo.layers.indexer import Indexer
from moezoo.layers.latent_attention import LatentAttention
from moezoo.layers.linear import Embedding, Head, Linear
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

# Layers that one family alone uses are in its file. They are public under these names too.
_FAMILY_LAYERS = {
    "DeltaAttention": "glm5_next",
    "HyperConnection": "glm5_next",
    "Mamba2": "falcon_h1",
    "PooledIndexer": "glm5_next",
}


def __getattr__(name: str) -> type:
    if name not in _FAMILY_LAYERS:
        raise AttributeError(f"module 'moezoo.layers' has no attribute {name!r}")
    return getattr(import_module(f"moezoo.models.{_FAMILY_LAYERS[name]}"), name)
