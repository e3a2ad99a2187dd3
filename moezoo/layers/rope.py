"""Rotary position embeddings: plain, partial, linearly scaled, proportional and YaRN."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moezoo import ops
from moezoo.layers.base import Layer


class Rotation(NamedTuple):
    """The angles of one forward pass, shared by all layers."""

    cos: Tensor  # [batch, token, pair]
    sin: Tensor
    interleaved: bool  # channel 2i pairs with 2i + 1; otherwise i pairs with i + pairs
    trailing: bool = False  # a head's last channels turn; otherwise its first

    def apply(self, x: Tensor) -> Tensor:
        """Turns 2 * pairs channels of x [batch, token, head, channel]."""
        return ops.rope(x, self.cos, self.sin, self.interleaved, self.trailing)

    def undo(self, x: Tensor) -> Tensor:
        """Turns them by the opposite angles."""
        return ops.rope(x, self.cos, -self.sin, self.interleaved, self.trailing)


class Rope(Layer):
    """`settings` is a config's `rope_parameters`."""

    def __init__(
        self, head_dim: int, settings: Mapping[str, Any], *, interleaved: bool = False, trailing: bool = False
    ) -> None:
        super().__init__()
        width = int(head_dim * settings.get("partial_rotary_factor", 1.0))
        kind = settings.get("rope_type", "default")
        theta = settings["rope_theta"]
        if not 0 < width <= head_dim or width % 2 or not 1 < theta < math.inf:
            raise ValueError(f"RoPE cannot turn {width} of a head's {head_dim} channels with rope_theta {theta}")
        if kind not in ("default", "linear", "proportional", "yarn"):
            raise ValueError(f"rope_type {kind!r} is not supported; default, linear, proportional and yarn are")
        factor = settings["factor"] if kind in ("linear", "yarn") else settings.get("factor", 1.0)
        if kind != "default" and not 0 < factor < math.inf:
            raise ValueError(f"the RoPE factor must be positive and finite, not {factor}")
        pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
        self.frequencies = 1 / theta ** (2 * pairs / width)  # radians a position
        self.amplitude = 1.0
        self.interleaved = interleaved
        self.trailing = trailing
        if kind == "linear":
            self.frequencies /= factor
        elif kind == "proportional":  # the pairs and frequencies of the whole head, of which the slow ones stand still
            self.frequencies = pad(1 / theta ** (2 * pairs / head_dim) / factor, (0, (head_dim - width) // 2))
        elif kind == "yarn":  # fast pairs keep their frequency, slow ones are stretched, and a ramp joins the two
            start, end = yarn_ramp(width, settings)
            stretch = ((pairs - start) / ((end - start) or 1e-3)).clamp(0, 1)
            self.frequencies = torch.lerp(self.frequencies, self.frequencies / factor, stretch)
            self.amplitude = yarn_amplitude(settings)

    @ops.replayable
    def forward(self, positions: Tensor) -> Rotation:
        """positions [batch, token]"""
        return Rotation(*ops.angles(positions, self.frequencies, self.amplitude), self.interleaved, self.trailing)


def yarn_ramp(width: int, settings: Mapping[str, Any]) -> tuple[float, float]:
    """The pairs that make beta_fast and beta_slow whole turns over the original context."""

    def pair_with(turns: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / turns
        return width / 2 * math.log(wavelength / math.tau, settings["rope_theta"])

    start = pair_with(settings.get("beta_fast") or 32)
    end = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        start = math.floor(start)
        end = math.ceil(end)
    return max(start, 0), min(end, width - 1)


def yarn_gain(settings: Mapping[str, Any], strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))


def yarn_amplitude(settings: Mapping[str, Any]) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return yarn_gain(settings, settings["mscale"]) / yarn_gain(settings, settings["mscale_all_dim"])
    return yarn_gain(settings, 1)
