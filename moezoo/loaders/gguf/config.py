"""From a GGUF file's keys to the fields of config.json. What no key records is told by the tensors present."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from moezoo.errors import CheckpointError
from moezoo.loaders.gguf.header import StoredTensor, Value
from moezoo.loaders.gguf.keys import Keys
from moezoo.loaders.gguf.tensors import values
from moezoo.loaders.gguf.tokenizer import special_ids

Fields = dict[str, Any]


def common(key: Keys) -> Fields:
    return dict(
        vocab_size=key.tensors["token_embd.weight"].shape[0],
        hidden_size=key("embedding_length"),
        intermediate_size=key.same_for_all("feed_forward_length"),
        num_hidden_layers=len(key.layers),
        num_attention_heads=key.same_for_all("attention.head_count"),
        max_position_embeddings=key("context_length"),
        rms_norm_eps=key("attention.layer_norm_rms_epsilon"),
        tie_word_embeddings="output.weight" not in key.tensors,
        **special_ids(key.all),
    )


def rope(key: Keys, **defaults: Any) -> Fields:
    kind = key("rope.scaling.type", None) or ("linear" if key("rope.scaling.factor", 1) != 1 else "none")
    fields = dict(rope_type="default" if kind == "none" else kind, rope_theta=key("rope.freq_base", 10000.0))
    if kind != "none":
        fields["factor"] = key("rope.scaling.factor")
    if kind == "yarn":
        strength = key("rope.scaling.yarn_log_multiplier", 0) * 10
        given = dict(
            original_max_position_embeddings=key("rope.scaling.original_context_length"),
            beta_fast=key("rope.scaling.yarn_beta_fast", None),
            beta_slow=key("rope.scaling.yarn_beta_slow", None),
            truncate=key("rope.scaling.yarn_truncate", None),
            attention_factor=key("rope.scaling.yarn_attn_factor", None),
            mscale=strength or None,
            mscale_all_dim=strength or None,
        )
        fields |= defaults | {name: value for name, value in given.items() if value is not None}
    return fields


def grouped_attention(key: Keys) -> Fields:
    heads = key.same_for_all("attention.head_count")
    return dict(
        num_key_value_heads=key.same_for_all("attention.head_count_kv", heads),
        head_dim=key("attention.key_length", key("embedding_length") // heads),
        attention_bias=key.has("attn_q.bias"),
        rope_parameters=rope(key),
    )


def glm_mixture(key: Keys) -> Fields:
    gating = key("expert_gating_func", 0)  # the earliest files lack it
    if gating not in (0, 2):
        raise ValueError(f"expert_gating_func is {gating}, but GLM routers use a sigmoid")
    sparse = [key.has("ffn_gate_inp.weight", layer) for layer in key.layers]
    return dict(
        moe_intermediate_size=key("expert_feed_forward_length"),
        n_routed_experts=key("expert_count"),
        n_shared_experts=key("expert_shared_count", 0),
        num_experts_per_tok=key("expert_used_count"),
        n_group=key("expert_group_count", 1) or 1,
        topk_group=key("expert_group_used_count", 1) or 1,
        norm_topk_prob=key("expert_weights_norm", False),
        routed_scaling_factor=key("expert_weights_scale", 1.0),
        first_k_dense_replace=[*sparse, True].index(True),
        num_nextn_predict_layers=int(key.has("nextn.eh_proj.weight", len(key.layers))),
    )


def latent_attention(key: Keys) -> Fields:
    rope_width = key("rope.dimension_count", 0)
    halves = [tensor for name, tensor in key.tensors.items() if name.endswith(("attn_k_b.weight", "attn_v_b.weight"))]
    is_whole = any(name.endswith("attn_kv_b.weight") for name in key.tensors)
    fields = dict(
        num_key_value_heads=key.same_for_all("attention.head_count"),
        q_lora_rank=key("attention.q_lora_rank"),
        kv_lora_rank=key("attention.kv_lora_rank"),
        qk_rope_head_dim=rope_width,
        qk_nope_head_dim=key("attention.key_length_mla", key("attention.key_length")) - rope_width,
        v_head_dim=key("attention.value_length_mla", key("attention.value_length")),
        attention_bias=any(key.has("attn_q_a.bias", layer) for layer in key.layers),
        mlp_layer_types=["sparse" if key.has("ffn_gate_inp.weight", layer) else "dense" for layer in key.layers],
    )
    if not is_whole and any(tensor.blocks for tensor in halves):
        fields["split_kv_b"] = True
    return fields | (dict(rope_parameters=rope(key)) if rope_width else {})


def own_indexers(key: Keys) -> list[bool]:
    """Whether each layer has an indexer of its own. Some files fill the other layers with copies."""

    def fingerprint(layer: int) -> bytes | None:
        if not key.has("indexer.k_norm.weight", layer):
            return None
        norm = values(key.tensors[f"blk.{layer}.indexer.k_norm.weight"])  # never quantised, so a copy is exact
        is_trained = norm.unique().numel() > 1
        return (norm if is_trained else values(key.tensors[f"blk.{layer}.indexer.attn_k.weight"])).numpy().tobytes()

    with ThreadPoolExecutor(8) as pool:  # on the Hub each read is a round trip
        found = list(pool.map(fingerprint, key.layers))
    return [own is not None and own not in found[:layer] for layer, own in enumerate(found)]


def indexer(key: Keys, own: list[bool]) -> Fields:
    return dict(
        index_n_heads=key("attention.indexer.head_count"),
        index_head_dim=key("attention.indexer.key_length"),
        index_topk=key("attention.indexer.top_k"),
        indexer_types=["full" if is_own else "shared" for is_own in own[: len(key.layers)]],
    )


def granitemoe(key: Keys) -> Fields:
    fields = grouped_attention(key)
    return fields | dict(
        num_local_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        embedding_multiplier=key("embedding_scale", 1.0),
        attention_multiplier=key("attention.scale", fields["head_dim"] ** -0.5),
        residual_multiplier=key("residual_scale", 1.0),
        logits_scaling=key("logit_scale", 1.0),
    )


def gpt_oss(key: Keys) -> Fields:
    return grouped_attention(key) | dict(
        intermediate_size=key("expert_feed_forward_length"),
        num_local_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        sliding_window=key("attention.sliding_window"),
        layer_types=["full_attention" if layer % 2 else "sliding_attention" for layer in key.layers],
        swiglu_limit=7.0,
        rope_parameters=rope(key, truncate=False),
    )


def falcon_h1(key: Keys) -> Fields:
    """The converter has folded every multiplier into the weights."""
    if "output.weight" not in key.tensors:
        warnings.warn(
            "a GGUF file of a Falcon-H1 with tied embeddings does not record the scale of its logits, so greedy text "
            "is right and probabilities are not; the safetensors release has the scale",
            stacklevel=1,
        )
    folded = "embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out"
    return grouped_attention(key) | dict(
        mamba_d_ssm=key("ssm.inner_size"),
        mamba_n_heads=key("ssm.time_step_rank"),
        mamba_d_head=key("ssm.inner_size") // key("ssm.time_step_rank"),
        mamba_n_groups=key("ssm.group_count"),
        mamba_d_state=key("ssm.state_size"),
        mamba_d_conv=key("ssm.conv_kernel"),
        mamba_rms_norm=key.has("ssm_norm.weight"),
        mamba_norm_before_gate=False,
        mamba_proj_bias=key.has("ssm_in.bias"),
        mamba_conv_bias=key.has("ssm_conv1d.bias"),
        projectors_bias=key.has("ssm_out.bias"),
        mlp_bias=key.has("ffn_up.bias"),
        ssm_multipliers=[1.0] * 5,
        mlp_multipliers=[1.0] * 2,
        **{f"{name}_multiplier": 1.0 for name in folded},
    )


def glm4_moe(key: Keys) -> Fields:
    fields = grouped_attention(key) | glm_mixture(key) | dict(use_qk_norm=key.has("attn_q_norm.weight"))
    fields["partial_rotary_factor"] = key("rope.dimension_count") / fields["head_dim"]
    return fields


def glm4_moe_lite(key: Keys) -> Fields:
    """Other models have the same `general.architecture`, so the file must show that it routes as GLM does."""
    if not any(key.has("exp_probs_b.bias", layer) for layer in key.layers):
        raise ValueError("its routers have no exp_probs_b.bias; of deepseek2 files moezoo runs those that route as GLM")
    fields = glm_mixture(key) | latent_attention(key)
    has_glms_heads = (fields["qk_nope_head_dim"], fields["v_head_dim"]) == (192, 256)  # and so one group
    if not (has_glms_heads or key("expert_group_count", 0)):
        raise ValueError(
            f"it is not GLM-4.7-Flash, and has no {key.prefix}expert_group_count to say how it routes; "
            "convert it again with a newer llama.cpp"
        )
    return fields


def glm_moe_dsa(key: Keys) -> Fields:
    own = key("attention.indexer.types", None) or own_indexers(key)
    return glm_mixture(key) | latent_attention(key) | indexer(key, own)


def glm5_next(key: Keys) -> Fields:
    kv_heads = key("attention.head_count_kv")[: len(key.layers)]
    limit = key.same_for_all("swiglu_clamp_exp")
    if key.same_for_all("swiglu_clamp_shexp", limit) != limit:
        raise ValueError(f"{key.prefix}swiglu_clamp_shexp must equal swiglu_clamp_exp")
    own_indexer = key("attention.indexer.types", [True] * len(key.layers))
    own = dict(
        layer_types=["indexed_attention" if heads else "linear_attention" for heads in kv_heads],
        linear_num_heads=key.same_for_all("attention.head_count"),
        linear_head_dim=key("kda.head_dim"),
        linear_conv_kernel_dim=key("ssm.conv_kernel"),
        linear_lower_bound=key("kda.gate_lower_bound", None),
        index_kpool=key("attention.indexer.kpool", None) or key("attention.indexer.block_size"),
        index_kpool_always_select_tail=key("attention.indexer.kpool_select_tail", True),
        hc_mult=key("hyper_connection.count"),
        hc_sinkhorn_iters=key("hyper_connection.sinkhorn_iterations"),
        hc_eps=key("hyper_connection.epsilon"),
        swiglu_limit=limit,
    )
    return own | glm_mixture(key) | latent_attention(key) | indexer(key, own_indexer)


ARCHITECTURES: dict[str, tuple[Callable[[Keys], Fields], str]] = {  # the function's name is the model_type
    "granitemoe": (granitemoe, "GraniteMoeForCausalLM"),
    "gpt-oss": (gpt_oss, "GptOssForCausalLM"),
    "falcon-h1": (falcon_h1, "FalconH1ForCausalLM"),
    "glm4moe": (glm4_moe, "Glm4MoeForCausalLM"),
    "deepseek2": (glm4_moe_lite, "Glm4MoeLiteForCausalLM"),
    "glm-dsa": (glm_moe_dsa, "GlmMoeDsaForCausalLM"),
    "glm5-next": (glm5_next, "Glm5NextForConditionalGeneration"),
    "glm5next": (glm5_next, "Glm5NextForConditionalGeneration"),
}


def config_fields(keys: dict[str, Value], tensors: dict[str, StoredTensor], file_name: str) -> Fields:
    architecture = keys.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{file_name} has the architecture {architecture!r:.80}; moezoo runs {', '.join(ARCHITECTURES)}"
        )
    translate, model_class = ARCHITECTURES[architecture]
    key = Keys(keys, tensors)
    fields = common(key) | translate(key)
    outer = dict(model_type=translate.__name__, architectures=[model_class])
    if translate is glm5_next:
        return outer | dict(text_config=fields, tie_word_embeddings=fields["tie_word_embeddings"])
    return outer | fields
