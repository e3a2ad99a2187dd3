"""Which of the GGUF files in a folder or a repository is meant."""

import re
from collections.abc import Callable
from itertools import islice
from pathlib import PurePosixPath

from moezoo.errors import CheckpointError
from moezoo.loaders.files import File
from moezoo.loaders.gguf.header import read_file, split_names

# The usual names of projectors, importance matrices and drafters, and the hidden files that macOS adds.
NO_MODELS = re.compile(r"mmproj|(^|\.)imatrix|^(mtp|eagle\d?|dflash|dspark)-|^\.", re.IGNORECASE)
NO_MODEL_ARCHITECTURES = re.compile(r"clip|controlvector|eagle\d?|dflash|dspark")


def choose_file(files: list[str], wanted: str | None, where: str, open_file: Callable[[str], File]) -> str:
    """`wanted` is a file's name or a type's, such as Q4_K_M. Of a split set, the first file is returned."""
    firsts = sorted({split_names(file)[0] for file in files if file.lower().endswith(".gguf")})
    models = [file for file in firsts if not NO_MODELS.search(PurePosixPath(file).name)]

    def is_model(file: str) -> bool:
        if len(firsts) == 1 or _may_be_model(file, open_file):  # of a lone file, loading will say what is wrong
            return True
        models.remove(file)
        return False

    if wanted is None:
        found = list(islice(filter(is_model, models[:]), 2))
    elif wanted.lower().endswith(".gguf"):
        first = split_names(wanted)[0]
        found = [first] if first in firsts else [file for file in firsts if file.endswith(f"/{first}")]
    else:
        tag = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[./-]", re.IGNORECASE)
        tagged = sorted(filter(tag.search, models), key=len)  # Q4_K_M before UD-Q4_K_M
        found = list(islice(filter(is_model, tagged), 1))
    if len(found) == 1:
        return found[0]
    if not models:
        raise CheckpointError(f"{where} has no GGUF file of a model")
    problem = f"has no GGUF file for {wanted!r}" if wanted and not found else "has several GGUF files"
    listed = ", ".join(models[:40]) + (" and more" if len(models) > 40 else "")
    raise CheckpointError(f"{where} {problem}; put a file's name or its type after a colon. It has {listed}")


def _may_be_model(name: str, open_file: Callable[[str], File]) -> bool:
    """Going by its header. A damaged file stays in the running, so that its fault is reported."""
    try:
        keys, tensors = read_file(open_file(name))
    except CheckpointError:
        return True
    kind = str(keys.get("general.type", "model"))
    architecture = str(keys.get("general.architecture"))
    has_first_layer = len(split_names(name)) > 1 or any(tensor.startswith("blk.0.") for tensor in tensors)
    return kind == "model" and has_first_layer and not NO_MODEL_ARCHITECTURES.fullmatch(architecture)
