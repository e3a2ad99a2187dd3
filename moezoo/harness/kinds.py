"""Each kind of check, in words: what it compares, and where to look when it fails."""

from typing import NamedTuple


class Kind(NamedTuple):
    meaning: str
    advice: str


STATE = "Look at what its forward keeps in the cache, and at the positions that it uses."
KINDS = {
    "loader": Kind(
        "a tensor as moezoo reads it, against transformers' reading of the same file",
        "The two libraries read this tensor differently. Look at its name, order and encoding in the checkpoint.",
    ),
    "weights": Kind(
        "a quantised matrix against the reference's; the tolerance is what a sound quantiser leaves",
        "Look at this part's scales and codes, and at whether the reference is the checkpoint that it was made from.",
    ),
    "exact": Kind(
        "the part's output with rounding off, given the reference's input; the worst token counts",
        "Look at this part's weights, at the config fields that it reads, and at any hook or replacement on it.",
    ),
    "choice": Kind(
        "the share of tokens that chose other experts or keys, near ties apart",
        "Look at its weights, its selection bias and how many it chooses.",
    ),
    "rounding": Kind(
        "the part as it normally runs, with inputs and cache rounded; all tokens count",
        "Load with exact=True to confirm that rounding is the cause, and try another MOEZOO_ISA.",
    ),
    "cached": Kind("the part fed one token at a time, against itself in one pass", STATE),
    "split": Kind("the part fed in pieces, against itself in one pass", STATE),
    "padded": Kind(
        "the part in a padded batch, against itself alone", "Look for a use of other tokens outside moezoo.ops."
    ),
    "replayed": Kind(
        "a recorded decode step, against the plain call",
        "This is a fault in moezoo; loading with replay=False avoids it.",
    ),
}
