"""GLM-5.3-Flash's vision tower: a transformer in which every patch of an image attends to all the others.

    x = patch_embed(patches)
    block:  q, k, v = qkv(norm1(x));  q and k are normalised in each head, and turned by the patch's row and column
            x += proj(softmax(q . k / sqrt(width of q)) v);   x += mlp(norm2(x))
    x = downsample(each square of patches of post_layernorm(x))
    merger:  mlp(gelu(layer_norm(proj(x))))

Both mlps are clamped at swiglu_limit, as the text model's are.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import GatedMLP, Layer, LayerNorm, Linear, RMSNorm, Rope, SwiGLU
from moezoo.models.family import require
from moezoo.models.gguf import GgufSource
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.vision import Grid, ImageTokens, Mmproj, PatchProjection, Stages, Tower, Vision, in_slices

MERGER_NORM_EPS = 1e-5  # whatever the config says


@dataclass(frozen=True, kw_only=True)
class Config:
    """The fields of `vision_config`."""

    depth: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    out_hidden_size: int
    projection_intermediate_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int  # the frames in a patch. The processor repeats an image so many times
    spatial_merge_size: int
    attention_bias: bool
    rms_norm_eps: float
    swiglu_limit: float
    rope_parameters: dict[str, Any]

    def __post_init__(self) -> None:
        for name in (own.name for own in fields(self) if own.type is int):
            value, most = getattr(self, name), 1024 if name == "depth" else 1 << 18
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"vision_config's {name} must be a whole number from 1 to {most:,}, not {value!r:.60}")
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("vision_config's hidden_size must be a multiple of 4 * num_heads")
        if not (self.rms_norm_eps >= 0 and self.swiglu_limit > 0 and self.rope_parameters["rope_type"] == "axial"):
            raise ValueError("vision_config needs a positive rms_norm_eps and swiglu_limit, and the rope_type axial")


class Attention(Layer):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.heads = c.num_heads
        self.qkv = Linear(c.hidden_size, 3 * c.hidden_size, bias=c.attention_bias)
        self.q_norm = RMSNorm(c.hidden_size // c.num_heads, c.rms_norm_eps)
        self.k_norm = RMSNorm(c.hidden_size // c.num_heads, c.rms_norm_eps)
        self.proj = Linear(c.hidden_size, c.hidden_size, bias=c.attention_bias)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x [patch, width] -> the queries, keys and values [patch, 3, head, channel]"""
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        q, k = (ops.rope(own[None], cos[None], sin[None], False)[0] for own in (self.q_norm(q), self.k_norm(k)))
        return torch.stack([q, k, v], 1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q [patch, head, channel] of some patches; k and v [head, patch, channel] of all -> [patch, width]"""
        attended = scaled_dot_product_attention(q.transpose(0, 1)[None], k[None], v[None])
        return self.proj(rearrange(attended, "1 head patch channel -> patch (head channel)"))


class Block(Layer):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.norm1 = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = Attention(c)
        self.norm2 = RMSNorm(c.hidden_size, c.rms_norm_eps)
        activation = SwiGLU(limit=c.swiglu_limit)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, bias=c.attention_bias, activation=activation)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.attn.project(self.norm1(x), cos, sin)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        x = x + self.attn(q, k, v)
        return x + self.mlp(self.norm2(x))


class Merger(GatedMLP):
    def __init__(self, c: Config) -> None:
        super().__init__(c.out_hidden_size, c.projection_intermediate_size, activation=SwiGLU(limit=c.swiglu_limit))
        self.proj = Linear(c.out_hidden_size, c.out_hidden_size)
        self.post_projection_norm = LayerNorm(c.out_hidden_size, MERGER_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(gelu(self.post_projection_norm(self.proj(x))))


class VisionTower(Tower):
    def __init__(self, c: Config) -> None:
        embed = PatchProjection((c.in_channels, c.temporal_patch_size, c.patch_size, c.patch_size), c.hidden_size)
        side = c.spatial_merge_size
        super().__init__(embed.in_features, side)
        self.patch_embed = nn.ModuleDict(dict(proj=embed))
        # Half of a head's pairs turn with the row, and half with the column.
        self.rope = Rope(c.hidden_size // c.num_heads // 2, dict(rope_theta=c.rope_parameters["rope_theta"]))
        self.blocks = nn.ModuleList(Block(c) for _ in range(c.depth))
        self.post_layernorm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.downsample = PatchProjection((c.hidden_size, side, side), c.out_hidden_size)
        self.merger = Merger(c)

    def stages(self, patches: Tensor, grid: Grid) -> Stages:
        rotation = self.rope(self.positions(grid).to(patches.device))
        cos, sin = rotation.cos.flatten(1), rotation.sin.flatten(1)
        x = yield from in_slices(self.patch_embed["proj"], patches)
        for block in self.blocks:
            qkv = yield from in_slices(block.project, x, cos, sin)  # type: ignore[arg-type]
            k, v = rearrange(qkv[:, 1:], "patch two head channel -> two head patch channel").contiguous()
            x = yield from in_slices(partial(block, k=k, v=v), x, qkv[:, 0])
        return (yield from in_slices(self.merge, x.unflatten(0, (-1, self.merge_size**2))))

    def positions(self, grid: Grid) -> Tensor:
        """[patch, 2]: each patch's row and column. The patches of a square follow each other."""
        places = torch.cartesian_prod(*map(torch.arange, grid)).view(*grid, 2)
        side = self.merge_size
        return rearrange(places, "(row y) (column x) two -> (row column y x) two", y=side, x=side)

    def merge(self, squares: Tensor) -> Tensor:
        """squares [token, patch, width] -> [token, the decoder's width]"""
        x = rearrange(self.post_layernorm(squares), "token patch channel -> token (channel patch)")
        return self.merger(self.downsample(x))


def build(config: PreTrainedConfig) -> Tower:
    require(config.vision_config, hidden_act="silu", in_channels=3, out_hidden_size=config.text_config.hidden_size)
    return VisionTower(Config(**{own.name: getattr(config.vision_config, own.name) for own in fields(Config)}))


def processor_fields(config: PreTrainedConfig) -> Fields:
    c = config.vision_config
    return dict(patch_size=c.patch_size, temporal_patch_size=c.temporal_patch_size, merge_size=c.spatial_merge_size)


def mmproj_fields(key: GgufKeys, shapes: Mapping[str, tuple[int, ...]]) -> Fields:
    return dict(
        depth=key("block_count"),
        hidden_size=key("embedding_length"),
        num_heads=key("attention.head_count"),
        intermediate_size=key("feed_forward_length"),
        out_hidden_size=key("projection_dim"),
        projection_intermediate_size=shapes["mm.up.weight"][0],
        image_size=key("image_size"),
        patch_size=key("patch_size"),
        spatial_merge_size=key("spatial_merge_size", 2),
        attention_bias="v.blk.0.attn_qkv.bias" in shapes,
        hidden_act="gelu" if key.values.get("clip.use_gelu") else "silu",
        rms_norm_eps=float(key("attention.layer_norm_epsilon")),
        swiglu_limit=float(key("swiglu_clamp")),
    )


def mmproj_processor_fields(key: GgufKeys) -> Fields:
    token_pixels = (key("patch_size") * key("spatial_merge_size", 2)) ** 2
    pixels = {end: key(f"image_{end}_pixels", None) for end in ("min", "max")}
    return {f"{end}_image_tokens": count // token_pixels for end, count in pixels.items() if count}


MMPROJ = Mmproj(
    "glm5v",
    mmproj_fields,
    mmproj_processor_fields,
    sources=[
        GgufSource(r"patch_embed\.proj", "v.patch_embd"),
        GgufSource(r"blocks\.(\d+)\.norm([12])", r"v.blk.\1.ln\2"),
        GgufSource(r"blocks\.(\d+)\.attn\.(qkv|[qk]_norm)", r"v.blk.\1.attn_\2"),
        GgufSource(r"blocks\.(\d+)\.attn\.proj", r"v.blk.\1.attn_out"),
        GgufSource(r"blocks\.(\d+)\.mlp\.(gate|up|down)_proj", r"v.blk.\1.ffn_\2"),
        GgufSource("post_layernorm", "v.post_ln"),
        GgufSource("downsample", "mm.patch_merger"),
        GgufSource(r"merger\.proj", "mm.model.fc"),
        GgufSource(r"merger\.post_projection_norm", "mm.post_norm"),
        GgufSource(r"merger\.(gate|up|down)_proj", r"mm.\1"),
    ],
    tokens={
        f"{kind}{role}_token_id": f"<|{word}{kind}|>"
        for kind in ("image", "video")
        for role, word in (("", ""), ("_start", "begin_of_"), ("_end", "end_of_"))
    },
)
VISION = Vision(
    build,
    "model.visual.",
    lambda config: ImageTokens(config.image_start_token_id, config.image_token_id, config.image_end_token_id),
    processor_fields,
    MMPROJ,
)
