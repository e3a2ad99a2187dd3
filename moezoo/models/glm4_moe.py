"""GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention with RoPE on half of each head, and the GLM mixture.

The mixture and its tensor names are those of every later GLM too.
"""

from torch import nn

from moezoo.layers import Attention, Embedding, Experts, GatedMLP, MoE, RMSNorm, Rope, Router, SwiGLU
from moezoo.layers.mlp import PLAIN_SWIGLU
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Config, Family, Source, gate_then_up, head_width


def feed_forward(c: Config, sparse: bool, activation: SwiGLU = PLAIN_SWIGLU) -> nn.Module:
    """The first few layers are dense. The others have routed experts, and shared ones that every token uses."""
    if not sparse:
        return GatedMLP(c.hidden_size, c.intermediate_size, activation=activation)
    if (scoring := getattr(c, "scoring_func", "sigmoid")) != "sigmoid":
        raise ValueError(f"scoring_func is {scoring!r}, but GLM routers use a sigmoid")
    router = Router(
        c.hidden_size,
        c.n_routed_experts,
        c.num_experts_per_tok,
        sigmoid=True,
        selection_bias=True,
        groups=c.n_group,
        top_groups=c.topk_group,
        normalize=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
    )
    experts = Experts(c.n_routed_experts, c.hidden_size, c.moe_intermediate_size, activation=activation)
    shared_width = c.moe_intermediate_size * c.n_shared_experts
    return MoE(router, experts, GatedMLP(c.hidden_size, shared_width, activation=activation) if shared_width else None)


def block(c: Config, sparse: bool) -> Block:
    attention = Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        head_width(c),
        qkv_bias=c.attention_bias,  # the output projection never has one
        qk_norm_eps=c.rms_norm_eps if c.use_qk_norm else None,
    )
    return Block(attention, feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps)


def build(c: Config) -> Network:
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, sparse=index >= c.first_k_dense_replace) for index in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(head_width(c), c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(c: Config) -> DraftLayer:
    return DraftLayer(block(c, sparse=True), c.hidden_size, c.rms_norm_eps)


def sources(c: Config) -> list[Source]:
    return [
        Source("mlp.router.weight", "mlp.gate.weight"),
        Source("mlp.router.selection_bias", "mlp.gate.e_score_correction_bias"),
        Source("mlp.experts", "mlp.experts.{expert}"),
        *gate_then_up("mlp.experts.gate_up_proj", c.moe_intermediate_size),
        Source("mlp.experts.down_proj.weight", "mlp.experts.down_proj"),
    ]


FAMILY = Family("glm4_moe", build, sources, draft=draft)
