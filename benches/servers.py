"""Starts either engine's server on loopback, and sends it requests."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from confine import Failure
from engines import Json

START_SECONDS = 600
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(command: Sequence[object]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    print("+", *words, file=sys.stderr)
    # Either engine takes settings from variables, which would make the figures other than they say.
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("POWERINFER_", "LLAMA_ARG_"))}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        try:
            process = subprocess.Popen(words, stdout=log, stderr=log, env=kept | {"POWERINFER_CACHE": folder})
        except OSError as error:
            raise Failure(f"cannot run {words[0]}: {error.strerror}") from error
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(f"http://127.0.0.1:{port}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(f"{words[0]} did not start: {Path(log.name).read_text(errors='replace')[-500:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()


def is_ready(url: str) -> bool:
    try:
        DIRECT.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def post(url: str, body: Json) -> Json:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with DIRECT.open(request) as response:
            return dict(json.load(response))
    except urllib.error.HTTPError as error:
        raise Failure(f"status {error.code}: {error.read(300).decode(errors='replace')}") from error
