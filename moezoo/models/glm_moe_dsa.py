"""GLM-5, 5.1 and 5.2: latent attention over only the `index_topk` keys that an indexer selects.

In GLM-5.2 most layers have no indexer, and reuse the selection of the nearest earlier layer that has one.
"""

from moezoo.layers import Indexer
from moezoo.models.decoder import Block, DraftLayer, Network
from moezoo.models.family import Config, Family, per_layer
from moezoo.models.glm4_moe import feed_forward, sources
from moezoo.models.glm4_moe_lite import latent_attention, network


def block(c: Config, sparse_mlp: bool, own_indexer: bool) -> Block:
    indexer = Indexer(c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk)
    attention = latent_attention(c, sparse=True, indexer=indexer if own_indexer else None)
    return Block(attention, feed_forward(c, sparse_mlp), c.hidden_size, c.rms_norm_eps)


def build(c: Config) -> Network:
    mlps, indexers = per_layer(c, "mlp_layer_types", "dense", "sparse"), per_layer(c, "indexer_types", "full", "shared")
    if indexers[0] == "shared":
        raise ValueError("indexer_types starts with 'shared', but the first layer has no indexer to share")
    # The indexer turns its first channels with attention's own rotation.
    if getattr(c, "indexer_rope_interleave", True) != getattr(c, "rope_interleave", True):
        raise ValueError("indexer_rope_interleave and rope_interleave must be equal")
    if c.index_head_dim < c.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    return network(c, [block(c, mlp == "sparse", kind == "full") for mlp, kind in zip(mlps, indexers, strict=True)])


def draft(c: Config) -> DraftLayer:
    return DraftLayer(block(c, sparse_mlp=True, own_indexer=True), c.hidden_size, c.rms_norm_eps)


FAMILY = Family("glm_moe_dsa", build, sources, draft=draft)
