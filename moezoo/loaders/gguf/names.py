"""From the names of a model's tensors to GGUF's."""

import re
from collections.abc import Sequence
from itertools import product

from moezoo.models.gguf import GgufSource

COMMON = [  # what nearly every architecture has
    GgufSource(r"model\.embed_tokens", "token_embd"),
    GgufSource(r"model\.norm", "output_norm"),
    GgufSource(r"lm_head", "output"),
    GgufSource(r"mtp\.(eh_proj|enorm|hnorm)", r"nextn.\1"),
    GgufSource(r"mtp\.norm", "nextn.shared_head_norm"),
    GgufSource(r"input_layernorm", "attn_norm"),
    GgufSource(r"post_attention_layernorm", "ffn_norm post_attention_norm"),
    GgufSource(r"self_attn\.o_proj", "attn_output"),
    GgufSource(r"self_attn\.([qkv])_proj", r"attn_\1"),
    GgufSource(r"self_attn\.([qk])_norm", r"attn_\1_norm"),
    GgufSource(r"mlp\.router\.selection_bias", "exp_probs_b.bias"),
    GgufSource(r"mlp\.router", "ffn_gate_inp"),
    GgufSource(r"mlp\.experts\.(gate|up)_proj", r"ffn_\1_exps ffn_gate_up_exps"),
    GgufSource(r"mlp\.experts\.down_proj", "ffn_down_exps"),
    GgufSource(r"mlp\.shared_experts\.(gate|up|down)_proj", r"ffn_\1_shexp"),
    GgufSource(r"mlp\.(gate|up|down)_proj", r"ffn_\1"),
]


def gguf_names(name: str, layers: int, own: Sequence[GgufSource]) -> dict[str, GgufSource]:
    """Those under which a file may hold our tensor, each with its source. A family's own shut out the common."""
    stem, ending = re.fullmatch(r"(.*?)(\.weight|\.bias)?", name).groups("")  # type: ignore[union-attr]
    block = ""
    if stem.startswith("mtp."):  # the draft layer is the block after the last
        block, stem = f"blk.{layers}.", stem.removeprefix("mtp.block.")
    elif match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", stem):
        block, stem = f"blk.{match[1]}.", match[2]
    endings = (ending, "") if ending == ".weight" else (ending,)  # some converters leave the ending off a norm
    names: dict[str, GgufSource] = {}
    for sources in (own, COMMON):
        for source in sources:
            if match := re.fullmatch(source.ours, stem):
                for end, found in product(endings, match.expand(source.theirs).split()):
                    names.setdefault(block + found + end, source)
        if names:
            return names
    return {name: GgufSource(name, name)}
