import torch
from einops import rearrange
from torch import Tensor

from moezoo.ops.dispatch import Kernels, Op, array


@Op
def angles(positions: Tensor, frequencies: Tensor, amplitude: float) -> tuple[Tensor, Tensor]:
    """positions [...], frequencies [pair] -> cos and sin [..., pair]"""
    radians = positions[..., None].float() * frequencies.to(positions.device)
    return radians.cos() * amplitude, radians.sin() * amplitude


@angles.native
def _(kernels: Kernels, positions: Tensor, frequencies: Tensor, amplitude: float) -> object:
    if positions.dtype != torch.int64 or frequencies.dtype != torch.float32:
        return NotImplemented
    return tuple(map(torch.from_numpy, kernels.ops.angles(array(positions), array(frequencies), amplitude)))


@Op
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, trailing: bool = False) -> Tensor:
    """Turns the first 2 * pairs channels of x [batch, token, head, channel], or the last if `trailing`.

    cos and sin are [batch, token, pair].
    """
    channels = "(pair two)" if interleaved else "(two pair)"
    turning = 2 * cos.shape[-1]
    start = x.shape[-1] - turning if trailing else 0
    a, b = rearrange(x[..., start : start + turning], f"... {channels} -> two ... pair", two=2)
    cos = cos[:, :, None]
    sin = sin[:, :, None]
    turned = rearrange([a * cos - b * sin, b * cos + a * sin], f"two ... pair -> ... {channels}")
    return torch.cat([x[..., :start], turned, x[..., start + turning :]], -1)


@rope.native
def _(kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, trailing: bool = False) -> object:
    if x.dtype != torch.float32 or cos.shape[:2] != x.shape[:2]:
        return NotImplemented
    return torch.from_numpy(kernels.ops.rope(array(x), array(cos), array(sin), interleaved, trailing))
