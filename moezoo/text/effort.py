"""Levels of reasoning effort: those that clients ask for, and those that a template has."""

import re
from collections.abc import Callable, Sequence

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
NONSENSE = "effort_probe"


def levels_of(render: Callable[[str], str | None]) -> list[str]:
    """`render` gives a prompt for a level, or None if the template refuses it.

    A template takes a level that it lacks for its default, and GLM's default is its highest.
    """
    fallback = render(NONSENSE)
    if fallback and NONSENSE in fallback.lower():  # it prints whatever it is given, so take the usual three
        return ["low", "medium", "high"]
    own = [level for level in EFFORTS[1:] if render(level) not in (None, fallback)]
    if not own or fallback is None:
        return own
    others = [level for level in EFFORTS[1:] if level not in own]
    default = [level for level in others if re.search(rf"\b{level}\b", fallback, re.IGNORECASE)]
    return own + (default or [level for level in others if level == "medium"])


def nearest(effort: str, levels: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - EFFORTS.index(effort)), -EFFORTS.index(level)))
