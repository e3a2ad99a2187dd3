"""From the names of a model's tensors to the names that a checkpoint may give them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moezoo.formats.weights import PARTS
from moezoo.layers.linear import Matrix
from moezoo.models.family import Family, Source

UNUSED = {
    "RoPE frequencies, which are recomputed": re.compile(r".*\.rotary_emb\.inv_freq"),
    "scales for quantised activations": re.compile(r".*\.(input_(global_)?scale|input_zero_point|[qkv]_scale)"),
}
DRAFT_PARTS = ("eh_proj", "enorm", "hnorm", "shared_head")
DRAFT_RULE = "the draft (MTP) layer"


def model_tensors(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """(full name, module, attribute) of all that a checkpoint must supply. A quantised weight counts as one."""
    for path, module in network.named_modules():
        for attribute, tensor in (module._parameters | module._buffers).items():
            is_part = isinstance(module, Matrix) and attribute in PARTS
            if tensor is not None and not is_part and attribute not in module._non_persistent_buffers_set:
                yield f"{path}.{attribute}", module, attribute


def listed_in(network: nn.Module, attribute: str, default: tuple[str, ...] = ()) -> dict[str, nn.Module]:
    """By path, the submodules that their owners name in this attribute. layers/base.py lists such attributes."""
    return {
        f"{path}.{name}": child
        for path, module in network.named_modules()
        for name in getattr(module, attribute, default)
        if isinstance(child := getattr(module, name, None), nn.Module)
    }


def feed_forwards(network: nn.Module) -> dict[str, nn.Module]:
    return listed_in(network, "feed_forwards", ("mlp",))


def part_name(name: str, part: str) -> str:
    """The name, in our own files, of one part of the weight called `name`."""
    return name if part == "data" else name.removesuffix("weight") + part


class Names:
    def __init__(self, family: Family, config: PreTrainedConfig) -> None:
        self.family = family
        self.rules = family.sources(config)
        self.draft_rules = [rule for rule in self.rules if rule.ours.startswith("mtp.")]
        self.layers = config.get_text_config().num_hidden_layers

    def sources(self, name: str) -> list[Source]:
        """Each has a full name in `theirs`. Our own name comes last."""
        rules = self.rules
        if name.startswith("mtp.") and self.draft_rules:
            rules = self.draft_rules
        elif name.startswith("mtp."):
            part = re.sub(r"^norm\.", "shared_head.norm.", name.removeprefix("mtp.")).removeprefix("block.")
            name = f"model.layers.{self.layers}.{part}"
        numbered = re.search(r"(?<=\.layers\.)\d+", name)
        layer = numbered.group() if numbered else ""
        found = []
        for rule in (*rules, Source(name, name)):
            ours, theirs = (f".{part.replace('{layer}', layer)}." for part in (rule.ours, rule.theirs))
            if ours in f".{name}.":
                stored = f".{name}.".replace(ours, theirs, 1)[1:-1]
                found.append(replace(rule, theirs=re.sub(r"^model\.", self.family.prefix, stored)))
                if self.family.module_prefix:  # a save that kept transformers' own names
                    theirs = re.sub(r"^model\.", self.family.module_prefix, stored)
                    found.append(replace(rule, theirs=theirs, saved=False))
        return found

    def skipped(self, names: Iterable[str]) -> dict[str, str]:
        """Those of a checkpoint's tensors that a load may leave alone, each with the rule that says so."""
        names = list(names)
        found = {}
        # A draft layer is known by its own tensors, so a config with too few layers cannot hide a real one.
        draft = re.compile(rf"({re.escape(self.family.prefix)}layers\.(\d{{1,6}})\.)({'|'.join(DRAFT_PARTS)})\.")
        drafts = {m[1] for m in map(draft.match, names) if m and int(m[2]) >= self.layers} if self.family.draft else ()
        starts = [*self.family.skipped, *((DRAFT_RULE, start) for start in (*drafts, "mtp.") if self.family.draft)]
        for name in names:
            rules = [rule for rule, start in starts if name.startswith(start)]
            if rules := rules + [rule for rule, pattern in UNUSED.items() if pattern.fullmatch(name)]:
                found[name] = rules[0]
        return found


def stored_rows(source: Source, rows: int) -> int:
    return rows // source.shares[source.share] * sum(source.shares)


def our_rows(source: Source, rows: int) -> Tensor:
    """Where our `rows` rows lie among the stored ones."""
    turns = torch.arange(stored_rows(source, rows)).view(-1, sum(source.shares))
    return turns.split(list(source.shares), 1)[source.share].flatten()
