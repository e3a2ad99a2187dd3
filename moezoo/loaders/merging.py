"""A checkpoint's tensors with an adapter merged in, for `convert`. It holds one stack of experts at a time."""

import copy
from dataclasses import replace

import torch

from moezoo.formats import FLOAT_FORMATS, Weight
from moezoo.layers.linear import Matrix
from moezoo.layers.lora import Adapted
from moezoo.loaders.adapters import Adapter
from moezoo.loaders.adapting import apply_adapter
from moezoo.loaders.load import Storage, encode, load_item, read_weight
from moezoo.loaders.names import Names
from moezoo.loaders.plan import BaseCheckpoint, Item, model_items
from moezoo.models import Network

CPU = torch.device("cpu")


class Merge:
    """By default it gives what `merge_and_unload` gives: the base as it was in training, widened where it is adapted.

    With a format of the user's, the update is added to the source's own weights, and the sum is quantised.
    """

    def __init__(
        self, checkpoint: BaseCheckpoint, network: Network, items: list[Item], adapter: Adapter, storage: Storage
    ) -> None:
        self.wanted = storage
        self.base = adapter.base.storage if storage == Storage() else Storage()
        for item in items:
            if isinstance(item.module, Matrix) and item.is_matrix and len(item.shape) == 3:
                item.module.store(_placeholder(item.shape))
            else:
                load_item(item, self.base, CPU)
        network.tie()
        adapted = apply_adapter(network, adapter, Names(checkpoint.family, checkpoint.config))
        self.stacks: dict[str, Adapted] = {}
        for path, module in list(network.named_modules()):
            if isinstance(module, Adapted) and len(module.shape) == 3:
                self.stacks[f"{path}.weight"] = module
                network.set_submodule(path, module.base_layer)
        adapted.merge_and_unload()

        merged = {item.name: item for item in model_items(network)}  # PEFT replaces the modules that it saves whole
        self.items = [replace(item, module=merged[item.name].module) for item in items]
        self.fields = copy.deepcopy(checkpoint.fields)
        if network.tied and not _shares_data(network.lm_head, network.model.embed_tokens):
            table = next(item for item in self.items if item.name == "model.embed_tokens.weight")
            self.items.append(replace(table, name="lm_head.weight", module=network.lm_head))
            self.fields["tie_word_embeddings"] = False

    def read(self, item: Item) -> tuple[Weight, bool]:
        """The tensor, and whether it was widened."""
        matrix = item.module
        if not (item.is_matrix and isinstance(matrix, Matrix)):
            return Weight.of(getattr(matrix, item.attribute).detach()), False
        is_stack = len(item.shape) == 3
        if is_stack and item.name not in self.stacks:
            return read_weight(item, self.base if self.wanted == Storage() else self.wanted), item.is_widened
        if is_stack:
            load_item(item, self.base, CPU)
            self.stacks.pop(item.name).merge()
        weight = matrix.stored
        matrix.store(_placeholder(item.shape))
        format = self.wanted.format_of(item)
        if self.wanted == Storage() or (format == item.format and (item.is_widened or format not in FLOAT_FORMATS)):
            return weight, matrix.is_widened
        if is_stack:
            matrices = (encode(item, weight[index].dequantize().detach(), format) for index in range(item.shape[0]))
            return Weight.stack(matrices, item.shape[0]), False
        return encode(item, weight.dequantize().detach(), format), False


def _placeholder(shape: tuple[int, ...]) -> Weight:
    """It takes no memory. PEFT would follow a weight on the meta device there."""
    return Weight.of(torch.zeros(()).expand(shape))


def _shares_data(first: Matrix, second: Matrix) -> bool:
    return first.raw.data_ptr() == second.raw.data_ptr()
