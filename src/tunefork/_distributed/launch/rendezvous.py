"""The agents of a job's hosts connect to host 0, number their ranks, and then tell each other how each try ends.

The ranks use torch's `TCPStore`, but the agents cannot: its server does not notice a client that dies, and its client
waits without limit for a silent server, ignores Ctrl-C while it waits, and prints a C++ stack for a lost connection.
"""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from time import monotonic, sleep
from typing import Any, NamedTuple

from torch.distributed import TCPStore

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say
from tunefork._distributed.launch.worker import Failure, Kind, Placement, from_error, is_in_kubernetes

Message = dict[str, Any]

_LOOPBACK = "127.0.0.1"
_TIMEOUT_VARIABLE = "TUNEFORK_RENDEZVOUS_SECONDS"
_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1
_SILENCE_SECONDS = 20
_LONGEST_MESSAGE = 2**24


class Connection:
    """Lines of JSON between host 0 and another host. An empty object is a heartbeat."""

    def __init__(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = peer.getsockname()[0]
        self.lost: str | None = None
        self._peer = peer
        self._unread = b""
        self._heard = self._sent = monotonic()

    def send(self, message: Message) -> None:
        self._sent = monotonic()
        self._peer.settimeout(_SILENCE_SECONDS)
        # `receive` notices a broken connection, once it has read what the other side sent last.
        with suppress(OSError):
            self._peer.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """The next message, without waiting. Call it often: it also sends the heartbeats."""
        if monotonic() - self._sent > _HEARTBEAT_SECONDS:
            self.send({})
        self.lost = self.lost or self._read()
        while b"\n" in self._unread:
            line, _, self._unread = self._unread.partition(b"\n")
            try:
                message = json.loads(line)
            except ValueError:
                message = None
            if not isinstance(message, dict):
                self.lost = "it is not a tunefork launcher"
            elif message:
                return message
        return None

    def _read(self) -> str | None:
        """Takes in what has arrived. Gives the reason if no more will."""
        self._peer.setblocking(False)
        try:
            while len(self._unread) < _LONGEST_MESSAGE and (data := self._peer.recv(2**16)):
                self._unread += data
                self._heard = monotonic()
        except BlockingIOError:
            is_silent = monotonic() - self._heard > _SILENCE_SECONDS
            return f"it has been silent for {_SILENCE_SECONDS} s" if is_silent else None
        except OSError:
            pass  # A reset is a close too.
        return "its connection closed"


class OtherHosts:
    """There may be none. Host 0 passes each message on to the rest."""

    def __init__(self, host: int, hosts: int, connections: dict[int, Connection]) -> None:
        self._host, self._hosts = host, hosts
        self._connections = connections
        # This host included.
        self.running = set(range(hosts))
        # On host 0, those that have ended their ranks and wait for a restart.
        self._ready: set[int] = set()

    def exchange(self, own: list[Failure], has_ended: bool) -> list[Failure]:
        """Sends this host's new failures and whether its ranks have ended. Gives the others' new failures."""
        for failure in own:
            self._send({"failure": asdict(failure)})
        if has_ended and self._host in self.running:
            self.running.remove(self._host)
            self._send({"ended": self._host})
        failures = []
        for host, connection in list(self._connections.items()):
            while message := connection.receive():
                if "ready" in message:
                    self._ready.add(host)
                    continue
                self._send(message, but=host)
                if "ended" in message:
                    self.running.discard(message["ended"])
                else:
                    failures.append(Failure(**message["failure"]))
            if reason := connection.lost:
                del self._connections[host]
                if self.running:
                    failures.append(Failure(f"Host {host} was lost: {reason}. The job has ended.", Kind.LOST_HOST))
                    self._send({"failure": asdict(failures[-1])})
        return failures

    def agree_on_restart(self, decide: Callable[[], Message], is_stopped: Callable[[], bool]) -> Message | None:
        """What host 0 decides, once no host has a rank left. None if one has left, as it does to say no."""
        if self._host:
            self._send({"ready": self._host})
        decision = None
        while decision is None:
            for host, connection in self._connections.items():
                # Any other message is about the try that has failed.
                while decision is None and (message := connection.receive()):
                    decision = message.get("restart")
                    self._ready |= {host} if "ready" in message else set()
            present = sum(not connection.lost for connection in self._connections.values())
            if is_stopped() or present < (1 if self._host else self._hosts - 1):
                return None
            if not self._host and len(self._ready) == present:
                decision = decide()
                self._send({"restart": decision})
            sleep(_POLL_SECONDS)
        self.running, self._ready = set(range(self._hosts)), set()
        return decision

    def _send(self, message: Message, but: int | None = None) -> None:
        for host, connection in self._connections.items():
            if host != but:
                connection.send(message)


class Rendezvous(NamedTuple):
    first_rank: Placement
    # As the other hosts reach this one.
    own_address: str
    others: OtherHosts


@contextmanager
def rendezvous(settings: LaunchSettings, ranks: int, function: str) -> Iterator[Rendezvous]:
    """Waits for every host. Host 0 serves the ranks' store until the block ends."""
    hello = {"host": settings.node_rank or 0, "hosts": settings.nodes, "ranks": ranks, "function": function}
    with ExitStack() as stack:
        if settings.node_rank:
            yield _join(*_parse(settings.rendezvous), hello, stack)
            return
        connections, counts = _accept(*_parse(settings.rendezvous), hello, stack) if settings.nodes > 1 else ({}, {})
        counts[0] = ranks
        address = connections[1].own_address if connections else _LOOPBACK
        port = stack.enter_context(serving_store(address))

        def first_rank(host: int) -> Placement:
            before = sum(counts[earlier] for earlier in range(host))
            return Placement(before, sum(counts.values()), 0, counts[host], address, port)

        for host, connection in connections.items():
            connection.send(asdict(first_rank(host)))
        yield Rendezvous(first_rank(0), address, OtherHosts(0, settings.nodes, connections))


@contextmanager
def serving_store(address: str) -> Iterator[int]:
    """Gives the port of a new store, in which ranks can meet once."""
    # Given a port, as by elastic, the store would listen on every interface.
    listener = _listen(address, 0)
    port = listener.getsockname()[1]
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    try:
        yield port
    finally:
        del store


def _accept(host: str, port: int, own: Message, stack: ExitStack) -> tuple[dict[int, Connection], dict[int, int]]:
    """Each other host's connection, and its number of ranks."""
    deadline = monotonic() + _timeout()
    accepted: list[Connection] = []
    connections: dict[int, Connection] = {}
    counts = {}
    with _listen_for_hosts(host, port) as listener:
        listener.settimeout(_POLL_SECONDS)
        say(f"Waiting at {host}:{port} for the other hosts.")
        try:
            while missing := [str(other) for other in range(1, own["hosts"]) if other not in connections]:
                if monotonic() > deadline:
                    raise RunFailedError(
                        f"Host {', '.join(missing)} did not reach {host}:{port} within {_timeout()} s. "
                        f"Start the command on every host, or raise {_TIMEOUT_VARIABLE}."
                    )
                with suppress(TimeoutError):
                    accepted.append(Connection(stack.enter_context(listener.accept()[0])))
                for connection in accepted:
                    if (hello := connection.receive()) and hello.keys() == own.keys():
                        _check_hello(hello, own, hello["host"] in (0, *connections))
                        connections[hello["host"]], counts[hello["host"]] = connection, hello["ranks"]
                for other, connection in connections.items():
                    if connection.lost:
                        raise RunFailedError(f"Host {other} was lost before the job began: {connection.lost}.")
                accepted = [connection for connection in accepted if not connection.lost]
        except (RefusedError, RunFailedError) as error:
            for connection in accepted:
                connection.send({"failure": asdict(from_error(error, 0))})
            raise
    return connections, counts


def _check_hello(hello: Message, own: Message, is_taken: bool) -> None:
    if (hello["hosts"], hello["function"]) != (own["hosts"], own["function"]):
        raise RefusedError(f"Host {hello['host']} has another command or --nodes than host 0. Give each the same.")
    if is_taken:
        raise RefusedError(f"Two hosts have --node-rank {hello['host']}. Give each its own.")


def _join(host: str, port: int, hello: Message, stack: ExitStack) -> Rendezvous:
    say(f"Joining host 0 at {host}:{port}, which shows the progress.")
    connection = Connection(stack.enter_context(_connect(host, port)))
    connection.send(hello)
    while not (answer := connection.receive()):
        if connection.lost:
            raise RunFailedError(f"Host 0, at {host}:{port}, was lost before the job began: {connection.lost}.")
        sleep(_POLL_SECONDS)
    if "failure" in answer:
        raise Failure(**answer["failure"]).error()
    others = OtherHosts(hello["host"], hello["hosts"], {0: connection})
    return Rendezvous(Placement(**answer), connection.own_address, others)


def _connect(host: str, port: int) -> socket.socket:
    deadline = monotonic() + _timeout()
    while True:
        try:
            return socket.create_connection((host, port), timeout=5)
        except OSError as error:
            if monotonic() > deadline:
                raise RunFailedError(
                    f"Host 0 did not answer at {host}:{port} within {_timeout()} s: {error.strerror or error}. "
                    f"Start the command there with --node-rank 0, or raise {_TIMEOUT_VARIABLE}."
                ) from error
            sleep(0.25)


def _listen_for_hosts(host: str, port: int) -> socket.socket:
    try:
        address = _own_address(host) if ":" not in host else host
        # A host's own name often means loopback to itself alone.
        is_alias = address.startswith("127.") and host not in (address, "localhost")
        return _listen("" if is_alias else address, port)
    except OSError as error:
        raise RefusedError(
            f"Host 0 cannot listen on {host}:{port}: {error.strerror}. Give --rendezvous its address and a free port."
        ) from error


def _own_address(host: str) -> str:
    # A pod gets its name only some time after it has started.
    deadline = monotonic() + _timeout() * is_in_kubernetes()
    while monotonic() < deadline:
        with suppress(socket.gaierror):
            return socket.gethostbyname(host)
        sleep(0.25)
    return socket.gethostbyname(host)


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _parse(endpoint: str | None) -> tuple[str, int]:
    host, _, port = (endpoint or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise RefusedError(f"--rendezvous is {endpoint!r}. Give host 0's address and a free port, as in node0:29400.")
    return host.strip("[]"), int(port)


def _timeout() -> int:
    seconds = os.environ.get(_TIMEOUT_VARIABLE, "300")
    if not seconds.isdecimal():
        raise RefusedError(f"{_TIMEOUT_VARIABLE} is {seconds!r}. Give a whole number of seconds.")
    return int(seconds)
