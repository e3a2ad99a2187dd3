"""GLM-5 to 5.3: latent attention over only the keys that an indexer selects, and the GLM mixture.

    x = x + attention(norm(x))
    x = x + mlp(norm(x))

    indexer:  q = wq_b(attention's normed q_a);  k = layer_norm(wk(x));  RoPE turns qk_rope_head_dim channels of each
        a key's score = sum over heads of weights_proj(x) * relu(q . k);  a token keeps its index_topk best
    attention, for each head, over those keys:
        q_nope, q_rope = q_b(norm(q_a(x)));   latent, k_rope = kv_a(x);   RoPE turns q_rope and k_rope
        k_nope, v = kv_b(norm(latent));   o(softmax((q_nope . k_nope + q_rope . k_rope) / sqrt(width of q)) v)
        RoPE pairs adjacent channels, and YaRN would also scale the scores. Both norms take rms_norm_eps.
    mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
        s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
        w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob

In GLM-5.2 most layers have no indexer, and reuse the selection of the nearest earlier layer that has one.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Embedding, Indexer, RMSNorm, Rope
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.deepseek import (
    LatentConfig,
    feed_forward,
    latent_attention,
    latent_fields,
    latent_gguf_sources,
    mixture_fields,
    sources,
)
from moezoo.models.family import Family
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.glm import LATENT_REFERENCE, glm_gguf, indexer_copies, indexer_fields


@dataclass(frozen=True, kw_only=True)
class Config(LatentConfig):
    q_lora_rank: int
    indexer_types: list[str]  # "full", or "shared" for a layer with no indexer
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    indexer_rope_interleave: bool = True


def block(c: Config, sparse_mlp: bool, own_indexer: bool) -> Block:
    indexer = Indexer(c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk)
    attention = latent_attention(c, sparse=True, indexer=indexer if own_indexer else None)
    return Block(attention, feed_forward(c, sparse_mlp), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    mlps = c.per_layer("mlp_layer_types", "dense", "sparse")
    indexers = c.per_layer("indexer_types", "full", "shared")
    if indexers[0] == "shared":
        raise ValueError("indexer_types starts with 'shared', but the first layer has no indexer to share")
    if c.indexer_rope_interleave != c.rope_interleave:  # the indexer uses attention's own rotation
        raise ValueError("indexer_rope_interleave and rope_interleave must be equal")
    if c.index_head_dim < c.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, mlp == "sparse", indexer == "full") for mlp, indexer in zip(mlps, indexers, strict=True)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.qk_rope_head_dim, c.rope_parameters, interleaved=c.rope_interleave),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config)
    return DraftLayer(block(c, sparse_mlp=True, own_indexer=True), c.hidden_size, c.rms_norm_eps)


def own_indexers(key: GgufKeys) -> list[bool]:
    """Whether each layer has an indexer of its own. Some files fill the other layers with copies."""

    def fingerprint(layer: int) -> bytes | None:
        if not key.has("indexer.k_norm.weight", layer):
            return None
        norm = key.read_tensor(f"blk.{layer}.indexer.k_norm.weight")  # never quantised, so a copy is exact
        is_trained = norm.unique().numel() > 1
        return (norm if is_trained else key.read_tensor(f"blk.{layer}.indexer.attn_k.weight")).numpy().tobytes()

    with ThreadPoolExecutor(8) as pool:  # on the Hub each read is a round trip
        found = list(pool.map(fingerprint, key.layers))
    return [own is not None and own not in found[:layer] for layer, own in enumerate(found)]


def gguf_fields(key: GgufKeys) -> Fields:
    own = key.per_layer("attention.indexer.types", None, "true or false")
    return mixture_fields(key) | latent_fields(key) | indexer_fields(key, own_indexers(key) if None in own else own)


GGUF = glm_gguf(("glm-dsa",), "GlmMoeDsaForCausalLM", gguf_fields, latent_gguf_sources, indexer_copies)
FAMILY = Family("glm_moe_dsa", build, sources, draft=draft, gguf=GGUF, reference=LATENT_REFERENCE)
