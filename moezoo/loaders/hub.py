"""From a path or a Hub name to a checkpoint's place on disk: a folder, or a GGUF file."""

import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from glob import escape
from pathlib import Path

from moezoo.errors import CheckpointError
from moezoo.loaders.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROCESSOR_FILES, SIDE_FILES, TOKENIZER_FILES
from moezoo.loaders.files import ENTRY_POINTS, INDEX, PACKED_INDEX, SINGLE_FILE, File, read_start, shard_names
from moezoo.loaders.gguf.choice import choose_file
from moezoo.loaders.gguf.header import MAGIC, split_names
from moezoo.loaders.remote import RemoteFile, Unreachable
from moezoo.loaders.replacing import is_present

CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS)


@dataclass(frozen=True)
class HubOptions:
    revision: str | None = None
    cache_dir: str | os.PathLike | None = None
    token: str | bool | None = None
    local_files_only: bool = False
    subfolder: str = ""
    gguf_file: str | None = None
    force_download: bool = False


DEFAULT_HUB = HubOptions()


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is, or will be once its weights are fetched."""

    path: Path
    is_gguf: bool = False
    repository: "Repository | None" = None
    weights: list[Path] = field(default_factory=list)  # of a repository
    tokenizer: list[Path] = field(
        default_factory=list
    )  # its files there, which tell where a turn ends; and the processor's

    @property
    def is_here(self) -> bool:
        is_forced = self.repository is not None and self.repository.hub.force_download
        return not is_forced and all(path.exists() for path in self.weights)

    def open(self, path: Path) -> File:
        return File(path) if self.repository is None else self.repository.open(path)

    def fetch(self) -> Path:
        wanted = ([] if self.is_here else self.weights) + [path for path in self.tokenizer if not path.exists()]
        if self.repository and wanted:
            self.repository.download(escape(self.repository.name_of(path)) for path in wanted)
        return self.path


class Repository:
    """A model on the Hub, at one commit."""

    def __init__(self, name: str, hub: HubOptions, first_files: Iterable[str]) -> None:
        self.name = name
        self.hub = hub
        self.revision = hub.revision
        self.snapshot = self.download(first_files)
        self.revision = self.snapshot.name

    def download(self, patterns: Iterable[str]) -> Path:
        from huggingface_hub import snapshot_download

        hub = self.hub
        logger = logging.getLogger(snapshot_download.__module__)
        logger.addFilter(_is_news)
        try:
            snapshot = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=Path(hub.cache_dir).expanduser() if hub.cache_dir else None,
                token=hub.token,
                local_files_only=hub.local_files_only,
                force_download=hub.force_download,
                allow_patterns=list(patterns),
            )
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            if snapshot_path := getattr(error, "snapshot_path", None):  # offline and partly cached: see what is needed
                return Path(snapshot_path)
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise CheckpointError(
                f"{self.name} is not a folder, and it could not be fetched from the Hub ({reason}). "
                "Check the name, the network and, for a gated model, your token"
            ) from error
        finally:
            logger.removeFilter(_is_news)
        return Path(snapshot)

    def files(self, folder: Path) -> list[str]:
        """The names under a folder of the snapshot. Without a network, those that are cached."""
        from huggingface_hub import HfApi

        if not self.hub.local_files_only:
            with suppress(Exception):
                names = HfApi().list_repo_files(self.name, revision=self.revision, token=self.hub.token)
                paths = [self.snapshot / name for name in names if ".." not in Path(name).parts]
                return [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
        return _local_files(folder)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.snapshot).as_posix()

    def open(self, path: Path) -> File:
        from huggingface_hub import hf_hub_url

        if path.exists():
            return File(path)
        if self.hub.local_files_only:
            raise Unreachable(f"{path.name} is not in the cache, and local_files_only is set")
        return RemoteFile(path, hf_hub_url(self.name, self.name_of(path), revision=self.revision), self.hub.token)


def _is_news(record: logging.LogRecord) -> bool:
    """The client warns if it finds none of the files that we ask for, but a repository of GGUF files has no config."""
    return not record.getMessage().startswith("No files matched")


def find(name: str | os.PathLike, hub: HubOptions = DEFAULT_HUB, *, side_files: bool = False) -> Location:
    """From the Hub it downloads only the configs, the index and, if asked, the tokenizer."""
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise ValueError(f"the model must be a folder, a GGUF file or a Hub name, not {name!r}")
    wanted = hub.gguf_file
    if isinstance(name, str) and ":" in name and not os.path.exists(os.path.expanduser(name)):
        name, _, tag = name.rpartition(":")
        if wanted or not tag:
            raise ValueError("name one GGUF file: either after the colon, as in 'owner/model:Q4_K_M', or by gguf_file")
        wanted = tag
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        folder = path.absolute() / hub.subfolder
        if not folder.is_dir():
            raise CheckpointError(f"{path} has no subfolder {hub.subfolder!r}")
        if wanted or (any(folder.glob("*.gguf")) and not any(map(is_present, folder.glob("*.safetensors*")))):
            chosen = choose_file(_local_files(folder), wanted, str(folder), lambda file: File(folder / file))
            return Location(folder / chosen, is_gguf=True)
        return Location(folder)
    if os.path.exists(path):
        if wanted or not (path.suffix.lower() == ".gguf" or read_start(path, len(MAGIC)) == MAGIC):
            raise CheckpointError(f"{path} is a file, and not a GGUF file on its own: pass its folder")
        return Location(path.absolute().with_name(split_names(path.name)[0]), is_gguf=True)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.suffix == ".gguf":
        kind = "file" if path.suffix == ".gguf" else "folder"
        raise CheckpointError(f"there is no {kind} {path}, and it is not a Hub name like 'owner/model'")
    return _find_on_hub(name, hub, wanted, side_files)


def _find_on_hub(name: str, hub: HubOptions, wanted: str | None, side_files: bool) -> Location:
    companions = ["generation_config.json", *(SIDE_FILES if side_files else ())]
    patterns = [str(Path(hub.subfolder, pattern)) for pattern in (*CONFIG_FILES, PACKED_INDEX, INDEX, *companions)]
    if Path(hub.subfolder).name == "original":  # see `companion_folder`
        patterns += [str(Path(hub.subfolder).parent / pattern) for pattern in companions]
    repository = Repository(name, hub, [] if wanted else patterns)
    folder = repository.snapshot / hub.subfolder
    files = repository.files(folder)
    entry = next((entry for entry in ENTRY_POINTS if entry in files), None)
    loose = [file for file in files if file.endswith(".safetensors") and "/" not in file and file != ADAPTER_WEIGHTS]
    if wanted or (not entry and not loose and any(file.endswith(".gguf") for file in files)):
        first = folder / choose_file(files, wanted, name, lambda file: repository.open(folder / file))
        return Location(first, True, repository, [first.with_name(split) for split in split_names(first.name)])
    if not (folder / "config.json").exists():
        if ADAPTER_CONFIG in files:
            return Location(folder)
        raise CheckpointError(f"{name} has no config.json and no GGUF file; is it a model?")
    shards = shard_names(folder / entry) if entry else loose or [SINGLE_FILE]
    home = folder.parent if folder.name == "original" else folder
    beside = files if home == folder else repository.files(home)
    listed = [file for file in beside if "/" not in file and any(map(Path(file).match, TOKENIZER_FILES))]
    tokenizer = [home / file for file in listed] if "tokenizer_config.json" in listed else []
    tokenizer += [folder / file for file in files if "/" not in file and Path(file).match(PROCESSOR_FILES)]
    return Location(folder, False, repository, [folder / shard for shard in shards], tokenizer)


def _local_files(folder: Path) -> list[str]:
    """Large uploads keep each type in a folder of its own."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*.gguf") for path in folder.glob(pattern)]


def locate(
    name: str | os.PathLike,
    hub: HubOptions = DEFAULT_HUB,
    *,
    side_files: bool = False,
    before_download: Callable[[Location], object] = lambda location: None,  # may refuse the weights
) -> Path:
    location = find(name, hub, side_files=side_files)
    if not location.is_here:
        before_download(location)
    return location.fetch()
