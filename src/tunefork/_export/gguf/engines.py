"""Running llama.cpp's tools, and private servers of llama.cpp and Ollama on the loopback address."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from tunefork._core.errors import RunFailedError

_SECONDS_TO_ANSWER = 1800
_LINES_SHOWN = 6


class EngineError(RunFailedError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}\nNothing was written.")
        self.problem = problem


class Server:
    def __init__(self, name: str, health_path: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        self.name, self.key, self._health_path = name, secrets.token_hex(), health_path

    def ask(self, path: str, **body: Any) -> Any:
        try:
            status, answer = self._request("POST", path, json.dumps(body))
        except (OSError, HTTPException) as error:
            raise EngineError(f"{self.name} gave no answer to {path} ({error}).") from None
        if status != 200:
            raise EngineError(f"{self.name} refuses {path}: {answer[:500]}")
        return json.loads(answer)

    def is_ready(self) -> bool:
        with suppress(OSError, HTTPException):
            return self._request("GET", self._health_path, None)[0] == 200
        return False

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        # Not urllib, which would send it through the user's proxy.
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=_SECONDS_TO_ANSWER)) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")


@contextmanager
def llama_server(command: Sequence[str], threads: int = 1) -> Iterator[Server]:
    """Runs the `command` word for word. The address, the key and the threads are given through the environment."""
    server = Server("llama-server", "/health")
    private = {"LLAMA_ARG_HOST": "127.0.0.1", "LLAMA_ARG_PORT": str(server.port), "LLAMA_API_KEY": server.key}
    private |= {"LLAMA_ARG_THREADS": str(threads), "LLAMA_OFFLINE": "1", "GGML_NO_BACKTRACE": "1"}
    with _running(command, private, server):
        yield server


@contextmanager
def ollama_server(home: Path) -> Iterator[tuple[Server, dict[str, str]]]:
    """It keeps its models in `home`, apart from the user's. Also gives the variables that point a client to it."""
    server = Server("Ollama", "/")
    private = {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    private |= dict.fromkeys(("HOME", "USERPROFILE"), str(home))
    with _running(["ollama", "serve"], private, server):
        yield server, private


@contextmanager
def _running(command: Sequence[str], variables: Mapping[str, str], server: Server) -> Iterator[None]:
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        psutil.Popen(command, env=_environment(variables), stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _SECONDS_TO_ANSWER
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise EngineError(f"{server.name} cannot load the file:\n{_last_lines(log.read())}")
                time.sleep(0.02)
            yield
        finally:
            # Ollama runs a model in a child process.
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def run_tool(
    name: str, command: Sequence[str], folder: Path, way_out: str, variables: Mapping[str, str] | None = None
) -> None:
    environment = _environment({"HF_HUB_OFFLINE": "1", **(variables or {})})
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise EngineError(f"{name} failed. {way_out}.\n{_last_lines(done.stdout + done.stderr)}")


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The user's own settings for an engine could stand in for what the export lacks."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}
    return {**kept, **variables}


def _last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-_LINES_SHOWN:])
