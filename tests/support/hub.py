"""A Hub on this machine, which serves a folder as owner/model and notes what is taken from it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        files = {str(p.relative_to(hub.folder)): p.read_bytes() for p in hub.folder.rglob("*") if p.is_file()}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if path.startswith("/api/models/owner/model/tree/"):
            tree = [dict(type="file", path=name, size=len(files[name]), oid=digests[name]) for name in files]
            return self.reply(json.dumps(tree).encode())
        if path.startswith("/api/models/owner/model"):
            facts = dict(id="owner/model", sha=COMMIT, siblings=[dict(rfilename=name) for name in files])
            return self.reply(json.dumps(facts).encode())
        name = path.split("/", 5)[-1]
        if name not in files:
            return self.reply(b"", 404, X_Error_Code="EntryNotFound")
        if hub.has_ranges and "Range" in self.headers:
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = files[name][start : end + 1]
            return self.reply(part, 206, Content_Range=f"bytes {start}-{start + len(part) - 1}/{len(files[name])}")
        if self.command == "GET" and "Range" not in self.headers:
            hub.downloaded.add(name)
        return self.reply(files[name], ETag=f'"{digests[name]}"')

    do_HEAD = do_GET


@contextmanager
def serving(folder, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(folder=folder, downloaded=set(), has_ranges=True)
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            huggingface_hub.close_session()
