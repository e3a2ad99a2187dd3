"""From a folder's path or a Hub name to a local folder."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from moezoo.errors import CheckpointError
from moezoo.loaders.files import INDEX, PACKED_INDEX, SINGLE_FILE, entry_point, shard_names

CONFIG_FILES = ("config.json", "generation_config.json")
SIDE_FILES = (
    "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.*", "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None
    cache_dir: str | os.PathLike | None = None
    token: str | bool | None = None
    local_files_only: bool = False
    subfolder: str = ""


DEFAULT_HUB = HubOptions()


def locate(
    name: str | os.PathLike,
    hub: HubOptions = DEFAULT_HUB,
    *,
    weights: bool = True,
    side_files: bool = False,
    before_download: Callable[[Path], object] = lambda folder: None,  # may refuse the weights, having seen the config
) -> Path:
    """From the Hub, only the configs, the index and the files that are asked for are downloaded."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise ValueError(f"the model must be a folder or a Hub name, not {name!r}")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if not (path / hub.subfolder).is_dir():
            raise CheckpointError(f"{path} has no subfolder {hub.subfolder!r}")
        return path.absolute() / hub.subfolder
    if os.path.exists(path):
        cure = "GGUF is not supported; use the safetensors release" if path.suffix == ".gguf" else "pass its folder"
        raise CheckpointError(f"{path} is a file, not a checkpoint folder: {cure}")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise CheckpointError(f"there is no folder {path}, and it is not a Hub name like 'owner/model'")
    folder = _download(name, hub, [*CONFIG_FILES, PACKED_INDEX, INDEX, *(SIDE_FILES if side_files else ())])
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{name} has no config.json; use the model's safetensors release (GGUF is not supported)")
    if weights:
        entry = entry_point(folder)
        shards = shard_names(entry) if entry else [SINGLE_FILE]
        if not all((folder / shard).exists() for shard in shards):
            before_download(folder)
            folder = _download(name, hub, map(escape, shards))
    return folder


def _download(name: str, hub: HubOptions, patterns: Iterable[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        snapshot = snapshot_download(
            name,
            revision=hub.revision,
            cache_dir=Path(hub.cache_dir).expanduser() if hub.cache_dir else None,
            token=hub.token,
            local_files_only=hub.local_files_only,
            allow_patterns=[str(Path(hub.subfolder, pattern)) for pattern in patterns],
        )
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        if snapshot_path := getattr(error, "snapshot_path", None):  # offline and partly cached: see what is needed
            return Path(snapshot_path, hub.subfolder)
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise CheckpointError(
            f"{name} is not a folder, and it could not be fetched from the Hub ({reason}). "
            "Check the name, the network and, for a gated model, your token"
        ) from error
    return Path(snapshot, hub.subfolder)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def companion_folder(folder: Path) -> Path:
    """Where the tokenizer and the generation settings are. GPT-OSS's original/ relies on its parent's."""
    return folder.parent if folder.name == "original" and not has_tokenizer(folder) else folder


def side_files(folder: Path) -> list[Path]:
    """The tokenizer, chat template and licence."""
    return sorted({path for pattern in SIDE_FILES for path in companion_folder(folder).glob(pattern) if path.is_file()})
