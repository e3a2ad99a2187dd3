import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from moezoo.layers.base import Layer, parameter, random_parameter
from moezoo.layers.cache import TokenBuffer
from moezoo.layers.step import Step


class ShortConvolution(Layer):
    """A causal convolution of each channel over its last few tokens, then SiLU."""

    def __init__(self, channels: int, taps: int, *, bias: bool = False) -> None:
        super().__init__()
        self.weight = random_parameter(channels, 1, taps)
        self.bias, self.taps = parameter(channels) if bias else None, taps

    def new_cache(self) -> TokenBuffer:
        return TokenBuffer(window=self.taps)

    def forward(self, x: Tensor, step: Step, history: TokenBuffer) -> Tensor:
        """x [batch, token, channel] -> the same"""
        tokens, needed = x.shape[1], x.shape[1] + self.taps - 1
        inputs = history.append(step.zero_padding(x)[:, :, None], step.past, torch.float32)[:, 0, -needed:]
        if inputs.shape[1] < needed:
            inputs = pad(inputs, (0, 0, needed - inputs.shape[1], 0))
        if kernels := self.native(x):
            return kernels.convolution(inputs, self.weight, self.bias)
        out = torch.stack([inputs[:, tap : tap + tokens] * self.weight[:, 0, tap] for tap in range(self.taps)]).sum(0)
        return silu(out if self.bias is None else out + self.bias)
