"""What a family declares so that it opens from llama.cpp's files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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


def log_of_negated(a: Tensor) -> Tensor:
    """A recurrence's A_log, from the A that a file holds."""
    if not (a <= 0).all():
        raise ValueError("must be -exp(A_log), but is not")
    return (-a).log()


def unpermute_rope(rows: Tensor, head_dim: int) -> Tensor:
    """For some architectures the converter makes neighbours of the two channels that RoPE turns together."""
    return rearrange(rows, "(head pair half) ... -> (head half pair) ...", half=2, pair=head_dim // 2)
