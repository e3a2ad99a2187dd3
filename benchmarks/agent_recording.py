"""Records a conversation of opencode, whose model is a script that searches, reads, edits and checks five files."""

import argparse
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from moezoo.cli.recipes import recipe

# From Python's library: a file, a function in it, and a name to change there.
EDITS = [
    ("posixpath.py", "def relpath", "start_list", "start_parts"),
    ("os.py", "def makedirs", "head", "parent"),
    ("linecache.py", "def checkcache", "entry", "record"),
    ("fnmatch.py", "def translate", "stuff", "inside"),
    ("textwrap.py", "def dedent", "margin", "common"),
]
READ_LINES, EDITED_LINES = 45, 6


def calls(project: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, function, old, new in EDITS:
        path = Path(shutil.copy(Path(sysconfig.get_path("stdlib")) / name, project))
        lines = path.read_text().splitlines(keepends=True)
        start = next(place for place, line in enumerate(lines) if line.startswith(function))
        first = next(
            place for place in range(start, len(lines)) if f"{old} =" in lines[place] or f"{old}," in lines[place]
        )
        text = "".join(lines[first : first + EDITED_LINES])
        yield "grep", dict(pattern=function, include=name)
        yield "read", dict(filePath=str(path), offset=start + 1, limit=READ_LINES)
        yield "edit", dict(filePath=str(path), oldString=text, newString=text.replace(old, new))
        yield "bash", dict(command=f"grep -c {old} {name}", description="Count what is left")


def handler(script: Iterator[tuple[str, dict[str, Any]]], out: Path) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.answer("application/json", json.dumps(dict(data=[dict(id="script", max_model_len=131072)])))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            delta: dict[str, Any] = dict(content="Done.")
            if body.get("tools"):  # without them, it asks for a title
                out.write_text(json.dumps(body))
                if call := next(script, None):
                    function = dict(name=call[0], arguments=json.dumps(call[1]))
                    delta = dict(tool_calls=[dict(index=0, id=f"call{len(body['messages'])}", function=function)])
            choice = dict(index=0, delta=delta, finish_reason="stop" if "content" in delta else "tool_calls")
            self.answer("text/event-stream", f"data: {json.dumps(dict(choices=[choice]))}\n\ndata: [DONE]\n\n")

        def answer(self, kind: str, text: str) -> None:
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="for the last request's body, which holds the whole conversation")
    out = parser.parse_args().out.absolute()
    with (
        tempfile.TemporaryDirectory() as project,
        tempfile.TemporaryDirectory() as home,
        HTTPServer(("127.0.0.1", 0), handler(calls(Path(project)), out)) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = f"{recipe('opencode', f'http://127.0.0.1:{server.server_port}')} run 'Improve the names.'"
        environment = dict(PATH=os.environ["PATH"], HOME=home, PWD=project)
        subprocess.run(["sh", "-c", command], cwd=project, env=environment, stdin=subprocess.DEVNULL, check=True)
        server.shutdown()


if __name__ == "__main__":
    main()
