"""What the GLM families share, beyond the layers that they take from deepseek.py."""

from functools import partial

from transformers import PreTrainedConfig

from moezoo.models import deepseek
from moezoo.models.family import ReferenceModel
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.split_rules import LLAMA_3

SPLIT_RULES = {"glm4": LLAMA_3, "glm5": LLAMA_3}
LATENT_REFERENCE = ReferenceModel(prepare=deepseek.set_latent_norm_eps)
glm_gguf = partial(Gguf, end_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"), split_rules=SPLIT_RULES)


def indexer_fields(key: GgufKeys, own: list[bool]) -> Fields:
    return deepseek.indexer_fields(key) | dict(indexer_types=["full" if is_own else "shared" for is_own in own])


def indexer_copies(config: PreTrainedConfig) -> dict[str, tuple[str, ...]]:
    starts = (f"blk.{layer}.indexer" for layer, kind in enumerate(config.indexer_types) if kind == "shared")
    return {"a copy of an earlier layer's indexer": tuple(starts)}
