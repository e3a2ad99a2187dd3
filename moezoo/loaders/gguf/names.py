"""From the names of a model's tensors to GGUF's."""

import re

OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
DRAFT = {"eh_proj": "nextn.eh_proj", "enorm": "nextn.enorm", "hnorm": "nextn.hnorm", "norm": "nextn.shared_head_norm"}
# Within a block, the first pattern that matches. A module's tensors keep their ending, "weight" or "bias".
BLOCK = [
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm post_attention_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(q|k|v|q_a|q_b|kv_b)_proj", r"attn_\1"),
    (r"self_attn\.(q|k|q_a|kv_a)_(?:layer)?norm", r"attn_\1_norm"),
    (r"self_attn\.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    (r"self_attn\.kv_b_proj\.(k_b|v_b)", r"attn_\1"),
    (r"self_attn\.sinks", "attn_sinks.weight attn_sinks"),
    (r"self_attn\.indexer\.w(q_b|k)", r"indexer.attn_\1"),
    (r"self_attn\.indexer\.k_norm", "indexer.k_norm"),
    (r"self_attn\.indexer\.weights_proj", "indexer.proj"),
    (r"self_attn\.indexer\.pool_gate", "indexer_compressor_gate"),
    (r"self_attn\.indexer\.pool_bias", "indexer_compressor_ape.weight"),
    (r"self_attn\.([qkv])_conv1d", r"ssm_conv1d_\1"),
    (r"self_attn\.([fg]_[ab])_proj", r"ssm_\1"),
    (r"self_attn\.b_proj", "ssm_beta"),
    (r"self_attn\.o_norm|mamba\.norm", "ssm_norm"),
    (r"\w+\.A_log", "ssm_a"),
    (r"\w+\.dt_bias", "ssm_dt.bias"),
    (r"mamba\.(in|out)_proj", r"ssm_\1"),
    (r"mamba\.conv1d", "ssm_conv1d"),
    (r"mamba\.D", "ssm_d"),
    (r"hc_(attn|ffn)\.fn", r"hc_\1_fn"),
    (r"hc_(attn|ffn)\.(base|scale)", r"hc_\1_\2.weight"),
    (r"mlp\.router\.selection_bias", "exp_probs_b.bias"),
    (r"mlp\.router", "ffn_gate_inp"),
    (r"mlp\.experts\.(gate|up)_proj", r"ffn_\1_exps ffn_gate_up_exps"),
    (r"mlp\.experts\.down_proj", "ffn_down_exps"),
    (r"mlp\.shared_experts\.(gate|up|down)_proj", r"ffn_\1_shexp"),
    (r"mlp\.(gate|up|down)_proj", r"ffn_\1"),
]
BLOCK_RULES = [(re.compile(pattern), names) for pattern, names in BLOCK]


def gguf_names(name: str, layers: int) -> list[str]:
    """Those under which a file may hold our tensor. The draft layer is the block after the last."""
    stem, ending = re.fullmatch(r"(.*?)(\.weight|\.bias)?", name).groups("")  # type: ignore[union-attr]
    if stem in OUTER:
        return [OUTER[stem] + ending]
    if (part := stem.removeprefix("mtp.")) in DRAFT:
        return [f"blk.{layers}.{DRAFT[part]}{ending}"]
    layer, _, part = stem.replace("mtp.block.", f"{layers}.").removeprefix("model.layers.").partition(".")
    for pattern, names in BLOCK_RULES:
        if match := pattern.fullmatch(part):
            stems = [f"blk.{layer}.{found}" for found in match.expand(names).split()]
            return [found + ending for found in stems] + (stems if ending == ".weight" else [])  # Falcon-H1's norms
    return [name]
