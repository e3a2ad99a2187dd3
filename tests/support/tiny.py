"""Tiny seeded checkpoints, one function per model family, written with transformers only.

    glm4_moe(folder)                     # config.json + model.safetensors; returns the folder
    glm_moe_dsa(folder, index_topk=4)    # any config field can be overridden
    gpt_oss(folder, mxfp4=True)

Default initialisation hides mistakes (norms are 1, biases 0, attention is nearly uniform), so every
stored tensor is redrawn, from a generator keyed by the seed and the tensor's name. All values are
exact in bfloat16: float32 and bfloat16 loads hold the same weights. Windows, chunks and top-k limits
are 8, so a prompt of 20 tokens or more crosses them all. There is no EOS token.
Always pass `attention_mask` to `generate`: a random model also emits the pad id, 0.
"""

import json
import shutil
import string
import zlib
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 256
PAD_TOKEN_ID = 0

_COMMON = dict(
    vocab_size=VOCAB_SIZE, hidden_size=64, intermediate_size=96, num_hidden_layers=3,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512, rms_norm_eps=1e-3,
    pad_token_id=PAD_TOKEN_ID, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
_GLM_MOE = dict(
    moe_intermediate_size=48, n_routed_experts=8, num_experts_per_tok=3, n_shared_experts=1,
    n_group=4, topk_group=2, routed_scaling_factor=1.8,
)  # fmt: skip
_MLA = dict(
    num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=24, qk_rope_head_dim=8,
    v_head_dim=20,
)  # fmt: skip
# Each indexer head is rectified, so a score is exactly 0 with probability 2**-heads. Few heads mean
# ties at the top-k boundary, and then the selection depends on the shape of the call.
_INDEXER = dict(index_topk=8, index_n_heads=32, index_head_dim=16)
_QWEN_MOE = dict(head_dim=24, num_experts=8, num_experts_per_tok=3, moe_intermediate_size=48)
_DELTA_NET = dict(
    num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2, shared_expert_intermediate_size=32,
    linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=16, linear_value_head_dim=32,
)  # fmt: skip
_YARN = dict(
    rope_type="yarn", rope_theta=500.0, factor=4.0, beta_fast=8.0, beta_slow=1.0, original_max_position_embeddings=128,
    mscale=1.0, mscale_all_dim=1.0,
)  # fmt: skip


def glm4_moe(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """GLM-4.5/4.6: GQA with biases, QK norm, partial RoPE, grouped sigmoid routing."""
    fields = _COMMON | _GLM_MOE | dict(
        head_dim=24, attention_bias=True, use_qk_norm=True, first_k_dense_replace=1,
        num_nextn_predict_layers=int(mtp), rope_parameters=_rope(partial_rotary_factor=0.5),
    )  # fmt: skip
    return _write(folder, "glm4_moe", fields | overrides, seed, dtype, mtp)


def glm4_moe_lite(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """GLM-4.7-Flash: multi-head latent attention (MLA) with interleaved RoPE."""
    fields = _COMMON | _GLM_MOE | _MLA | dict(num_nextn_predict_layers=int(mtp), rope_parameters=_rope())
    return _write(folder, "glm4_moe_lite", fields | overrides, seed, dtype, mtp)


def glm_moe_dsa(folder, *, seed=0, dtype=torch.float32, mtp=False, shared_indexers=False, **overrides) -> Path:
    """GLM-5.x: MLA with a top-k indexer. With `shared_indexers`, odd layers reuse the previous selection."""
    fields = _COMMON | _GLM_MOE | _MLA | _INDEXER | dict(
        num_hidden_layers=4, first_k_dense_replace=1, num_nextn_predict_layers=int(mtp),
        rope_parameters=_rope(),
    ) | overrides  # fmt: skip
    kinds = ["shared" if shared_indexers and i % 2 else "full" for i in range(fields["num_hidden_layers"])]
    return _write(folder, "glm_moe_dsa", dict(indexer_types=kinds) | fields, seed, dtype, mtp)


def glm5_next(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """GLM-5.3-Flash: linear attention (KDA), MLA with a pooled indexer, hyper-connections.

    Overrides go to the text config. The checkpoint includes a one-block vision tower; load it with
    `AutoModelForImageTextToText`. The last six ids of the vocabulary are image and video markers.
    """
    text = _COMMON | _GLM_MOE | _MLA | _INDEXER | dict(
        num_hidden_layers=4, layer_types=["linear_attention", "indexed_attention"] * 2,
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"], qk_rope_head_dim=0, index_kpool=4,
        linear_num_heads=3, linear_head_dim=16, linear_lower_bound=-3.0, swiglu_limit=1.5, hc_mult=4,
    ) | overrides  # fmt: skip
    vision = dict(
        depth=1, hidden_size=16, num_heads=2, intermediate_size=16, projection_intermediate_size=16,
        out_hidden_size=text["hidden_size"], image_size=8, patch_size=2,
    )  # fmt: skip
    markers = ["image", "video", "image_start", "image_end", "video_start", "video_end"]
    ids = {f"{name}_token_id": text["vocab_size"] - 1 - i for i, name in enumerate(markers)}
    return _write(folder, "glm5_next", dict(text_config=text, vision_config=vision, **ids), seed, dtype)


def falcon_h1(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Falcon-H1: attention and Mamba-2 in parallel; every multiplier has its own value.

    `mamba_proj_bias` and `time_step_limit` keep their defaults: with either set, transformers 5.27.1
    disagrees with itself (left padding and cached decoding respectively). Its full forward pass on
    one unpadded row remains usable as a reference.
    """
    fields = _COMMON | dict(
        head_dim=24, rope_parameters=_rope(), attention_bias=True, mlp_bias=True, projectors_bias=True,
        mamba_d_ssm=48, mamba_n_heads=6, mamba_d_head=8, mamba_n_groups=2, mamba_d_state=16,
        mamba_chunk_size=8, mamba_rms_norm=True, mamba_norm_before_gate=False,
        embedding_multiplier=1.7, lm_head_multiplier=0.8, key_multiplier=0.7, mlp_multipliers=[1.3, 0.6],
        attention_in_multiplier=1.2, attention_out_multiplier=0.9, ssm_in_multiplier=1.1,
        ssm_out_multiplier=0.75, ssm_multipliers=[0.85, 1.25, 1.4, 1.15, 0.65],
    )  # fmt: skip
    return _write(folder, "falcon_h1", fields | overrides, seed, dtype)


def gpt_oss(folder, *, seed=0, dtype=torch.float32, mxfp4=False, **overrides) -> Path:
    """GPT-OSS: sinks, alternating sliding window, YaRN, a SwiGLU clamp low enough to act.

    With `mxfp4`, the experts are stored as `*_blocks` and `*_scales`. The same call without it
    stores exactly the dequantised values, so the two checkpoints are the same model.
    """
    yarn = _rope(
        rope_type="yarn", factor=4.0, beta_fast=8.0, beta_slow=1.0, truncate=False,
        original_max_position_embeddings=128,
    )  # fmt: skip
    fields = _COMMON | dict(
        num_hidden_layers=4, head_dim=24, num_local_experts=8, num_experts_per_tok=3, sliding_window=8,
        swiglu_limit=1.5, rope_parameters=yarn,
    )  # fmt: skip
    folder = _write(folder, "gpt_oss", fields | overrides, seed, dtype)
    tensors = read(folder)
    for name in [n for n in tensors if n.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        blocks, scales, values = _quantize_mxfp4(tensors.pop(name).mT)
        if mxfp4:
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = values.mT.to(dtype)
    skip = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return store(folder, tensors, dict(quant_method="mxfp4", modules_to_not_convert=skip) if mxfp4 else None)


def granitemoe(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Granite-MoE: fused experts, four multipliers, tied embeddings."""
    fields = _COMMON | dict(
        intermediate_size=48, num_local_experts=8, num_experts_per_tok=3, tie_word_embeddings=True,
        attention_bias=True, rope_parameters=_rope(), embedding_multiplier=1.7, attention_multiplier=0.35,
        residual_multiplier=0.8, logits_scaling=0.6,
    )  # fmt: skip
    return _write(folder, "granitemoe", fields | overrides, seed, dtype)


def mixtral(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Mixtral: the plainest MoE."""
    fields = _COMMON | dict(num_local_experts=8, num_experts_per_tok=3, rope_parameters=_rope())
    return _write(folder, "mixtral", fields | overrides, seed, dtype)


def qwen3_moe(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Qwen3-MoE and Qwen3-Coder: QK norm, softmax routing, and here one dense layer."""
    fields = _COMMON | _QWEN_MOE | dict(norm_topk_prob=True, mlp_only_layers=[1], rope_parameters=_rope())
    return _write(folder, "qwen3_moe", fields | overrides, seed, dtype)


def qwen3_next(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """Qwen3-Next: Gated DeltaNet with interleaved projections, gated attention, a gated shared expert."""
    fields = _COMMON | _QWEN_MOE | _DELTA_NET | dict(rope_parameters=_rope(partial_rotary_factor=0.5))
    return _write(folder, "qwen3_next", fields | overrides, seed, dtype, mtp)


def qwen3_5_moe(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """Qwen3.5 and 3.6: Qwen3-Next's layers with separate projections, under a multimodal config."""
    rope = _rope(partial_rotary_factor=0.5, mrope_section=[2, 2, 2], mrope_interleaved=True)
    text = _COMMON | _QWEN_MOE | _DELTA_NET | dict(rope_parameters=rope) | overrides
    del text["intermediate_size"]
    vision = dict(
        depth=1, hidden_size=16, num_heads=2, intermediate_size=16, out_hidden_size=text["hidden_size"],
        patch_size=2, num_position_embeddings=16,
    )  # fmt: skip
    ids = _last_ids(text, "image", "video", "vision_start", "vision_end")
    return _write(folder, "qwen3_5_moe", dict(text_config=text, vision_config=vision, **ids), seed, dtype, mtp)


def deepseek_v3(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """DeepSeek-V3, R1 and Kimi K2: MLA, with YaRN's factor in the softmax scale."""
    fields = _COMMON | _GLM_MOE | _MLA | dict(first_k_dense_replace=1, num_mtp_layers=int(mtp), rope_parameters=_YARN)
    return _write(folder, "deepseek_v3", fields | overrides, seed, dtype, mtp)


def deepseek_v32(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """DeepSeek-V3.2: the same with a top-k indexer."""
    fields = _COMMON | _GLM_MOE | _MLA | _INDEXER | dict(first_k_dense_replace=1, rope_parameters=_YARN)
    fields["num_nextn_predict_layers"] = int(mtp)
    return _write(folder, "deepseek_v32", fields | overrides, seed, dtype, mtp)


def deepseek_v4(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """DeepSeek-V4: a window beside compressed attention at two rates, hash routing, hyper-connections.

    The tensors have the publisher's names. FP4 holds the routed experts exactly, if their sizes suit it.
    """
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    common = {key: value for key, value in _COMMON.items() if key != "intermediate_size"}
    yarn = {key: value for key, value in _YARN.items() if not key.startswith("mscale")}
    fields = common | _INDEXER | dict(
        num_hidden_layers=4, layer_types=["sliding_attention", *[sparse, heavy] * 4], index_topk=3,
        compress_rates={sparse: 4, heavy: 8}, sliding_window=8, num_hash_layers=1,
        num_key_value_heads=1, head_dim=32, qk_rope_head_dim=8, q_lora_rank=48, o_groups=2, o_lora_rank=32,
        moe_intermediate_size=64, n_routed_experts=8, num_experts_per_tok=3, swiglu_limit=1.5, hc_eps=1e-3,
        rope_theta=500.0, compress_rope_theta=900.0, rope_parameters=yarn, num_nextn_predict_layers=int(mtp),
    ) | overrides  # fmt: skip
    tensors = {}
    for name, tensor in read(_write(folder, "deepseek_v4", fields, seed, dtype, mtp)).items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        is_rounded = ".experts." in name and tensor.shape[-1] % 32 == 0
        tensors[name.replace(".attn.norm.", ".attn.kv_norm.")] = (
            _quantize_mxfp4(tensor)[2].to(dtype) if is_rounded else tensor
        )
    # `Trainer` cannot read mlp_layer_types back from a checkpoint, and the publisher does not write it.
    return store(edit_config(folder, mlp_layer_types=None, num_hash_layers=fields["num_hash_layers"]), tensors)


def publish_deepseek_v4(source, folder) -> Path:
    """The same model with the publisher's config fields, and with its routed experts in FP4."""
    shutil.copytree(source, folder)
    tensors = read(source)
    for name, tensor in list(tensors.items()):
        if ".experts." in name:
            blocks, exponents, values = _quantize_mxfp4(tensor)
            assert torch.equal(values, tensor.float())
            tensors[name] = blocks.flatten(1).view(torch.int8)
            tensors[name.removesuffix("weight") + "scale"] = exponents.view(torch.float8_e8m0fnu)
    fields = json.loads((Path(source) / "config.json").read_text())
    rope = fields.pop("rope_parameters")["compress"]
    unpublished = ("rope_theta", "partial_rotary_factor", "attention_factor")
    fields["rope_scaling"] = {key.replace("rope_", ""): rope[key] for key in rope if key not in unpublished}
    fields["compress_ratios"] = [fields["compress_rates"].get(kind, 0) for kind in fields["layer_types"]]
    del fields["partial_rotary_factor"], fields["mlp_layer_types"]
    if set(fields["compress_ratios"]) <= {0, 4, 128}:  # the ratios can say no more
        del fields["layer_types"], fields["compress_rates"]
    (Path(folder) / "config.json").write_text(json.dumps(fields | dict(expert_dtype="fp4")))
    return store(folder, tensors)


def minimax_m2(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """MiniMax-M2: one QK norm over all heads, partial RoPE, sigmoid routing with a bias."""
    fields = _COMMON | dict(
        head_dim=24, num_local_experts=8, num_experts_per_tok=3, rope_parameters=_rope(partial_rotary_factor=0.5),
    )  # fmt: skip
    return _write(folder, "minimax_m2", fields | overrides, seed, dtype)


def gemma4(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Gemma 4's MoE: GELU experts beside a dense MLP, two head widths, two RoPEs, K = V in global layers."""
    proportional = _rope(rope_type="proportional", rope_theta=900.0, partial_rotary_factor=0.25)
    ropes = dict(sliding_attention=_rope(), full_attention=proportional)
    text = _COMMON | dict(
        num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=8, head_dim=16,
        global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True, rope_parameters=ropes,
        enable_moe_block=True, num_experts=8, top_k_experts=3, moe_intermediate_size=48,
        hidden_size_per_layer_input=0, final_logit_softcapping=3.0,
    ) | overrides  # fmt: skip
    vision = dict(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2,
        head_dim=8, patch_size=2, position_embedding_size=16,
    )  # fmt: skip
    ids = _last_ids(text, "boi", "eoi", "boa")  # transformers would replace a placeholder that a random model wrote
    return _write(folder, "gemma4", dict(text_config=text, vision_config=vision, **ids), seed, dtype)


def nemotron_h(folder, *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """Nemotron 3: one Mamba-2, attention or MoE a block; experts with no gate and a squared ReLU."""
    common = {key: value for key, value in _COMMON.items() if key not in ("num_hidden_layers", "rms_norm_eps")}
    fields = common | _GLM_MOE | dict(
        hybrid_override_pattern="ME*EME", head_dim=24, layer_norm_epsilon=1e-3, moe_shared_expert_intermediate_size=64,
        mamba_num_heads=6, mamba_head_dim=16, n_groups=2, ssm_state_size=16, chunk_size=8,
        num_nextn_predict_layers=int(mtp),
    )  # fmt: skip
    overrides.pop("num_hidden_layers", None)  # the pattern says it
    return _write(folder, "nemotron_h", fields | overrides, seed, dtype, mtp)


def granitemoehybrid(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Granite 4.0-H: Mamba-2 or attention with no RoPE, then Granite's MoE with a shared MLP."""
    fields = _COMMON | dict(
        num_hidden_layers=4, layer_types=["mamba", "attention", "mamba", "mamba"], position_embedding_type="nope",
        intermediate_size=48, shared_intermediate_size=32, num_local_experts=8, num_experts_per_tok=3,
        mamba_n_heads=8, mamba_d_state=16, mamba_chunk_size=8, tie_word_embeddings=True,
        embedding_multiplier=1.7, attention_multiplier=0.35, residual_multiplier=0.8, logits_scaling=0.6,
    )  # fmt: skip
    return _write(folder, "granitemoehybrid", fields | overrides, seed, dtype)


def kimi_k25(folder, *, seed=0, dtype=torch.float32, **overrides) -> Path:
    """Kimi K2.5: DeepSeek-V3 beside a vision tower."""
    text = _COMMON | _GLM_MOE | _MLA | dict(first_k_dense_replace=1, rope_parameters=_YARN) | overrides
    vision = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2, patch_size=2)
    ids = _last_ids(text, "vision_start", "vision_end")  # with no placeholder, as for Gemma
    outer = dict(projection_hidden_size=16, tie_word_embeddings=False, **ids)
    _write(folder, "kimi_k25", dict(text_config=text, vision_config=vision, **outer), seed, dtype)
    # `save_pretrained` gives the text model's layers the tower's name for them, which the publisher does not.
    return store(folder, {name.replace(".model.blocks.", ".model.layers."): t for name, t in read(folder).items()})


def _last_ids(text: dict, *markers: str) -> dict:
    return {f"{name}_token_id": text["vocab_size"] - 1 - i for i, name in enumerate(markers)}


FAMILIES = {
    f.__name__: f
    for f in (
        glm4_moe, glm4_moe_lite, glm_moe_dsa, glm5_next, falcon_h1, gpt_oss, granitemoe, mixtral, qwen3_moe, qwen3_next,
        qwen3_5_moe, gemma4, deepseek_v3, deepseek_v32, kimi_k25, minimax_m2, nemotron_h, granitemoehybrid, deepseek_v4,
    )
}  # fmt: skip


CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def add_tokenizer(folder, chat_template=CHAT_TEMPLATE) -> Path:
    """One token a character, for a vocabulary in which every id decodes to something."""
    specials = ["<|user|>", "<|assistant|>", "<|system|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    letters = [*string.printable[:97], *map(chr, range(0x400, 0x500))][: VOCAB_SIZE - len(specials) - 1]
    vocabulary = {token: i for i, token in enumerate(["<pad>", *specials, *letters])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<pad>", *specials])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", padding_side="left")
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _rope(**fields) -> dict:
    return dict(rope_type="default", rope_theta=500.0) | fields


def draw(name: str, shape, seed: int, experts_have_inputs_first=False) -> torch.Tensor:
    """Values for one on-disk tensor, scaled to keep activations near 1."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    x = torch.empty(shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
    if name.endswith("A_log"):
        x = x - 0.5
    elif name.endswith("dt_bias"):
        x = x - 1.5  # slow decay: the recurrent state matters many tokens later
    elif name.endswith(("sinks", "attn_sink")):
        x = x + 1.5
    elif name.endswith(("e_score_correction_bias", "ffn.gate.bias")):
        x = 0.2 * x
    elif name.endswith(("bias", "_base", "_ape", ".ape")):
        x = 0.4 * x
    elif x.ndim == 1:  # norm weights, D, hyper-connection scales
        x = 1 + 0.5 * x
    else:
        inputs_first = experts_have_inputs_first and name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        x = x * (3 / shape[-2 if inputs_first else -1]) ** 0.5
    return x.to(torch.bfloat16)


def _write(folder, model_type: str, fields: dict, seed: int, dtype: torch.dtype, mtp: bool = False) -> Path:
    """Let `save_pretrained` choose names and shapes, then replace every value."""
    folder = Path(folder)
    config = transformers.AutoConfig.for_model(model_type, **fields)
    auto = transformers.AutoModelForImageTextToText if "vision_config" in fields else transformers.AutoModelForCausalLM
    as_published = model_type != "qwen3_5_moe"  # whose publisher stacks the experts, as transformers' modules do
    with torch.random.fork_rng(devices=[]):
        auto.from_config(config, dtype=dtype).save_pretrained(folder, save_original_format=as_published)
    like = read(folder)
    inputs_first = model_type == "gpt_oss"
    if mtp:
        like |= _MTP_LAYERS.get(model_type, _mtp_layer)(like, config.get_text_config())
    values = {name: draw(name, t.shape, seed, inputs_first) for name, t in like.items()}
    tensors = {name: _gain_near_one(model_type, name, t).to(like[name].dtype) for name, t in values.items()}
    for name in [name for name in like if name.endswith("tid2eid")]:  # each token's experts
        tokens, top_k = like[name].shape
        tensors[name] = draw(name, (tokens, config.n_routed_experts), seed).argsort(stable=True)[:, :top_k]
    return store(folder, tensors)


def _gain_near_one(model_type: str, name: str, values: torch.Tensor) -> torch.Tensor:
    """Qwen's hybrids add 1 to a norm's weight, and Gemma leaves the scale of its scores to q's norm."""
    is_norm = values.ndim == 1 and "norm" in name and "linear_attn" not in name
    if model_type in ("qwen3_next", "qwen3_5_moe") and is_norm:
        return values - 1
    return values / 4 if model_type == "gemma4" and "q_norm" in name else values


def _mtp_layer(tensors: dict, config) -> dict:
    """Templates for a multi-token-prediction layer, stored as one layer past the last."""
    n, norm, table = config.num_hidden_layers, tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    source = f"model.layers.{n - 1}."
    layer = {name.removeprefix(source): t for name, t in tensors.items() if name.startswith(source)}
    layer |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {f"{name}.weight": table for name in ("embed_tokens", "shared_head.head")}
    layer["eh_proj.weight"] = table.new_empty(config.hidden_size, 2 * config.hidden_size)
    return {f"model.layers.{n}.{name}": t for name, t in layer.items()}


def _layer(tensors: dict, number: int, start: str) -> dict:
    """That layer's tensors, under another start."""
    parts = {name: name.partition(f".layers.{number}.")[2] for name in tensors}
    return {start + part: tensors[name] for name, part in parts.items() if part}


def _qwen_mtp_layer(tensors: dict, config) -> dict:
    norm = torch.empty(config.hidden_size)
    own = {f"mtp.{name}.weight": norm for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    own["mtp.fc.weight"] = torch.empty(config.hidden_size, 2 * config.hidden_size)
    return own | _layer(tensors, config.layer_types.index("full_attention"), "mtp.layers.0.")


def _nemotron_mtp_layer(tensors: dict, config) -> dict:
    norm = torch.empty(config.hidden_size)
    own = {f"mtp.layers.{name}.weight": norm for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    own["mtp.layers.0.eh_proj.weight"] = torch.empty(config.hidden_size, 2 * config.hidden_size)
    attention, moe = map(config.layers_block_type.index, ("full_attention", "moe"))
    return own | _layer(tensors, attention, "mtp.layers.0.") | _layer(tensors, moe, "mtp.layers.1.")


def _deepseek_v4_mtp_layer(tensors: dict, config) -> dict:
    width = config.hidden_size
    own = {f"mtp.0.{name}.weight": torch.empty(width) for name in ("enorm", "hnorm", "norm")}
    own |= {f"mtp.0.{name}_proj.weight": torch.empty(width, width) for name in "eh"}
    own |= {f"mtp.0.hc_head_{name}": tensors[f"model.hc_head.hc_{name}"] for name in ("fn", "base", "scale")}
    layer = _layer(tensors, config.mlp_layer_types.index("moe"), "mtp.0.")
    block = {name: t for name, t in layer.items() if ".compressor." not in name and ".indexer." not in name}
    return own | block


_MTP_LAYERS = dict(qwen3_next=_qwen_mtp_layer, qwen3_5_moe=_qwen_mtp_layer, nemotron_h=_nemotron_mtp_layer)
_MTP_LAYERS["deepseek_v4"] = _deepseek_v4_mtp_layer


def _quantize_mxfp4(weight: torch.Tensor):
    """[..., out, in] -> packed e2m1 codes (low nibble first), e8m0 scales per 32 inputs, their values."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = weight.float().unflatten(-1, (-1, 32))
    exponent = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    exponent += torch.arange(exponent.numel()).view(exponent.shape) % 7 % 2  # neighbouring scales differ
    index = torch.bucketize((groups.abs() / exponent.exp2()).contiguous(), (levels[1:] + levels[:-1]) / 2)
    codes = (index + 8 * (groups < 0)).to(torch.uint8)
    values = levels[index] * groups.sign() * exponent.exp2()
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponent[..., 0] + 127).to(torch.uint8), values.flatten(-2)


def read(folder) -> dict:
    # Cloned, because the file is memory-mapped and about to be overwritten.
    return {name: t.clone() for name, t in load_file(Path(folder) / "model.safetensors").items()}


def store(folder, tensors: dict, quantization: dict | None = None) -> Path:
    folder = Path(folder)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        edit_config(folder, quantization_config=quantization)
    return Path(folder)


def edit_config(folder, **fields) -> Path:
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return Path(folder)
