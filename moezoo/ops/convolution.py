import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Sequences
from moezoo.ops.store import TokenBuffer, store


@Op
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, history: TokenBuffer, step: Sequences) -> Tensor:
    """Convolves each channel with its own sequence's last tokens, then applies SiLU. It adds x to the history.

    x [batch, token, channel], weight [channel, 1, kernel_size] -> like x
    """
    store(x[:, :, None], history, step, torch.float32)
    layout = step.layout(x)
    size = weight.shape[2]
    outputs = []
    for row, span in zip(history.rows, layout.spans, strict=True):
        inputs = row.read(span.past - size + 1, span.end)[0]
        inputs = pad(inputs, (0, 0, span.count + size - 1 - len(inputs), 0))  # zeros before the first token
        outputs.append(torch.stack([inputs[k : k + span.count] * weight[:, 0, k] for k in range(size)]).sum(0))
    out = layout.join(outputs)
    return silu(out if bias is None else out + bias)


@convolution.native
def _(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, history: TokenBuffer, step: Sequences
) -> Tensor:
    store(x[:, :, None], history, step, torch.float32)
    layout = step.layout(x)
    out = kernels.ops.convolution(kernels.batch(history, layout), array(weight), array(bias))
    return layout.unpack(torch.from_numpy(out))
