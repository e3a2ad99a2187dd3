"""GLM-5.3-Flash, the text model: three layers of linear attention to each of sparse latent attention, with no RoPE.

The residual is hc_mult streams, each of which starts as the embedding. The head gets their mean. A block is two
sublayers, a mixer and then an mlp, and each token's hyper-connection says how a sublayer reads and writes the streams:

    x = read . streams;   streams = mix^T streams + write * sublayer(norm(x))

    mixer:  `DeltaAttention`; or latent attention over the keys that a `PooledIndexer` selects:
        q = q_b(norm(q_a(x)));   k, v = kv_b(norm(kv_a(x)));   o(softmax(q . k / sqrt(width of q)) v)
    mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
        s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
        w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
        Throughout, gate is capped at swiglu_limit, and up is clamped to plus or minus that.
"""

from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedConfig

from moezoo.layers import DeltaAttention, PooledIndexer, SwiGLU
from moezoo.models import deepseek, glm
from moezoo.models.decoder import Block, DraftLayer, Network
from moezoo.models.family import ReferenceModel, Source
from moezoo.models.gguf import GgufSource, log_of_negated
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.streams import StreamBlock, StreamConfig, StreamDecoder


@dataclass(frozen=True, kw_only=True)
class Config(deepseek.LatentConfig, StreamConfig):
    """The fields of `text_config`."""

    q_lora_rank: int
    layer_types: list[str]
    indexer_types: list[str]  # "full", or "shared" for a layer that reuses the last selection
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    index_kpool: int
    index_kpool_always_select_tail: bool
    linear_num_heads: int
    linear_head_dim: int
    linear_conv_kernel_dim: int
    linear_lower_bound: float | None
    swiglu_limit: float


def linear_attention(c: Config) -> nn.Module:
    return DeltaAttention(
        c.hidden_size,
        c.linear_num_heads,
        c.linear_head_dim,
        kernel_size=c.linear_conv_kernel_dim,
        norm_eps=c.rms_norm_eps,
        lower_bound=c.linear_lower_bound,
    )


def sparse_attention(c: Config, own_indexer: bool) -> nn.Module:
    sizes = c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk, c.index_kpool
    indexer = PooledIndexer(*sizes, with_tail=c.index_kpool_always_select_tail) if own_indexer else None
    return deepseek.latent_attention(c, sparse=True, indexer=indexer)


def feed_forward(c: Config, sparse: bool) -> nn.Module:
    return deepseek.feed_forward(c, sparse, SwiGLU(limit=c.swiglu_limit))


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config.get_text_config())
    blocks: list[Block] = []
    has_selection = False
    for mixer, indexer, mlp in zip(
        c.per_layer("layer_types", "linear_attention", "indexed_attention", "deepseek_sparse_attention"),
        c.per_layer("indexer_types", "full", "shared"),
        c.per_layer("mlp_layer_types", "dense", "sparse"),
        strict=True,
    ):
        linear = mixer == "linear_attention"
        has_selection |= not linear and indexer == "full"
        if not linear and not has_selection:
            raise ValueError("indexer_types shares an indexer before any layer has one")
        attention = linear_attention(c) if linear else sparse_attention(c, own_indexer=indexer == "full")
        blocks.append(StreamBlock(c, attention, feed_forward(c, mlp == "sparse")))
    return Network(StreamDecoder(c, blocks), tied=config.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config.get_text_config())  # the draft layer has a plain residual
    block = Block(sparse_attention(c, own_indexer=True), feed_forward(c, sparse=True), c.hidden_size, c.rms_norm_eps)
    return DraftLayer(block, c.hidden_size, c.rms_norm_eps)


def sources(config: PreTrainedConfig) -> list[Source]:
    c = Config.read(config.get_text_config())
    qkv = (c.linear_num_heads * c.linear_head_dim,) * 3
    unconverted = [  # the names of transformers' modules, which some saves keep
        *(Source(f"hc_{part}.fn.weight", f"{part}_hc.fn") for part in ("attn", "ffn")),
        *(Source(f"hc_{part}", f"{part}_hc") for part in ("attn", "ffn")),
        *(Source(name, f"forget_gate.{name}") for name in ("f_a_proj", "f_b_proj", "A_log", "dt_bias")),
        *(Source(f"{name}_conv1d", "conv1d", qkv, share, axis=0) for share, name in enumerate("qkv")),
    ]
    return [
        *deepseek.sources(config.get_text_config()),
        *(Source(f"{hc}.fn.weight", f"{hc}_fn") for hc in ("hc_attn", "hc_ffn")),
        *(Source(f"{hc}.{name}", f"{hc}_{name}") for hc in ("hc_attn", "hc_ffn") for name in ("base", "scale")),
        Source("pool_gate.weight", "index_kpool_compress_gate"),
        Source("pool_bias", "index_kpool_compress_ape"),
        *(replace(source, saved=False) for source in unconverted),
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    kv_heads = key.per_layer("attention.head_count_kv", must_be="0 or more")
    limit = key("swiglu_clamp_exp")
    if key("swiglu_clamp_shexp", limit) != limit:
        raise ValueError(f"{key.prefix}swiglu_clamp_shexp must equal swiglu_clamp_exp")
    own_indexer = key.per_layer("attention.indexer.types", True, "true or false")
    own = dict(
        layer_types=["indexed_attention" if heads else "linear_attention" for heads in kv_heads],
        linear_num_heads=key("attention.head_count"),
        linear_head_dim=key("kda.head_dim"),
        linear_conv_kernel_dim=key("ssm.conv_kernel"),
        linear_lower_bound=key("kda.gate_lower_bound", None, "negative"),
        index_kpool=key("attention.indexer.kpool", None) or key("attention.indexer.block_size"),
        index_kpool_always_select_tail=key("attention.indexer.kpool_select_tail", True, "true or false"),
        hc_mult=key("hyper_connection.count"),
        hc_sinkhorn_iters=key("hyper_connection.sinkhorn_iterations"),
        hc_eps=key("hyper_connection.epsilon"),
        swiglu_limit=limit,
    )
    return own | deepseek.mixture_fields(key) | deepseek.latent_fields(key) | glm.indexer_fields(key, own_indexer)


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return [
        *deepseek.latent_gguf_sources(config),
        GgufSource(r"self_attn\.indexer\.pool_gate", "indexer_compressor_gate"),
        GgufSource(r"self_attn\.indexer\.pool_bias", "indexer_compressor_ape.weight"),
        GgufSource(r"self_attn\.([qkv])_conv1d", r"ssm_conv1d_\1"),
        GgufSource(r"self_attn\.([fg]_[ab])_proj", r"ssm_\1"),
        GgufSource(r"self_attn\.b_proj", "ssm_beta"),
        GgufSource(r"self_attn\.o_norm", "ssm_norm"),
        GgufSource(r"self_attn\.A_log", "ssm_a", log_of_negated),
        GgufSource(r"self_attn\.dt_bias", "ssm_dt.bias"),
        GgufSource(r"hc_(attn|ffn)\.fn", r"hc_\1_fn"),
        GgufSource(r"hc_(attn|ffn)\.(base|scale)", r"hc_\1_\2.weight"),
    ]


GGUF = glm.glm_gguf(
    ("glm5-next", "glm5next"),
    "Glm5NextForConditionalGeneration",
    gguf_fields,
    gguf_sources,
    glm.indexer_copies,
    in_text_config=True,
)
REFERENCE = ReferenceModel(
    renames=lambda config: [
        ("self_attn.forget_gate", "self_attn"),
        *((f"{part}_hc", f"hc_{part}") for part in ("attn", "ffn")),
        ("fn", "fn.weight"),
        ("index_kpool_compress_gate", "pool_gate.weight"),
        ("index_kpool_compress_ape", "pool_bias"),
    ],
    joined={"self_attn.conv1d.weight": [f"self_attn.{name}_conv1d.weight" for name in "qkv"]},
    prepare=deepseek.set_latent_norm_eps,
    before_mixer=("hc_attn", "input_layernorm"),
    before_mlp=("hc_ffn", "post_attention_layernorm"),
    activations={"Glm5NextTextExperts._apply_gate": lambda experts: SwiGLU(limit=experts.swiglu_limit)},
)
