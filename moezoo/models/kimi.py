"""Kimi K2, and the text model of K2.5. They are deepseek_v3.py under other names, and their GGUF files open as that."""

from dataclasses import replace

from transformers import DeepseekV3Config

from moezoo.models import deepseek, deepseek_v3
from moezoo.models.family import Source

HEAD_SOURCES = [Source("lm_head", "language_model.lm_head"), Source("lm_head", "lm_head", is_module=True)]
TOWER = "vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."
K2 = replace(deepseek_v3.FAMILY, model_type="kimi_k2", config_class=DeepseekV3Config, gguf=None)
K25 = replace(
    deepseek_v3.FAMILY,
    model_type="kimi_k25",
    sources=lambda config: deepseek.sources(config.text_config) + HEAD_SOURCES,
    prefix="language_model.model.",
    module_prefix="model.language_model.",
    skipped=tuple(("the vision tower", start) for start in TOWER),
    refused_input=lambda config: {"image": (config.image_token_id, config.vision_end_token_id)},
    gguf=None,
)
