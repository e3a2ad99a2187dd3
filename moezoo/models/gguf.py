"""What a family declares so that it opens from llama.cpp's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from einops import rearrange
from torch import Tensor
from transformers import PreTrainedConfig

from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.split_rules import SplitRule


@dataclass(frozen=True)
class GgufSource:
    """Where a file keeps a module's tensors. Both names leave out the block, and an ending ".weight" or ".bias"."""

    ours: str  # a regular expression for the whole name
    theirs: str  # its replacement, or several with spaces between
    # Undoes what the converter did. A matrix may arrive quantised, so of a matrix it can only reorder the rows.
    transform: Callable[[Tensor], Tensor] | None = None
    groups: int = 1  # the file may split the first axis into so many heads or groups
    shares: tuple[int, ...] = (1,)  # as in `Source`, of the rows after `transform`
    share: int = 0
    reorder_inputs: Callable[[Tensor], Tensor] | None = None  # of a matrix: given its columns' numbers, as rows are


@dataclass(frozen=True)
class Gguf:
    architectures: tuple[str, ...]  # the values of general.architecture
    model_class: str  # in transformers, for `architectures` in a saved config.json
    fields: Callable[[GgufKeys], Fields]  # of config.json, beyond those that every family has
    sources: Callable[[PreTrainedConfig], Sequence[GgufSource]] = lambda config: ()  # tried before the common names
    # Tensors to leave alone: {what they are: the starts of their names}
    skipped: Callable[[PreTrainedConfig], Mapping[str, tuple[str, ...]]] = lambda config: {}
    end_tokens: tuple[str, ...] = ()  # a publisher may list several ends of a turn, and a file may have kept only one
    split_rules: Mapping[str, SplitRule] = field(default_factory=dict)  # by the value of tokenizer.ggml.pre
    in_text_config: bool = False  # the fields go under `text_config`
    folded: str = ""  # what the converter folds into the weights, which then differ from the publisher's
    recognises: Callable[[GgufKeys], bool] = lambda key: True  # for an architecture that several families share


def log_of_negated(a: Tensor) -> Tensor:
    """A recurrence's A_log, from the A that a file holds."""
    if not (a <= 0).all():
        raise ValueError("must be -exp(A_log), but is not")
    return (-a).log()


def unpermute_rope(rows: Tensor, head_dim: int) -> Tensor:
    """For some architectures the converter makes neighbours of the two channels that RoPE turns together."""
    return rearrange(rows, "(head pair half) ... -> (head half pair) ...", half=2, pair=head_dim // 2)


def split_sources(
    ours: str, parts: str, theirs: str, shares: tuple[int, ...], transform: Callable[[Tensor], Tensor] | None = None
) -> list[GgufSource]:
    """One tensor of the file holds several of ours. Each letter of `parts` fills the {} in `ours`."""
    return [GgufSource(ours.format(part), theirs, transform, 1, shares, share) for share, part in enumerate(parts)]


def permuted_rope_source(head_dim: int) -> GgufSource:
    return GgufSource(r"self_attn\.([qk])_proj", r"attn_\1", partial(unpermute_rope, head_dim=head_dim))


def mamba_sources(mixer: str, groups: int) -> list[GgufSource]:
    """Of a `Mamba2` that a block holds under this name."""
    return [
        GgufSource(rf"{mixer}\.(in|out)_proj", r"ssm_\1"),
        GgufSource(rf"{mixer}\.conv1d", "ssm_conv1d"),
        GgufSource(rf"{mixer}\.A_log", "ssm_a", log_of_negated),
        GgufSource(rf"{mixer}\.dt_bias", "ssm_dt.bias"),
        GgufSource(rf"{mixer}\.D", "ssm_d"),
        GgufSource(rf"{mixer}\.norm", "ssm_norm", groups=groups),
    ]
