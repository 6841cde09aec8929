"""A version of the policy in a folder: how a server gets it, and how an answer is known to come from it."""

import os
import re
import socket
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import psutil

from tunefork._core.terminal import warn
from tunefork._generation.sampling.vllm_api import RejectedError, Server, ServerError

_PREFIX, _UNTOUCHED = "tunefork-", "default"
_SECONDS_TO_UNLOAD = 5


def new_run_name() -> str:
    """It tells a second run which process to look for."""
    return f"{_PREFIX}{socket.gethostname()}-{os.getpid()}-{uuid4().hex}"


def _is_running(name: str) -> bool:
    """Whether the run that gave this name is known to go on, which it can be only on its own host."""
    found = re.match(rf"{_PREFIX}{re.escape(socket.gethostname())}-(\d{{1,9}})-[0-9a-f]{{32}}", name)
    return found is not None and int(found[1]) != os.getpid() and psutil.pid_exists(int(found[1]))


def why_taken(server: Server) -> str | None:
    """Why a run that is starting must not replace this server's weights."""
    label = server.label()
    if label != _UNTOUCHED and not label.startswith(_PREFIX):
        return f"another trainer has given it the weights {label!r:.100}. Start it again, or use another"
    user = next(filter(_is_running, [label, *(each.id for each in server.models())]), None)
    return user and f"process {user.split('-')[-3]} is using it for another run. End that, or use another server"


def is_untouched(server: Server) -> bool:
    return server.label() == _UNTOUCHED


def give_back(server: Server, run: str) -> None:
    """After a run that replaced its weights, whose process may live on."""
    with suppress(ServerError):  # A server that has died belongs to no run.
        label = server.label(_SECONDS_TO_UNLOAD)
        if label == f"{run}-loading":
            warn(f"The server at {server.url} had not finished loading weights, and may stay paused. Start it again.")
        elif label.startswith(run):
            _set_label(server, f"{_PREFIX}finished")


@dataclass(frozen=True)
class Version(ABC):
    """Every rank has one for a rollout. Only rank 0 loads and releases it."""

    run: str
    number: int
    folder: str

    @property
    def name(self) -> str:
        """Never used twice, since a server caches prompts by it."""
        return f"{self.run}-{self.number}"

    @property
    @abstractmethod
    def request_fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def is_on(self, server: Server) -> bool: ...

    @abstractmethod
    def load(self, server: Server, seconds: float, is_first: bool = False) -> None:
        """`is_first` holds for the start-up check, when the server may still have an earlier run's weights."""

    @abstractmethod
    def check_labels(self, labels: Collection[str]) -> None:
        """Raises if a sample that was drawn under these labels is stale."""

    @abstractmethod
    def release(self, server: Server) -> None: ...


class AdapterVersion(Version):
    """A request names the adapter, so a server that lacks it cannot answer. Runs may share a server."""

    @property
    def request_fields(self) -> dict[str, Any]:
        return {"model": self.name}

    def is_on(self, server: Server) -> bool:
        return any(each.id == self.name for each in server.models())

    def load(self, server: Server, seconds: float, is_first: bool = False) -> None:
        server.call("v1/load_lora_adapter", {"lora_name": self.name, "lora_path": self.folder}, seconds)

    def check_labels(self, labels: Collection[str]) -> None:
        if set(labels) - {_UNTOUCHED}:
            raise ServerError("another run has replaced its base's weights, so it must be started again")

    def release(self, server: Server) -> None:
        with suppress(ServerError):  # A server that has died holds nothing.
            server.call("v1/unload_lora_adapter", {"lora_name": self.name}, _SECONDS_TO_UNLOAD)


class WholeVersion(Version):
    """The server's own weights are replaced and labelled, and it says under which label it drew each token."""

    @property
    def request_fields(self) -> dict[str, Any]:
        return {"cache_salt": self.name}

    def is_on(self, server: Server) -> bool:
        return server.label() == self.name and not server.is_paused()

    def load(self, server: Server, seconds: float, is_first: bool = False) -> None:
        if is_first:
            if reason := why_taken(server):
                raise RejectedError(reason)
        # Taking it back would have two runs replace each other's weights without end.
        elif (label := server.label()) != _UNTOUCHED and not label.startswith(self.run):
            raise ServerError("another run has taken it")
        loading = f"{self.run}-loading"
        _set_label(server, loading)
        server.call("pause?mode=abort", {}, seconds)
        try:
            server.call(
                "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self.folder}}, seconds
            )
        except ServerError as error:
            raise ServerError(f"{error}. It is not resumed, since it may hold only a part of the weights") from None
        # A restart forgets the label and the pause. The base's weights must never be left with this version's name.
        if server.label() != loading:
            raise ServerError("it started again, or another run took it, while it loaded the weights")
        _set_label(server, self.name)
        if not server.is_paused():
            _set_label(server, loading)
            raise ServerError("it started again while it loaded the weights")
        server.call("resume", {})

    def check_labels(self, labels: Collection[str]) -> None:
        if not labels:
            raise RejectedError("it does not say which weights drew a sample, as vLLM 0.36 does")
        if set(labels) != {self.name}:
            raise ServerError("it answered from other weights than this rollout's")

    def release(self, server: Server) -> None:
        """The weights stay until the next version replaces them."""


def _set_label(server: Server, label: str) -> None:
    server.call("update_weight_version", {"new_version": label})
