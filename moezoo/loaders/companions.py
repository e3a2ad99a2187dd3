"""The files beside a checkpoint's weights: its tokenizer, chat template and licence."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from moezoo.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SIDE_FILES = (
    "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.*", "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def companion_folder(folder: Path) -> Path:
    """Where the tokenizer and the generation settings are. GPT-OSS's original/ relies on its parent's."""
    return folder.parent if folder.name == "original" and not has_tokenizer(folder) else folder


def side_files(folder: Path) -> dict[str, bytes]:
    paths = sorted({path for pattern in SIDE_FILES for path in companion_folder(folder).glob(pattern)})
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def read_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    """transformers picks a tokenizer by the config, and would not read every variant of its file."""
    home = companion_folder(folder)
    if not has_tokenizer(home):
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json), which text needs; copy the model's there")
    try:
        return AutoTokenizer.from_pretrained(home, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust library raises a bare Exception
        reason = " ".join(str(error).split())[:200]
        raise CheckpointError(f"the tokenizer in {home} cannot be read: {reason}") from error
