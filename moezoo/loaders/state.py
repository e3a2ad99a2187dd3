"""A state dict under a publisher's names, as `Trainer` reads one back from a saved folder, under ours."""

from collections.abc import Mapping

from torch import Tensor, nn

from moezoo.loaders.names import Names, our_rows
from moezoo.loaders.plan import model_items


def under_our_names(state: Mapping[str, Tensor], model: nn.Module, names: Names) -> dict[str, Tensor]:
    """One shard may have only some experts of a stack. The others keep the model's present values."""
    own = model.state_dict()
    rest = {name: tensor for name, tensor in state.items() if name not in own}
    found = {name: tensor for name, tensor in state.items() if name in own}
    used = set(names.skipped(rest))
    for item in model_items(model) if rest else ():
        present = own.get(item.name)
        if present is None or item.name in found or (item.is_matrix and not present.is_floating_point()):
            continue
        source = next(source for source in names.sources(item.name) if source.saved)
        by_expert = "{expert}" in source.theirs
        axis = -2 if item.is_matrix else source.axis
        for expert in range(len(present) if by_expert else 1):
            if (name := source.theirs.replace("{expert}", str(expert))) not in rest:
                continue
            used.add(name)
            tensor = rest[name].mT if source.transposed else rest[name]
            if len(source.shares) > 1:
                tensor = tensor.index_select(axis, our_rows(source, item.shape[axis]).to(tensor.device))
            if not by_expert:
                found[item.name] = tensor
                continue
            if item.name not in found:
                found[item.name] = present.clone()
            found[item.name][expert] = tensor
    return found | {name: tensor for name, tensor in rest.items() if name not in used}
