"""llama.cpp's own server on a GGUF file, for as long as it is being checked."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from tunefork._core.errors import RunFailedError

_SECONDS_TO_ANSWER = 600


class LlamaServer:
    def __init__(self, port: int, key: str) -> None:
        self._port, self._key = port, key

    def ask(self, path: str, **body: Any) -> Any:
        try:
            status, answer = self._request("POST", path, json.dumps(body))
        except (OSError, HTTPException) as error:
            raise RunFailedError(f"llama-server gave no answer to {path} ({error}). Nothing was written.") from None
        if status != 200:
            raise RunFailedError(f"llama-server refuses {path}: {answer[:500]} Nothing was written.")
        return json.loads(answer)

    def is_ready(self) -> bool:
        with suppress(OSError, HTTPException):
            return self._request("GET", "/health", None)[0] == 200
        return False

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        # Not urllib, which would send it through the user's proxy.
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_SECONDS_TO_ANSWER)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self._key}"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def serving(file: Path, context_length: int) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context_length} --parallel 1 --jinja --no-webui --offline"
    # The user's own settings for the server could stand in for what the file lacks.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    command, server = ["llama-server", "--model", str(file), *options.split()], LlamaServer(port, key)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment | {"LLAMA_API_KEY": key}, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _SECONDS_TO_ANSWER
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = "\n".join(log.read().splitlines()[-8:])
                    raise RunFailedError(f"llama-server cannot load the file, so nothing was written:\n{said}")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
