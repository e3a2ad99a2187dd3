"""The files beside a checkpoint's weights: its tokenizer, chat template, image processor and licence."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.loaders import tiktoken

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER_CORES = ("tokenizer.json", "tokenizer.model", "vocab.json", tiktoken.RANKS)  # each holds a vocabulary
TOKENIZER_FILES = (
    "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.*", tiktoken.RANKS,
)  # fmt: skip
PROCESSOR_FILES = "*processor_config.json"
SIDE_FILES = (*TOKENIZER_FILES, PROCESSOR_FILES, "LICENSE*", "NOTICE*")
TOKENIZER_KEY = "moezoo.tokenizer"  # in a shard's metadata: the digest of the tokenizer that the model came with


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_CORES)


def companion_folder(folder: Path) -> Path:
    """Where the tokenizer and the generation settings are. GPT-OSS's original/ relies on its parent's."""
    return folder.parent if folder.name == "original" and not has_tokenizer(folder) else folder


def side_files(folder: Path) -> dict[str, bytes]:
    paths = sorted({path for pattern in SIDE_FILES for path in companion_folder(folder).glob(pattern)})
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def tokenizer_files(files: dict[str, bytes]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if any(map(Path(name).match, TOKENIZER_FILES))}


def tokenizer_digest(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, data in sorted(tokenizer_files(files).items()):
        digest.update(name.encode() + data)
    return digest.hexdigest()[:16]


def extends_vocabulary(files: dict[str, bytes], original: dict[str, bytes]) -> bool:
    """Whether the tokenizer in `files` gives each token of the original one the same id."""
    try:
        return _tokens(original) <= _tokens(files)
    except (LookupError, ValueError, TypeError):  # they are not both in a tokenizer.json
        return any(name in files and files[name] == original.get(name) for name in TOKENIZER_CORES)


def _tokens(files: dict[str, bytes]) -> set[tuple[str, int]]:
    return set(dict(json.loads(files["tokenizer.json"])["model"]["vocab"]).items())


def read_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    """transformers picks a tokenizer by the config, and would not read every variant of its file."""
    home = companion_folder(folder)
    if not has_tokenizer(home):
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json), which text needs; copy the model's there")
    try:
        files = side_files(home) if (home / tiktoken.RANKS).exists() else {}
        if tiktoken.RANKS in files and ("tokenizer.json" not in files or tiktoken.has_rule(files)):
            return tiktoken.build_tokenizer(files)
        return AutoTokenizer.from_pretrained(home, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust library raises a bare Exception
        reason = " ".join(str(error).split())[:200]
        raise CheckpointError(f"the tokenizer in {home} cannot be read: {reason}") from error
