"""The calibration text, as windows of tokens."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 512  # tokens
FEWEST_WINDOWS, MOST_WINDOWS = 8, 128
HELD_OUT = 8  # one window in so many, and at most so many
MEASURED_WINDOWS = 8  # for the choice of formats
PASS_WINDOWS = 4
OPENINGS, OPENING_TOKENS = 256, 3
MOST_SPECIAL_TOKENS = 32
RANDOM_EVERY = 4  # windows of the text, for each random one
MOST_BYTES = 32 << 20


class Windows(NamedTuple):
    calibration: Tensor  # [window, token]
    held_out: Tensor
    # Short windows, each with another first token. A model treats a text's first token unlike all others, and the rest
    # attend to it, so a fault there spoils the whole text. The long windows have too few first tokens to show that.
    openings: Tensor
    random: Tensor  # windows of random tokens, which stand for the words that the text lacks

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(own.numpy().tobytes() for own in self)).hexdigest()

    @property
    def for_rounding(self) -> list[Tensor]:
        """The ids of each pass."""
        return [*torch.cat([self.calibration, self.random]).split(PASS_WINDOWS), self.openings]

    @property
    def for_measuring(self) -> list[Tensor]:
        """Without the openings, whose few huge gradients would draw the bytes to the first layers."""
        return list(_spread(self.calibration, MEASURED_WINDOWS).split(PASS_WINDOWS))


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
    windows = _spread(ids.unfold(0, WINDOW - len(start), WINDOW - len(start)), MOST_WINDOWS)
    windows = torch.cat([ids.new_tensor(start).expand(len(windows), -1), windows], 1)
    step = max(HELD_OUT, len(windows) // HELD_OUT)
    is_held = torch.arange(len(windows)) % step == step - 1
    specials = [token for token in sorted(tokenizer.added_tokens_decoder) if token < vocabulary]
    used = windows[~is_held]
    draws = torch.rand(len(used) // RANDOM_EVERY, used.shape[1], generator=torch.Generator().manual_seed(0))
    random = (min(vocabulary, len(tokenizer)) * draws**2.5).long()  # a tokenizer numbers the common tokens first
    random[:, : len(start)] = used[0, : len(start)]
    return Windows(used, windows[is_held], _openings(used, specials[:MOST_SPECIAL_TOKENS]), random)


def _openings(windows: Tensor, specials: list[int]) -> Tensor:
    """They start with the text's different tokens, and with the special ones, as a chat does."""
    runs = windows.flatten().unfold(0, OPENING_TOKENS, 1)
    places = {token: place for place, token in enumerate(runs[:, 0].tolist())}
    openings = _spread(runs[sorted(places.values())], OPENINGS)
    special = openings[torch.arange(len(specials)) % len(openings)]
    special[:, 0] = torch.tensor(specials, dtype=torch.long)
    return torch.cat([special, openings])


def _spread(windows: Tensor, most: int) -> Tensor:
    """At most so many, evenly spaced."""
    count = min(most, len(windows))
    return windows[torch.arange(count) * len(windows) // count]
