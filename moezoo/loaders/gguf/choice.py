"""Which of the GGUF files in a folder or a repository is meant."""

import re
from pathlib import PurePosixPath

from moezoo.errors import CheckpointError
from moezoo.loaders.gguf.header import split_names

NO_MODELS = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # a vision tower, statistics, a draft layer alone


def choose_file(files: list[str], wanted: str | None, where: str) -> str:
    """`wanted` is a file's name or a type's, such as Q4_K_M. Of a split set, the first file is returned."""
    firsts = sorted({split_names(file)[0] for file in files if file.lower().endswith(".gguf")})
    models = [file for file in firsts if not NO_MODELS.search(PurePosixPath(file).name)]
    if wanted is None:
        found = models
    elif wanted.lower().endswith(".gguf"):
        first = split_names(wanted)[0]
        found = [first] if first in firsts else [file for file in firsts if file.endswith(f"/{first}")]
    else:
        tag = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[./-]", re.IGNORECASE)
        found = sorted(filter(tag.search, models), key=len)[:1]  # Q4_K_M before UD-Q4_K_M
    if len(found) == 1:
        return found[0]
    if not models:
        raise CheckpointError(f"{where} has no GGUF file of a model")
    problem = f"has no GGUF file for {wanted!r}" if wanted and not found else "has several GGUF files"
    listed = ", ".join(models[:40]) + (" and more" if len(models) > 40 else "")
    raise CheckpointError(f"{where} {problem}; put a file's name or its type after a colon. It has {listed}")
