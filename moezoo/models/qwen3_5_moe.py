"""Qwen3.5 and 3.6, the text model. The arithmetic is that of qwen3_next.py, and only the files differ.

Their RoPE has sections for an image's time, height and width. In text the three are equal, so it is plain RoPE.
"""

from dataclasses import replace
from functools import partial

import torch
from einops import rearrange
from torch import Tensor
from transformers import PreTrainedConfig

from moezoo.models import qwen3_moe, qwen3_next
from moezoo.models.family import Source, stacked_experts
from moezoo.models.gguf import Gguf, GgufSource, log_of_negated, split_sources
from moezoo.models.gguf_keys import ABSENT, Fields, GgufKeys
from moezoo.models.qwen3_next import Config


def sources(config: PreTrainedConfig) -> list[Source]:
    text = config.get_text_config()
    qkv = Config.read(text).qkv_sizes
    return [
        *stacked_experts("mlp.experts", text.moe_intermediate_size),
        *(Source(f"self_attn.in_proj_{x}", "linear_attn.in_proj_qkv", qkv, share) for share, x in enumerate("qkv")),
        *(Source(f"self_attn.in_proj_{x}", f"linear_attn.in_proj_{x}") for x in "zba"),
        *qwen3_next.common_sources(text),
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    fields: Fields = qwen3_next.gguf_fields(key) | dict(intermediate_size=ABSENT)
    sections = key.values.get(key.prefix + "rope.dimension_sections", [11, 11, 10])[:3]
    fields["rope_parameters"] |= dict(mrope_section=list(map(int, sections)), mrope_interleaved=True)
    return fields


def by_key_head(rows: Tensor, c: Config, start: int = 0) -> Tensor:
    """From `start` on, a file has the first value head of every key head, then the second of each, and so on."""
    sizes = dict(key=c.linear_num_key_heads, member=c.linear_num_value_heads // c.linear_num_key_heads)
    values = rearrange(rows[start:], "(member key channel) ... -> (key member channel) ...", **sizes)
    return torch.cat([rows[:start], values])


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    c = Config.read(config)
    qkv = c.qkv_sizes
    heads = partial(by_key_head, c=c)
    values = partial(heads, start=sum(qkv[:2]))
    return [
        *qwen3_next.COMMON_GGUF_SOURCES,
        *split_sources(r"self_attn\.in_proj_{}", "qkv", "attn_qkv", qkv, values),
        *split_sources(r"self_attn\.{}_conv1d", "qkv", "ssm_conv1d", qkv, values),
        GgufSource(r"self_attn\.in_proj_z", "attn_gate", heads),
        GgufSource(r"self_attn\.in_proj_b", "ssm_beta", heads),
        GgufSource(r"self_attn\.in_proj_a", "ssm_alpha", heads),
        GgufSource(r"self_attn\.A_log", "ssm_a", lambda a: heads(log_of_negated(a))),
        GgufSource(r"self_attn\.dt_bias", "ssm_dt.bias", heads),
        GgufSource(r"self_attn\.out_proj", "ssm_out", reorder_inputs=heads),
    ]


GGUF = Gguf(
    ("qwen35moe",),
    "Qwen3_5MoeForConditionalGeneration",
    gguf_fields,
    gguf_sources,
    end_tokens=qwen3_moe.END_TOKENS,
    in_text_config=True,
)
TEXT_FAMILY = replace(qwen3_next.FAMILY, model_type="qwen3_5_moe_text", sources=sources, gguf=None)
FAMILY = replace(
    TEXT_FAMILY,
    model_type="qwen3_5_moe",
    prefix="model.language_model.",
    skipped=(("the vision tower", "model.visual."),),
    refused_input=lambda config: {
        "image": (config.vision_start_token_id, config.image_token_id),
        "video": (config.vision_start_token_id, config.video_token_id),
    },
    gguf=GGUF,
)
