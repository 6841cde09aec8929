"""The hosts of a job meet, number their ranks, and learn where host 0 keeps the ranks' store."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic, sleep

from torch.distributed import TCPStore

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say
from tunefork._distributed.launch.links import Link, Message, OtherHosts

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_PATIENCE_VARIABLE = "TUNEFORK_RENDEZVOUS_SECONDS"


@dataclass(frozen=True)
class Meeting:
    first_rank: int
    size: int
    store_address: str
    store_port: int
    # Ours, as the other hosts reach it.
    own_address: str
    others: OtherHosts


@contextmanager
def meet(settings: LaunchSettings, ranks: int, entry: str) -> Iterator[Meeting]:
    with ExitStack() as stack:
        if settings.nodes == 1:
            port = stack.enter_context(_serve_store(_LOOPBACK))
            yield Meeting(0, ranks, _LOOPBACK, port, _LOOPBACK, OtherHosts(0, 1, {}))
        else:
            hello = {"host": settings.node_rank, "hosts": settings.nodes, "ranks": ranks, "entry": entry}
            yield (_join if settings.node_rank else _receive_hosts)(*_parse(settings.rendezvous or ""), hello, stack)


def _parse(rendezvous: str) -> tuple[str, int]:
    host, _, port = rendezvous.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise RefusedError(f"--rendezvous is {rendezvous!r}. Give host 0's address and a free port, as in node0:29400.")
    return host.strip("[]"), int(port)


def _patience() -> int:
    seconds = os.environ.get(_PATIENCE_VARIABLE, "300")
    if not seconds.isdecimal():
        raise RefusedError(f"{_PATIENCE_VARIABLE} is {seconds!r}. Give a whole number of seconds.")
    return int(seconds)


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


@contextmanager
def _serve_store(address: str) -> Iterator[int]:
    # Given a port, the store would listen on every interface; and a port found free beforehand can be taken.
    listener = _listen(address, 0)
    port = listener.getsockname()[1]
    store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    try:
        yield port
    finally:
        del store


def _open_rendezvous(host: str, port: int) -> socket.socket:
    try:
        address = socket.gethostbyname(host) if ":" not in host else host
        # A host's own name often means loopback to itself alone.
        is_alias = address.startswith("127.") and host not in (address, "localhost")
        return _listen("" if is_alias else address, port)
    except OSError as error:
        raise RefusedError(
            f"Host 0 cannot listen on {host}:{port}: {error.strerror}. Give --rendezvous its address and a free port."
        ) from error


def _receive_hosts(host: str, port: int, hello: Message, stack: ExitStack) -> Meeting:
    deadline = monotonic() + _patience()
    callers: list[Link] = []
    links: dict[int, Link] = {}
    ranks = {0: hello["ranks"]}
    with _open_rendezvous(host, port) as listener:
        listener.settimeout(_POLL_SECONDS)
        say(f"Waiting at {host}:{port} for the other hosts.")
        try:
            while missing := [str(other) for other in range(hello["hosts"]) if other not in ranks]:
                if monotonic() > deadline:
                    raise RunFailedError(
                        f"Host {', '.join(missing)} did not reach {host}:{port} within {_patience()} s. "
                        f"Start the command on every host, or raise {_PATIENCE_VARIABLE}."
                    )
                with suppress(TimeoutError):
                    callers.append(Link(stack.enter_context(listener.accept()[0])))
                for link in callers:
                    if (caller := link.receive()) and caller.keys() == hello.keys():
                        _check_caller(caller, hello, caller["host"] in ranks)
                        links[caller["host"]], ranks[caller["host"]] = link, caller["ranks"]
                for other, link in links.items():
                    if link.lost:
                        raise RunFailedError(f"Host {other} was lost before the job began: {link.lost}.")
                callers = [link for link in callers if not link.lost]
        except (RefusedError, RunFailedError) as error:
            for link in callers:
                link.send({"error": str(error), "is_refusal": isinstance(error, RefusedError)})
            raise
    address = links[1].connection.getsockname()[0]
    store_port = stack.enter_context(_serve_store(address))
    size = sum(ranks.values())
    for other, link in links.items():
        first_rank = sum(ranks[earlier] for earlier in range(other))
        link.send({"first_rank": first_rank, "size": size, "store_address": address, "store_port": store_port})
    return Meeting(0, size, address, store_port, address, OtherHosts(0, hello["hosts"], links))


def _check_caller(caller: Message, hello: Message, is_taken: bool) -> None:
    if (caller["hosts"], caller["entry"]) != (hello["hosts"], hello["entry"]):
        raise RefusedError(f"Host {caller['host']} has another command or --nodes than host 0. Give each the same.")
    if is_taken:
        raise RefusedError(f"Two hosts have --node-rank {caller['host']}. Give each its own.")


def _join(host: str, port: int, hello: Message, stack: ExitStack) -> Meeting:
    say(f"Joining host 0 at {host}:{port}, which shows the progress.")
    link = Link(stack.enter_context(_connect(host, port)))
    link.send(hello)
    while not (answer := link.receive()):
        if link.lost:
            raise RunFailedError(f"Host 0, at {host}:{port}, was lost before the job began: {link.lost}.")
        sleep(_POLL_SECONDS)
    if "error" in answer:
        raise (RefusedError if answer["is_refusal"] else RunFailedError)(answer["error"])
    others = OtherHosts(hello["host"], hello["hosts"], {0: link})
    return Meeting(**answer, own_address=link.connection.getsockname()[0], others=others)


def _connect(host: str, port: int) -> socket.socket:
    deadline = monotonic() + _patience()
    while True:
        try:
            return socket.create_connection((host, port), timeout=5)
        except OSError as error:
            if monotonic() > deadline:
                raise RunFailedError(
                    f"Host 0 did not answer at {host}:{port} within {_patience()} s: {error.strerror or error}. "
                    f"Start the command there with --node-rank 0, or raise {_PATIENCE_VARIABLE}."
                ) from error
            sleep(0.25)
