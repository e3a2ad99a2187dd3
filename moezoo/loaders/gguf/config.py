"""From a GGUF file's keys to the fields of config.json. The file's family reads all but the common ones."""

import numpy as np

from moezoo.errors import CheckpointError
from moezoo.loaders.config import MOST_LAYERS
from moezoo.loaders.gguf.header import StoredTensor, Value
from moezoo.loaders.gguf.tensors import values
from moezoo.loaders.gguf.tokenizer import special_ids
from moezoo.models.family import find_gguf_family, gguf_families
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import ABSENT, Fields, GgufKeys

COMMON_KEYS = {  # each is read unless the family gives the field itself, as it must if layers differ in it
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
# Keys that change the result, with the value at which they do nothing. Any other needs a family that reads it.
NEUTRAL = {
    "attention.temperature_scale": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.attn_factor": 1,
}


def config_fields(keys: dict[str, Value], tensors: dict[str, StoredTensor], file_name: str) -> tuple[Gguf, Fields]:
    architecture = keys.get("general.architecture")
    known = gguf_families()
    if not isinstance(architecture, str) or architecture not in known:
        raise CheckpointError(f"{file_name} has the architecture {architecture!r:.80}; moezoo runs {', '.join(known)}")
    quantized = {name for name, tensor in tensors.items() if tensor.blocks}
    key = GgufKeys(keys, tensors, quantized, lambda name: values(tensors[name]))
    if not 0 < key.layers.stop <= MOST_LAYERS:
        raise ValueError(f"it has {key.layers.stop} layers, and a model may have 1 to {MOST_LAYERS:,}")
    gguf, model_type = find_gguf_family(architecture, key)
    fields = dict(
        vocab_size=tensors["token_embd.weight"].shape[0],
        num_hidden_layers=len(key.layers),
        tie_word_embeddings="output.weight" not in tensors,
        **special_ids(keys, gguf.end_tokens),
    )
    fields |= gguf.fields(key)
    fields |= {field: key(name) for field, name in COMMON_KEYS.items() if field not in fields}
    fields = {name: value for name, value in fields.items() if value is not ABSENT}
    for name, neutral in NEUTRAL.items():
        if name not in key.used and not np.array_equal(np.asarray(keys.get(key.prefix + name, neutral)), neutral):
            raise ValueError(f"it sets {key.prefix}{name}, which moezoo's {model_type} does not compute")
    if gguf.in_text_config:
        fields = dict(text_config=fields, tie_word_embeddings=fields["tie_word_embeddings"])
    return gguf, dict(model_type=model_type, architectures=[gguf.model_class]) | fields
