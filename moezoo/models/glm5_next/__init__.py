"""GLM-5.3-Flash: a text model, and a vision tower whose embeddings take the place of an image's placeholders."""

from moezoo.models.family import Family
from moezoo.models.glm5_next.text import GGUF, REFERENCE, build, draft, sources
from moezoo.models.glm5_next.tower import VISION

FAMILY = Family(
    "glm5_next",
    build,
    sources,
    prefix="model.language_model.",
    skipped=(("the vision tower", VISION.prefix),),
    draft=draft,
    refused_input=lambda config: {
        "image": (config.image_start_token_id, config.image_token_id),
        "video": (config.video_start_token_id, config.video_token_id),
        "video frame": (config.video_start_token_id, config.image_start_token_id),  # as the processor expands a video
    },
    gguf=GGUF,
    reference=REFERENCE,
    limits={
        "linear_num_heads linear_head_dim": (1, 1 << 14),
        "hc_sinkhorn_iters index_kpool": (1, 1024),
        "linear_conv_kernel_dim hc_mult": (1, 16),
    },
    vision=VISION,
)
