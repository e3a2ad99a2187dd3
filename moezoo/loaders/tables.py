"""Tables of ids, the one kind of tensor that a model holds as whole numbers. Its owner states their `id_limit`."""

from typing import Any

import torch
from torch import Tensor

from moezoo.errors import CheckpointError

ID_TYPES = (torch.int64, torch.int32)


def is_table(module: Any, attribute: str) -> bool:
    return getattr(module, attribute).dtype == torch.int64


def as_held(values: Tensor, module: Any, attribute: str, stored_name: str) -> Tensor:
    """A stored tensor that is no matrix, as the module holds it: in float32, or as checked ids."""
    if values.is_floating_point() == is_table(module, attribute):
        wanted = "whole numbers" if values.is_floating_point() else "floats"
        raise CheckpointError(f"{stored_name} has type {values.dtype}, but must hold {wanted}")
    if values.is_floating_point():
        return values.float()
    if len(strays := values[(values < 0) | (values >= module.id_limit)]):
        raise CheckpointError(
            f"{stored_name} holds the id {int(strays[0])}, which is outside 0 to {module.id_limit - 1}; "
            "check that the config fits the weights"
        )
    return values.long()
