"""Checks the arguments of a forward pass or a request where they enter."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

IGNORED_ARGUMENTS = ("token_type_ids", "mm_token_type_ids", "num_items_in_batch")
# Collators say with these again where packed documents start.
PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def refuse_other_arguments(arguments: dict[str, Any], has_positions: bool = False) -> None:
    for name, value in arguments.items():
        if (
            value is None
            or value is False
            or name in IGNORED_ARGUMENTS
            or (has_positions and name in PACKING_ARGUMENTS)
        ):
            continue
        if name.startswith(("pixel_values", "image", "video")):
            raise ValueError(
                f"{name} was given, but video is not supported, and images only as the pixel_values and "
                "image_grid_thw of a whole model that has a vision tower"
            )
        raise ValueError(f"the model has no argument {name!r}")


def checked_ids(ids: Any, vocabulary: int) -> Tensor:
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32) or not ids.numel():
        found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ValueError(f"input_ids must be an integer tensor [batch, token] with at least one token, not {found}")
    if torch.compiler.is_compiling():  # a graph cannot look at values
        return ids.long()
    values = set(ids.flatten().tolist())
    if min(values) < 0 or max(values) >= vocabulary:
        raise ValueError(
            f"input_ids run from {min(values)} to {max(values)}, but the vocabulary is 0 to {vocabulary - 1}"
        )
    return ids.long()


def refuse_media_tokens(prompt: Tensor, model: Any) -> None:
    """In `prompt`, the images that came with it have replaced their placeholders by their keys."""
    for kind, (start, placeholder) in model.refused_input.items():
        if ((prompt[:, :-1] == start) & (prompt[:, 1:] == placeholder)).any():
            reason = "moezoo does not support that input"
            if kind == "image":
                reason = "no image for them" if model.vision else f"this model cannot see images: {model.why_blind}"
            raise ValueError(f"the prompt has {kind} placeholders, but {reason}")


def checked_mask(mask: Tensor | None, ids: Tensor, past: int) -> Tensor | None:
    """bool, or None if nothing is padding."""
    if mask is None:
        return None
    expected = len(ids), past + ids.shape[1]
    if not isinstance(mask, Tensor) or mask.shape != expected:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must be {list(expected)}, for {past} cached and {ids.shape[1]} new tokens, not {found}"
        )
    return None if mask.all() else mask.to(ids.device, torch.bool)


def checked_positions(positions: Tensor | None, ids: Tensor, past: int, mask: Tensor | None) -> Tensor:
    if positions is None and mask is not None:
        return (mask.cumsum(1)[:, past:] - 1).clamp(min=0)
    if positions is None:
        return torch.arange(past, past + ids.shape[1], device=ids.device).expand(ids.shape)
    if positions.shape not in (ids.shape, (1, ids.shape[1])):
        raise ValueError(f"position_ids must be {list(ids.shape)}, like the input, not {list(positions.shape)}")
    return positions.to(ids.device).expand(ids.shape)


def checked_whole(name: str, value: object, least: int, most: float = math.inf) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise ValueError(f"{name} must be a whole number from {least} {limit}, not {value!r}")
    return int(value)


def checked_number(name: str, value: object, most: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        limit = "up" if most == math.inf else f"to {most}"
        raise ValueError(f"{name} must be a finite number from 0 {limit}, not {value!r}")
    return float(value)
