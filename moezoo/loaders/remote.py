"""A file on the Hub, read in ranges, so that its header can be judged before its weights are downloaded."""

from pathlib import Path
from typing import Any

from moezoo.errors import CheckpointError
from moezoo.loaders.files import File

TIMEOUT = 30  # seconds


class Unreachable(CheckpointError):
    """The Hub gave no range. It may still give the whole file."""


class RemoteFile(File):
    def __init__(self, path: Path, url: str, token: str | bool | None) -> None:
        """`path` is where a download will put it."""
        self.path = path
        self.url = url
        self.token = token
        self.metadata = {}
        self.start = self.fetch(0, 1 << 16)

    def fetch(self, offset: int, count: int) -> bytes:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=self.token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        options: Any = dict(headers=headers, timeout=TIMEOUT, follow_redirects=True)
        try:
            with get_session().stream("GET", self.url, **options) as reply:
                if reply.status_code == 206:  # any other body may be all of the file
                    self.size = int(reply.headers["Content-Range"].rpartition("/")[2])
                    return reply.read()
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            raise Unreachable(f"the start of {self.path.name} could not be fetched from the Hub ({error})") from error
        if reply.status_code == 404:
            raise CheckpointError(f"{self.path.name} is missing from the model's repository")
        raise Unreachable(f"the Hub answered {reply.status_code} when asked for the start of {self.path.name}")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + buffer.nbytes
        data = self.start[offset:end] if end <= len(self.start) else self.fetch(offset, buffer.nbytes)
        if len(data) != buffer.nbytes:
            raise Unreachable(f"the Hub gave too little of {self.path.name}")
        buffer[:] = data
