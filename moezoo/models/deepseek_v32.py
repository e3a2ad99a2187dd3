"""DeepSeek-V3.2: the blocks of deepseek_v3.py, whose attention sees only the keys that an indexer selects.

indexer:  q = wq_b(attention's normed q_a);  k = layer_norm(wk(x));  RoPE turns qk_rope_head_dim channels of each
    a key's score = sum over heads of weights_proj(x) * relu(q . k);  a token keeps its index_topk best

The indexer's RoPE pairs channel i with i + qk_rope_head_dim / 2, whereas attention's pairs neighbours.
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Embedding, Indexer, RMSNorm, Rope
from moezoo.models import deepseek, deepseek_v3
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Family, require
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import Fields, GgufKeys


@dataclass(frozen=True, kw_only=True)
class Config(deepseek_v3.Config):
    q_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int


def block(c: Config, sparse_mlp: bool) -> Block:
    rope = Rope(c.qk_rope_head_dim, c.rope_parameters)
    indexer = Indexer(c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk, rope=rope)
    attention = deepseek.latent_attention(c, sparse=True, indexer=indexer)
    return Block(attention, deepseek.feed_forward(c, sparse_mlp), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    require(config, topk_method="noaux_tc", moe_layer_freq=1, mlp_bias=False, rope_interleave=True)
    c = Config.read(config)
    if c.index_head_dim < c.qk_rope_head_dim:
        raise ValueError("index_head_dim must be at least qk_rope_head_dim")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, kind == "sparse") for kind in c.per_layer("mlp_layer_types", "dense", "sparse")],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.qk_rope_head_dim, c.rope_parameters, interleaved=True),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config)
    return DraftLayer(block(c, sparse_mlp=True), c.hidden_size, c.rms_norm_eps)


def gguf_fields(key: GgufKeys) -> Fields:
    return deepseek_v3.gguf_fields(key) | deepseek.indexer_fields(key)


GGUF = Gguf(
    ("deepseek32",),
    "DeepseekV32ForCausalLM",
    gguf_fields,
    deepseek.latent_gguf_sources,
    end_tokens=deepseek_v3.END_TOKENS,
)
FAMILY = Family("deepseek_v32", build, deepseek.sources, draft=draft, gguf=GGUF, reference=deepseek_v3.REFERENCE)
