"""One short file a family, the decoder that they share, and the registry."""

from moezoo.models import falcon_h1, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa, gpt_oss, granitemoe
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

for _module in (falcon_h1, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa, gpt_oss, granitemoe):
    register_family(_module.FAMILY)
