"""The sizes of the published models, as config fields. Fields that equal transformers' defaults are left out."""

GLM_355B = dict(
    model_type="glm4_moe", hidden_size=5120, intermediate_size=12288, moe_intermediate_size=1536, num_hidden_layers=92,
    n_routed_experts=160, first_k_dense_replace=3, head_dim=128, attention_bias=True, use_qk_norm=True,
)  # fmt: skip
FALCON = dict(model_type="falcon_h1", mamba_norm_before_gate=False)

SHAPES = {
    "Granite-3.1-1B": dict(
        model_type="granitemoe", vocab_size=49155, hidden_size=1024, intermediate_size=512, num_hidden_layers=24,
        num_attention_heads=16, num_key_value_heads=8, num_local_experts=32, num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
    "GPT-OSS-20B": dict(model_type="gpt_oss", num_hidden_layers=24, num_local_experts=32),
    "GPT-OSS-120B": dict(model_type="gpt_oss"),
    "GLM-4.5-Air": dict(model_type="glm4_moe", head_dim=128, attention_bias=True),
    "GLM-4.6": GLM_355B,
    "GLM-4.7-Flash": dict(model_type="glm4_moe_lite"),
    "GLM-5": dict(model_type="glm_moe_dsa"),
    "GLM-5.2": dict(model_type="glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3),
    "GLM-5.3-Flash": dict(model_type="glm5_next", text_config=dict(index_kpool=4)),
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe", num_hidden_layers=48, head_dim=128, norm_topk_prob=True, rope_theta=1e6,
    ),
    "Qwen3.5-35B-A3B": dict(model_type="qwen3_5_moe_text", rope_theta=1e7),
    "Gemma-4-26B-A4B": dict(
        model_type="gemma4_text", hidden_size=2816, intermediate_size=2112, num_attention_heads=16,
        num_key_value_heads=8, num_global_key_value_heads=2, global_head_dim=512, attention_k_eq_v=True,
        enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704, sliding_window=1024,
        hidden_size_per_layer_input=0, final_logit_softcapping=30.0,
    ),
    "Falcon-H1-0.5B": FALCON | dict(
        vocab_size=32784, hidden_size=1024, intermediate_size=2048, num_hidden_layers=36, num_attention_heads=8,
        num_key_value_heads=2, head_dim=64, mamba_d_ssm=1536, mamba_n_heads=24, mamba_d_head=64, mamba_d_state=128,
        mamba_chunk_size=128,
    ),
}  # fmt: skip
