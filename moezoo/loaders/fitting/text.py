"""The calibration text, as windows of tokens."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 512  # tokens
FEWEST_WINDOWS, MOST_WINDOWS = 8, 128
HELD_OUT = 8  # one window in so many, and at most so many
MOST_BYTES = 32 << 20


class Windows(NamedTuple):
    calibration: Tensor  # [window, token]
    held_out: Tensor

    @property
    def digest(self) -> str:
        return hashlib.sha256(torch.cat(self).numpy().tobytes()).hexdigest()


def read_text(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"--calibration must name a text file, but there is no file {path}")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(
            f"{path} is larger than {MOST_BYTES >> 20} MiB; only {MOST_WINDOWS * WINDOW:,} tokens are used"
        )
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if "\0" in text:  # as in UTF-16 that has no byte order mark
        raise ValueError(f"{path} is not UTF-8 text: it has null bytes")
    if not text.strip():
        raise ValueError(f"{path} is empty; calibration needs at least {FEWEST_WINDOWS * WINDOW:,} tokens of text")
    return text


def windows_of(text: str, tokenizer: Any, vocabulary: int) -> Windows:
    """Of a long text, they are taken from all over it. Each starts as the tokenizer starts any text."""
    start = [token for token in tokenizer("")["input_ids"] if token == tokenizer.bos_token_id][:1]
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(ids) < FEWEST_WINDOWS * WINDOW:
        raise ValueError(
            f"the calibration text has {len(ids):,} tokens, but needs at least {FEWEST_WINDOWS * WINDOW:,}"
        )
    if ids.max() >= vocabulary:
        raise ValueError(f"the tokenizer gives the id {int(ids.max())}, but the model has only {vocabulary:,} tokens")
    windows = spread(ids.unfold(0, WINDOW - len(start), WINDOW - len(start)), MOST_WINDOWS)
    windows = torch.cat([ids.new_tensor(start).expand(len(windows), -1), windows], 1)
    step = max(HELD_OUT, len(windows) // HELD_OUT)
    is_held = torch.arange(len(windows)) % step == step - 1
    return Windows(windows[~is_held], windows[is_held])


def spread(windows: Tensor, most: int) -> Tensor:
    """At most so many, evenly spaced."""
    count = min(most, len(windows))
    return windows[torch.arange(count) * len(windows) // count]
