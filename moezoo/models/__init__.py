"""One short file a family, the decoder that they share, and the registry."""

from moezoo.models import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    falcon_h1,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm5_next,
    glm_moe_dsa,
    gpt_oss,
    granitemoe,
    granitemoehybrid,
    kimi,
    minimax_m2,
    mixtral,
    nemotron_h,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import Family, ReferenceModel, Source, register_family
from moezoo.models.gguf import Gguf, GgufSource
from moezoo.models.gguf_keys import GgufKeys, attention_fields, rope_parameters
from moezoo.models.split_rules import LLAMA_3, SplitRule

__all__ = [
    "LLAMA_3",
    "Block",
    "Decoder",
    "Family",
    "Gguf",
    "GgufKeys",
    "GgufSource",
    "Network",
    "ReferenceModel",
    "Source",
    "SplitRule",
    "attention_fields",
    "register_family",
    "rope_parameters",
]

BENCHMARK_CONFIG = granitemoe.BENCHMARK_CONFIG

_MODULES = (
    deepseek_v3, deepseek_v32, falcon_h1, gemma4, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa, gpt_oss, granitemoe,
    granitemoehybrid, minimax_m2, mixtral, nemotron_h, qwen3_5_moe, qwen3_moe, qwen3_next, deepseek_v4,
)  # fmt: skip
for _family in (
    *(module.FAMILY for module in _MODULES),
    kimi.K2,
    kimi.K25,
    gemma4.TEXT_FAMILY,
    qwen3_5_moe.TEXT_FAMILY,
):
    register_family(_family)
