"""One short file a family, the decoder that they share, and the registry."""

from moezoo.models import falcon_h1, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa, gpt_oss, granitemoe
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import Family, Source, register_family

__all__ = ["Block", "Decoder", "Family", "Network", "Source", "register_family"]

for _module in (falcon_h1, glm4_moe, glm4_moe_lite, glm5_next, glm_moe_dsa, gpt_oss, granitemoe):
    register_family(_module.FAMILY)
