"""The log: a line for each request, a long prompt's progress, and what was ignored. Never any text."""

import logging
import re
import time

LOG = logging.getLogger("moezoo")
PROGRESS_SECONDS = 5.0
MOST_NOTES = 256  # so that no client can fill the log
QUOTED = re.compile(r"""(?<!\w)(['"]).*(\1|$)""", re.DOTALL)
_noted: set[str] = set()


def log_to_terminal() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    LOG.addHandler(handler)
    LOG.setLevel(logging.INFO)


def note_once(note: str) -> None:
    if note not in _noted and len(_noted) < MOST_NOTES:
        _noted.add(note)
        LOG.warning("%s", note)


def printable(name: str, most: int = 64) -> str:
    """A name that a client chose, which must not steer the terminal."""
    return name[:most].encode("unicode_escape").decode()


def cause_of(message: str) -> str:
    """An error's own words. What it quotes, and the details after a colon, may come from a prompt."""
    return printable(QUOTED.sub("...", message[:200]).partition(": ")[0], 200)


def rate(tokens: int, seconds: float) -> str:
    return f"{tokens / max(seconds, 1e-6):,.1f} tokens/s"


class Timing:
    """Of one sequence, by `time.monotonic`."""

    def __init__(self) -> None:
        self.queued = time.monotonic()
        self.first_token = 0.0
        self.last_token = 0.0
        self._reported: tuple[float, int] | None = None  # when the progress was last logged, and the tokens read then

    def note_progress(self, label: str, cached: int, read: int, total: int) -> None:
        now = time.monotonic()
        since, before = self._reported or (self.queued, cached)
        if now - since >= PROGRESS_SECONDS and before < read < total - 1:
            left = (total - read) * (now - since) / (read - before)
            speed = rate(read - before, now - since)
            LOG.info(
                "%s has read %s of %s prompt tokens, %s, about %.0f s left",
                label,
                f"{read:,}",
                f"{total:,}",
                speed,
                left,
            )
            self._reported = now, read
