"""One file for each op: its PyTorch definition, with its native form beside it. `dispatch.py` chooses between them."""

from moezoo.ops.attention import attention
from moezoo.ops.compression import compress, compressed_attention
from moezoo.ops.convolution import convolution
from moezoo.ops.delta import delta_scan
from moezoo.ops.elementwise import exp, gelu_tanh, sigmoid, silu, softplus
from moezoo.ops.grouped_linear import grouped_linear
from moezoo.ops.latent_attention import latent_attention
from moezoo.ops.linear import embedding, linear
from moezoo.ops.mamba import mamba_scan
from moezoo.ops.marks import replayable
from moezoo.ops.mlp import dense_mlp, experts
from moezoo.ops.norm import layer_norm, rms_norm
from moezoo.ops.per_sequence import for_each_sequence, token_by_token
from moezoo.ops.recurrence import scan
from moezoo.ops.rope import angles, rope
from moezoo.ops.route import route, route_by_table
from moezoo.ops.routed import routed_linear
from moezoo.ops.selection import all_within, pool_keys, select_keys
from moezoo.ops.store import store
from moezoo.ops.streams import mix_streams, sinkhorn

__all__ = [
    "all_within",
    "angles",
    "attention",
    "compress",
    "compressed_attention",
    "convolution",
    "delta_scan",
    "dense_mlp",
    "embedding",
    "exp",
    "experts",
    "for_each_sequence",
    "gelu_tanh",
    "grouped_linear",
    "latent_attention",
    "layer_norm",
    "linear",
    "mamba_scan",
    "mix_streams",
    "pool_keys",
    "replayable",
    "rms_norm",
    "rope",
    "route",
    "route_by_table",
    "routed_linear",
    "scan",
    "select_keys",
    "sigmoid",
    "silu",
    "sinkhorn",
    "softplus",
    "store",
    "token_by_token",
]
