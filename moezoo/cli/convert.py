"""`moezoo convert`"""

import sys
from pathlib import Path

from moezoo.cli.tables import conversion_lines
from moezoo.hf.options import storage_options
from moezoo.kernels.threads import limit_torch_threads
from moezoo.loaders import convert as converting
from moezoo.loaders.fitting.fit import Goal
from moezoo.loaders.fitting.sizes import parse_size
from moezoo.loaders.fitting.text import read_text


def convert(
    name: str, out: Path, quantize: str | None, mmproj: Path | None, size: str | None, calibration: Path | None
) -> None:
    limit_torch_threads()
    goal = Goal(
        None if size is None else parse_size(size), None if calibration is None else read_text(calibration.expanduser())
    )
    storage = storage_options(quantize, None)
    outcome = converting.convert(name, out, storage, mmproj and mmproj.expanduser(), None if goal == Goal() else goal)
    if outcome:
        print(*conversion_lines(outcome), sep="\n", file=sys.stderr)
    if outcome and calibration is None:
        print(
            "With no text, the formats follow a fixed rule. --calibration FILE gives a better model.", file=sys.stderr
        )
    print(out)
