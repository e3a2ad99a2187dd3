from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter, random_parameter
from moezoo.layers.cache import TokenBuffer
from moezoo.layers.step import Step


class ShortConvolution(Layer):
    """A causal convolution of each channel over its last `kernel_size` tokens, then SiLU."""

    def __init__(self, channels: int, kernel_size: int, *, bias: bool = False) -> None:
        super().__init__()
        self.weight = random_parameter(channels, 1, kernel_size)
        self.bias = parameter(channels) if bias else None

    def new_cache(self) -> TokenBuffer:
        return TokenBuffer(window=self.weight.shape[2])

    @ops.replayable
    def forward(self, x: Tensor, step: Step, history: TokenBuffer) -> Tensor:
        """x [batch, token, channel] -> the same"""
        return ops.convolution(x, self.weight, self.bias, history, step)
