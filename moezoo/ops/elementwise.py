"""Functions of each value. They are ops so that a replay, which runs their native forms, gives a plain call's bits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from moezoo.ops.dispatch import Kernels, Op, array


def _elementwise(name: str, definition: Callable[[Tensor], Tensor]) -> Op[[Tensor], Tensor]:
    op = Op(definition)

    @op.native
    def _(kernels: Kernels, x: Tensor) -> Tensor:
        return torch.from_numpy(kernels.ops.combine(array(x.reshape(-1, x.shape[-1])), function=name)).view(x.shape)

    return op


exp = _elementwise("exp", torch.exp)
gelu_tanh = _elementwise("gelu", partial(functional.gelu, approximate="tanh"))
sigmoid = _elementwise("sigmoid", torch.sigmoid)
silu = _elementwise("silu", functional.silu)
softplus = _elementwise("softplus", functional.softplus)
