"""One file for each op: its PyTorch definition, with its native form beside it. `dispatch.py` chooses between them."""

from moezoo.ops.attention import attention
from moezoo.ops.convolution import convolution
from moezoo.ops.elementwise import exp, sigmoid, silu, softplus
from moezoo.ops.latent_attention import latent_attention
from moezoo.ops.linear import embedding, linear
from moezoo.ops.mlp import experts, gated_mlp
from moezoo.ops.norm import layer_norm, rms_norm
from moezoo.ops.recurrence import scan
from moezoo.ops.rope import angles, rope
from moezoo.ops.route import route
from moezoo.ops.routed import routed_linear
from moezoo.ops.selection import all_within, pool_keys, select_keys
from moezoo.ops.store import store
from moezoo.ops.streams import mix_streams, sinkhorn

__all__ = [
    "all_within",
    "angles",
    "attention",
    "convolution",
    "embedding",
    "exp",
    "experts",
    "gated_mlp",
    "latent_attention",
    "layer_norm",
    "linear",
    "mix_streams",
    "pool_keys",
    "rms_norm",
    "rope",
    "route",
    "routed_linear",
    "scan",
    "select_keys",
    "sigmoid",
    "silu",
    "sinkhorn",
    "softplus",
    "store",
]
