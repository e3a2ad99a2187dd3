"""The `moezoo` command. Results go to standard output; progress, speeds and mistakes go to standard error."""

import os
import sys
import warnings

from moezoo.cli.commands import app
from moezoo.errors import CheckpointError, RankError


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    for stream in (sys.stdin, sys.stdout):  # a terminal that lacks a character must not end the run
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    try:
        app()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (CheckpointError, RankError, ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
