"""How the launchers of a job's hosts keep in touch: lines of JSON, each host to host 0, which passes them on."""

import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from time import monotonic
from typing import Any

from tunefork._distributed.launch.failures import Failure, Kind

Message = dict[str, Any]

_BEAT_SECONDS = 1
_SILENCE_SECONDS = 20
_LONGEST_MESSAGE = 2**24


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.lost: str | None = None
        self._unread = b""
        self._heard = self._beaten = monotonic()

    def send(self, message: Message) -> None:
        self.connection.settimeout(_SILENCE_SECONDS)
        # `receive` notices a broken connection, once it has read the other side's last words.
        with suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """The next message, without waiting. Call it often: it also tells the other side that we are alive."""
        if monotonic() - self._beaten > _BEAT_SECONDS:
            self._beaten = monotonic()
            self.send({})
        while b"\n" in self._unread or self._read():
            line, newline, rest = self._unread.partition(b"\n")
            if newline:
                self._unread = rest
                if message := self._parse(line):
                    return message
        return None

    def _parse(self, line: bytes) -> Message | None:
        with suppress(ValueError):
            if isinstance(message := json.loads(line), dict):
                return message
        self.lost = "it is not a tunefork launcher"
        return None

    def _read(self) -> bool:
        self.connection.setblocking(False)
        try:
            data = self.connection.recv(2**16)
        except BlockingIOError:
            if monotonic() - self._heard > _SILENCE_SECONDS:
                self.lost = f"it has been silent for {_SILENCE_SECONDS} s"
            return False
        except OSError:
            data = b""
        if not data or len(self._unread) > _LONGEST_MESSAGE:
            self.lost = self.lost or "its connection closed"
            return False
        self._unread += data
        self._heard = monotonic()
        return True


class OtherHosts:
    """News of the job's other hosts; there may be none."""

    def __init__(self, host: int, hosts: int, links: Mapping[int, Link]) -> None:
        self._host = host
        self._links = dict(links)
        self._running = set(range(hosts))

    @property
    def have_ended(self) -> bool:
        """This host included."""
        return not self._running

    def tell_failure(self, failure: Failure) -> None:
        self._tell({"failure": asdict(failure)})

    def tell_ended(self) -> None:
        if self._host in self._running:
            self._running.remove(self._host)
            self._tell({"ended": self._host})

    def new_failures(self) -> list[Failure]:
        failures = []
        for host, link in list(self._links.items()):
            while message := link.receive():
                self._tell(message, but=host)
                if "ended" in message:
                    self._running.discard(message["ended"])
                else:
                    failures.append(Failure(**message["failure"]))
            if link.lost:
                del self._links[host]
                if self._running:
                    failures.append(Failure(f"Host {host} was lost: {link.lost}. The job has ended.", Kind.LOST_HOST))
                    self.tell_failure(failures[-1])
        return failures

    def _tell(self, message: Message, but: int | None = None) -> None:
        for host, link in self._links.items():
            if host != but:
                link.send(message)
