"""What a family declares: how to build it from a config, and where its checkpoints keep each tensor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from transformers import PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.layers import SwiGLU
from moezoo.models.decoder import DraftLayer, Network
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import GgufKeys
from moezoo.models.vision import Vision


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """A family's config lists the fields of config.json that it reads. transformers has filled in their defaults."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int = 0  # of a dense MLP, which not every family has
    num_hidden_layers: int
    num_attention_heads: int
    rms_norm_eps: float
    tie_word_embeddings: bool = False  # the head is the embedding table

    @classmethod
    def read(cls, config: PreTrainedConfig) -> Self:
        return cls(**{own.name: getattr(config, own.name) for own in fields(cls) if hasattr(config, own.name)})

    def per_layer(self, field: str, *choices: str) -> list[str]:
        """A list with one of `choices` for each layer."""
        kinds = getattr(self, field)
        if len(kinds) != self.num_hidden_layers or not set(kinds) <= set(choices):
            raise ValueError(
                f"{field} must have one of {' or '.join(choices)} for each of {self.num_hidden_layers} layers"
            )
        return kinds


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(BaseConfig):
    """Of a family with grouped-query attention."""

    num_key_value_heads: int
    attention_bias: bool = False
    rope_parameters: dict[str, Any]
    head_dim: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden_size // self.num_attention_heads)


@dataclass(frozen=True)
class Source:
    """Tensors whose names contain `ours` may be stored with `theirs` in its place.

    `{expert}` in `theirs` means one tensor for each expert, and `{layer}` stands for the layer's number.
    """

    ours: str
    theirs: str
    shares: tuple[int, ...] = (1,)  # the stored rows go to several matrices in turn, this many at a time
    share: int = 0  # which of those is ours
    transposed: bool = False  # floats are stored [in, out]
    saved: bool = True  # `save_pretrained` writes the first source that has this, or else our own name
    axis: int = -1  # along which a tensor that is no matrix has its shares
    is_module: bool = False  # transformers' module has this name, though published files do not; adapters use it


@dataclass(frozen=True)
class ReferenceModel:
    """What `verify` must know to compare a block, part by part, with transformers' own."""

    # (theirs, ours): parts of the names in transformers' modules, replaced one after another
    renames: Callable[[PreTrainedConfig], Sequence[tuple[str, str]]] = lambda config: ()
    joined: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a tensor of theirs that is several of ours
    # Where those take turns in it, rather than follow each other: so many turns
    turns: Callable[[PreTrainedConfig], Mapping[str, int]] = lambda config: {}
    prepare: Callable[[Any, PreTrainedConfig], None] = lambda decoder, config: None  # adjusts their decoder
    # A block's modules, in the order in which they run. A block need not have them all.
    before_mixer: tuple[str, ...] = ("input_layernorm",)
    mixers: tuple[str, ...] = ("self_attn",)
    before_mlp: tuple[str, ...] = ("post_attention_layernorm",)
    other_mlps: tuple[str, ...] = ()  # beside `mlp`
    # For `register_experts`: our form of an activation of their experts, by the qualified name of its method.
    activations: Mapping[str, Callable[[Any], SwiGLU]] = field(default_factory=dict)

    @property
    def parts(self) -> tuple[str, ...]:
        mlp = "mlp.router", "mlp.experts", "mlp.shared_experts", "mlp"
        return *self.before_mixer, "self_attn.indexer", *self.mixers, *self.before_mlp, *self.other_mlps, *mlp

    def reads_residual(self, part: str) -> bool:
        return part in self.before_mixer or part in self.before_mlp


@dataclass(frozen=True)
class Family:
    model_type: str
    build: Callable[[PreTrainedConfig], Network]
    # The first source that the checkpoint has is used, and a tensor's own name is tried last.
    sources: Callable[[PreTrainedConfig], Sequence[Source]] = lambda config: ()
    prefix: str = "model."  # of the decoder's tensors
    skipped: tuple[tuple[str, str], ...] = ()  # (what it is, the start of its tensors' names)
    draft: Callable[[PreTrainedConfig], DraftLayer] | None = None  # after the last layer, unless `sources` place it
    # Input that token ids alone cannot give, by the two token ids with which a prompt opens it.
    refused_input: Callable[[PreTrainedConfig], dict[str, tuple[int, int]]] = lambda config: {}
    translate_config: Callable[[dict], dict | None] = lambda fields: None  # claims a config with no model_type
    config_class: type | None = None  # by default transformers' class for model_type, if it has one
    gguf: Gguf | None = None
    reference: ReferenceModel = field(default_factory=ReferenceModel)
    # {config fields, with spaces between: (least, most)} of whole numbers that the loader's own limits leave out
    limits: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    hidden_acts: tuple[str, ...] = ("silu", "swish")  # the values of `hidden_act` that `build` computes
    respell: Callable[[dict], dict] = lambda fields: fields  # config.json, before its fields are checked and read
    module_prefix: str | None = None  # of the decoder in transformers' model, where that is not `prefix`
    vision: Vision | None = (
        None  # its tower's tensors belong in `skipped` too, since loading the text model leaves them
    )


FAMILIES: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Makes `from_pretrained` load checkpoints of `family.model_type`. It replaces any earlier family of that type."""
    FAMILIES.pop(family.model_type, None)  # so that the latest comes last
    FAMILIES[family.model_type] = family


def gguf_families() -> dict[str, tuple[Gguf, str]]:
    """By GGUF architecture, the declaration and the model_type of the latest family that claims it."""
    return {name: (f.gguf, f.model_type) for f in FAMILIES.values() if f.gguf for name in f.gguf.architectures}


def find_gguf_family(architecture: str, key: GgufKeys) -> tuple[Gguf, str]:
    """Where several families share an architecture, the latest that recognises the file."""
    rivals = [(f.gguf, f.model_type) for f in FAMILIES.values() if f.gguf and architecture in f.gguf.architectures]
    return next((rival for rival in reversed(rivals) if rival[0].recognises(key)), rivals[0])


def find_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(f"config.json has model_type {model_type!r}; moezoo runs {', '.join(sorted(FAMILIES))}")
    return FAMILIES[model_type]


def gate_then_up(theirs: str, inner: int) -> list[Source]:
    """The experts' gate and up matrices in one tensor [expert, 2 * inner, width]."""
    names = ("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight")
    return [Source(name, theirs, (inner, inner), share) for share, name in enumerate(names)]


def stacked_experts(theirs: str, inner: int) -> list[Source]:
    """As transformers' module holds them."""
    return [
        *gate_then_up(f"{theirs}.gate_up_proj", inner),
        Source("mlp.experts.down_proj.weight", f"{theirs}.down_proj"),
    ]


def under(ours: str, theirs: str, sources: Iterable[Source]) -> list[Source]:
    """The sources, for one place alone. Their names start at that place."""
    return [replace(own, ours=f"{ours}.{own.ours}", theirs=f"{theirs}.{own.theirs}") for own in sources]


def require(config: PreTrainedConfig, **computed: object) -> None:
    """Refuses a variant by the name of its field. A field may also be left out, or null."""
    for name, value in computed.items():
        if (given := getattr(config, name, None)) not in (value, None):
            raise ValueError(f"{name} is {given!r:.60}, but only {value!r} is supported")
