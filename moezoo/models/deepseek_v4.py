"""DeepSeek-V4: a sliding window beside compressed attention, hash routing in the first layers, hyper-connections.

The residual is hc_mult streams, as in glm5_next.py, but the head gets a learnt mix of them.

    mixer:  q = rms(q_b(norm(q_a(x))));  k = norm(kv(x)), for all heads;  RoPE turns the last channels of each
        entry = norm(sum over a run of `rate` tokens of softmax(gate(x) + position bias) * kv(x))
        out = softmax(q . k / sqrt(head_dim), sink) k, over the window's keys and the finished entries
        o_b(o_a of each group of heads(out, turned back))
        A "sliding_attention" layer has no entries, and a "heavily_compressed_attention" layer sees them all. In
        "compressed_sparse_attention" an entry also pools the run before, and an indexer keeps index_topk of them.
    mlp:  a shared expert plus the sum of w * expert, where each is a SwiGLU that is clamped at swiglu_limit
        s = sqrt(softplus(router logits));  w = routed_scaling_factor * s / the chosen s's sum
        A "moe" layer chooses the best by s + selection bias. A "hash_moe" layer looks up the token's id in a table.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import (
    CompressedAttention,
    CompressedIndexer,
    Compressor,
    Experts,
    GatedMLP,
    HashMoE,
    HashRouter,
    MoE,
    Rope,
    Router,
    Step,
    SwiGLU,
)
from moezoo.models import deepseek, deepseek_v3
from moezoo.models.decoder import Block, DraftLayer, Network
from moezoo.models.family import Family, ReferenceModel, Source, require, stacked_experts
from moezoo.models.gguf import Gguf, GgufSource
from moezoo.models.gguf_keys import ABSENT, Fields, GgufKeys, rope_parameters
from moezoo.models.streams import StreamBlock, StreamConfig, StreamDecoder, StreamDraftLayer

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
HIGHEST_RATE = 1 << 14


@dataclass(frozen=True, kw_only=True)
class Config(StreamConfig):
    layer_types: list[str]
    mlp_layer_types: list[str]
    head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    o_groups: int
    sliding_window: int
    rope_parameters: dict[str, dict[str, Any]]  # "compress" for the layers that have entries, and "main" for the rest
    compress_rates: dict[str, int]  # by layer type
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    routed_scaling_factor: float
    swiglu_limit: float

    def rate(self, kind: str) -> int:
        rate = self.compress_rates.get(kind)
        if type(rate) is not int or not 2 <= rate <= HIGHEST_RATE:
            raise ValueError(f"compress_rates must give {kind} a whole number from 2 to {HIGHEST_RATE:,}, not {rate!r}")
        return rate


class HashBlock(StreamBlock):
    @ops.replayable
    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        """Its routing cannot be balanced, so it adds nothing to the step's router logits."""
        return self.mlp(self.post_attention_layernorm(x), step.token_ids)


def attention(c: Config, kind: str) -> CompressedAttention:
    if c.num_attention_heads % c.o_groups:
        raise ValueError("o_groups must divide num_attention_heads")
    rope = Rope(
        c.head_dim, c.rope_parameters["main" if kind == SLIDING else "compress"], interleaved=True, trailing=True
    )

    def compressor(head_dim: int) -> Compressor:
        overlap = kind == SPARSE
        return Compressor(c.hidden_size, head_dim, c.rate(kind), overlap=overlap, norm_eps=c.rms_norm_eps, rope=rope)

    indexer = None
    if kind == SPARSE:
        if c.index_head_dim < 2 * len(rope.frequencies):
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        keys = compressor(c.index_head_dim)
        indexer = CompressedIndexer(c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_topk, keys)
    return CompressedAttention(
        c.hidden_size,
        c.num_attention_heads,
        c.head_dim,
        q_lora_rank=c.q_lora_rank,
        o_lora_rank=c.o_lora_rank,
        groups=c.o_groups,
        window=c.sliding_window,
        norm_eps=c.rms_norm_eps,
        rope=rope,
        compressor=None if kind == SLIDING else compressor(c.head_dim),
        indexer=indexer,
    )


def block(c: Config, mixer: str, mlp: str) -> Block:
    activation = SwiGLU(limit=c.swiglu_limit)
    experts = Experts(c.n_routed_experts, c.hidden_size, c.moe_intermediate_size, activation=activation)
    shared = GatedMLP(c.hidden_size, c.moe_intermediate_size, activation=activation)
    sizes = c.hidden_size, c.n_routed_experts, c.num_experts_per_tok
    if mlp == "hash_moe":
        table = HashRouter(*sizes, c.vocab_size, sqrt_softplus=True, scale=c.routed_scaling_factor)
        return HashBlock(c, attention(c, mixer), HashMoE(table, experts, shared))
    router = Router(*sizes, sqrt_softplus=True, selection_bias=True, scale=c.routed_scaling_factor)
    return StreamBlock(c, attention(c, mixer), MoE(router, experts, shared))


def build(config: PreTrainedConfig) -> Network:
    require(config, num_key_value_heads=1, attention_bias=False, mlp_bias=False, n_shared_experts=1)
    require(config, scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True)
    c = Config.read(config)
    if c.swiglu_limit <= 0:  # the publisher's code takes that for no limit, and transformers for a limit
        raise ValueError(f"swiglu_limit must be positive, not {c.swiglu_limit}")
    mixers = c.per_layer("layer_types", SLIDING, SPARSE, HEAVY)
    blocks = list(map(partial(block, c), mixers, c.per_layer("mlp_layer_types", "hash_moe", "moe")))
    return Network(StreamDecoder(c, blocks, learnt_head=True), tied=c.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config)
    return StreamDraftLayer(c, block(c, SLIDING, "moe"))


def respell(fields: Fields) -> Fields:
    """The published config has a ratio in place of each layer's type, and transformers knows three."""
    ratios = [] if fields.get("layer_types") else fields.get("compress_ratios") or []
    if not isinstance(ratios, list) or any(ratio not in (0, 4, 128) for ratio in ratios):
        raise ValueError("compress_ratios must list 0, 4 or 128 for each layer; for other rates, give layer_types")
    return fields


# Each name is ours, the publisher's, and then that of transformers' module where it is not ours.
Spelling = tuple[str, ...]
COMPRESSOR = dict(kv_proj="wkv", gate_proj="wgate", position_bias="ape", kv_norm="norm")
PROJECTIONS = dict(q_a_proj="wq_a", q_b_proj="wq_b", kv_proj="wkv", o_a_proj="wo_a", o_b_proj="wo_b")
MATRICES = dict(gate_proj="w1", up_proj="w3", down_proj="w2")
CONNECTION = {"fn.weight": "fn", "base": "base", "scale": "scale"}
IN_BLOCK: list[Spelling] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    *(
        (f"hc_{part}.{ours}", f"hc_{part}_{theirs}", f"{part}_hc.{theirs}")
        for part in ("attn", "ffn")
        for ours, theirs in CONNECTION.items()
    ),
    *((f"self_attn.{ours}", f"attn.{theirs}") for ours, theirs in PROJECTIONS.items()),
    ("self_attn.q_a_norm", "attn.q_norm"),
    ("self_attn.kv_norm", "attn.kv_norm"),
    ("self_attn.sinks", "attn.attn_sink"),
    *((f"self_attn.compressor.{ours}", f"attn.compressor.{theirs}") for ours, theirs in COMPRESSOR.items()),
    *(
        (
            f"self_attn.indexer.compressor.{ours}",
            f"attn.indexer.compressor.{theirs}",
            f"self_attn.compressor.indexer.{ours}",
        )
        for ours, theirs in COMPRESSOR.items()
    ),
    ("self_attn.indexer.q_b_proj", "attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"),
    ("self_attn.indexer.weights_proj", "attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"),
    ("mlp.router.weight", "ffn.gate.weight", "mlp.gate.weight"),
    ("mlp.router.selection_bias", "ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    ("mlp.router.expert_ids", "ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    *((f"mlp.experts.{ours}", f"ffn.experts.{{expert}}.{theirs}") for ours, theirs in MATRICES.items()),
    *((f"mlp.shared_experts.{ours}", f"ffn.shared_experts.{theirs}") for ours, theirs in MATRICES.items()),
]
HEAD: list[Spelling] = [
    (f"hc_head.{ours}", f"hc_head_{theirs}", f"hc_head.hc_{theirs}") for ours, theirs in CONNECTION.items()
]
OUTER: list[Spelling] = [("embed_tokens", "embed"), ("norm", "norm"), *HEAD]


def spellings(start: str, names: Spelling) -> list[Source]:
    """As published; as transformers saves it, with "model." before that; and as transformers' modules have it."""
    ours, published, *module = (start + name for name in names)
    return [
        Source(f"model.{ours}", published),
        Source(f"model.{ours}", f"model.{published}", saved=False),
        Source(f"model.{ours}", f"model.{module[0] if module else ours}", saved=False, is_module=True),
    ]


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        *(source for names in IN_BLOCK for source in spellings("layers.{layer}.", names)),
        *(source for names in OUTER for source in spellings("", names)),
        Source("lm_head", "head"),
        Source("lm_head", "lm_head", saved=False, is_module=True),
        Source("self_attn.kv_norm", "attn.norm", saved=False),  # transformers saves it under a compressor's norm's name
        *stacked_experts("mlp.experts", config.moe_intermediate_size),
        *(Source(f"mtp.block.{ours}", f"mtp.0.{theirs}") for ours, theirs, *_ in IN_BLOCK),
        *(Source(f"mtp.{ours}", f"mtp.0.{theirs}") for ours, theirs, *_ in HEAD),
        *(Source(f"mtp.{name}", f"mtp.0.{name}") for name in ("enorm", "hnorm", "e_proj", "h_proj", "norm")),
    ]


def gguf_layer_fields(key: GgufKeys) -> Fields:
    ratios = key.per_layer("attention.compress_ratios", must_be="0 or more")
    kinds = [
        SPARSE if key.has("indexer.proj.weight", layer) else HEAVY if ratio else SLIDING
        for layer, ratio in enumerate(ratios)
    ]
    rates = {kind: ratio for kind, ratio in zip(kinds, ratios, strict=True) if kind != SLIDING}
    if [rates.get(kind, 0) for kind in kinds] != ratios:
        raise ValueError(f"{key.prefix}attention.compress_ratios may have one ratio with an indexer, and one without")
    return dict(layer_types=kinds, compress_rates=rates, num_hash_layers=key("hash_layer_count", must_be="0 or more"))


def gguf_rope_fields(key: GgufKeys) -> Fields:
    """Any stretching is for the layers that have entries, and changes no amplitude."""
    turned = dict(partial_rotary_factor=key("rope.dimension_count") / key("attention.key_length"))
    stretched = rope_parameters(key, attention_factor=1.0) | turned
    main = dict(rope_type="default", rope_theta=stretched["rope_theta"]) | turned
    compress = stretched | dict(rope_theta=key("attention.compress_rope_freq_base"))
    thetas = dict(rope_theta=main["rope_theta"], compress_rope_theta=compress["rope_theta"])
    return turned | thetas | dict(rope_parameters=dict(main=main, compress=compress))


def gguf_fields(key: GgufKeys) -> Fields:
    if (gating := key("expert_gating_func")) != 4:
        raise ValueError(f"expert_gating_func is {gating}, but only 4, the root of a softplus, is supported")
    limit = key("swiglu_clamp_exp")
    if key("swiglu_clamp_shexp", limit) != limit:
        raise ValueError(f"{key.prefix}swiglu_clamp_shexp must equal swiglu_clamp_exp")
    own = dict(
        intermediate_size=ABSENT,
        num_key_value_heads=key("attention.head_count_kv", 1),
        head_dim=key("attention.key_length"),
        q_lora_rank=key("attention.q_lora_rank"),
        o_lora_rank=key("attention.output_lora_rank"),
        o_groups=key("attention.output_group_count"),
        sliding_window=key("attention.sliding_window"),
        moe_intermediate_size=key("expert_feed_forward_length"),
        n_routed_experts=key("expert_count"),
        n_shared_experts=key("expert_shared_count"),
        num_experts_per_tok=key("expert_used_count"),
        norm_topk_prob=key("expert_weights_norm", must_be="true or false"),
        routed_scaling_factor=key("expert_weights_scale"),
        swiglu_limit=limit,
        hc_mult=key("hyper_connection.count"),
        hc_sinkhorn_iters=key("hyper_connection.sinkhorn_iterations"),
        hc_eps=key("hyper_connection.epsilon"),
        num_nextn_predict_layers=int(key.has("nextn.eh_proj.weight", len(key.layers))),
    )
    return own | gguf_layer_fields(key) | gguf_rope_fields(key) | deepseek.indexer_fields(key)


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    compressors = {r"self_attn\.compressor": "attn_compressor", r"self_attn\.indexer\.compressor": "indexer_compressor"}
    parts = dict(kv_proj="kv", gate_proj="gate", position_bias="ape.weight", kv_norm="norm")
    return [
        GgufSource(r"self_attn\.(q_a|q_b|kv)_proj", r"attn_\1"),
        GgufSource(r"self_attn\.o_([ab])_proj", r"attn_output_\1", groups=config.o_groups),
        GgufSource(r"self_attn\.q_a_norm", "attn_q_a_norm"),
        GgufSource(r"self_attn\.kv_norm", "attn_kv_a_norm"),
        GgufSource(r"self_attn\.sinks", "attn_sinks.weight"),
        *(
            GgufSource(rf"{owner}\.{ours}", f"{start}_{theirs}")
            for owner, start in compressors.items()
            for ours, theirs in parts.items()
        ),
        GgufSource(r"self_attn\.indexer\.q_b_proj", "indexer.attn_q_b"),
        GgufSource(r"self_attn\.indexer\.weights_proj", "indexer.proj"),
        GgufSource(r"mlp\.router\.expert_ids", "ffn_gate_tid2eid.weight"),
        GgufSource(r"hc_(attn|ffn)\.fn", r"hc_\1_fn"),
        GgufSource(r"hc_(attn|ffn)\.(base|scale)", r"hc_\1_\2.weight"),
        GgufSource(r"model\.hc_head\.fn", "output_hc_fn"),
        GgufSource(r"model\.hc_head\.(base|scale)", r"output_hc_\1.weight"),
    ]


def gguf_draft(config: PreTrainedConfig) -> dict[str, tuple[str, ...]]:
    """The converter gives it a file of its own, without which it lacks its `hc_head`."""
    layers = config.num_hidden_layers
    return {"a draft layer in llama.cpp's form": (f"blk.{layers}.",)} if config.num_nextn_predict_layers else {}


GGUF = Gguf(
    ("deepseek4",),
    "DeepseekV4ForCausalLM",
    gguf_fields,
    gguf_sources,
    skipped=gguf_draft,
    end_tokens=deepseek_v3.END_TOKENS,
)
REFERENCE = ReferenceModel(
    renames=lambda config: [
        ("compressor.indexer", "indexer"),
        *((f"indexer.{name}", f"indexer.compressor.{name}") for name in COMPRESSOR),
        ("scorer.weights_proj", "weights_proj"),
        ("tid2eid", "expert_ids"),
        *((f"{part}_hc", f"hc_{part}") for part in ("attn", "ffn")),
        *((f"hc_head.hc_{name}", f"hc_head.{name}") for name in CONNECTION.values()),
        ("fn", "fn.weight"),
    ],
    before_mixer=("hc_attn", "input_layernorm"),
    before_mlp=("hc_ffn", "post_attention_layernorm"),
    activations={"DeepseekV4Experts._apply_gate": lambda experts: SwiGLU(limit=experts.limit)},
)
FAMILY = Family(
    "deepseek_v4",
    build,
    sources,
    draft=draft,
    gguf=GGUF,
    reference=REFERENCE,
    limits={
        "o_groups o_lora_rank head_dim": (1, 1 << 14),
        "hc_sinkhorn_iters": (1, 1024),
        "hc_mult": (1, 16),
        "num_hash_layers": (0, 1024),
    },
    respell=respell,
)
