"""One rollout's requests, spread over the servers that have its weights."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from tunefork._core.errors import PreparationError
from tunefork._core.sequences import Completion
from tunefork._core.terminal import say, warn
from tunefork._generation.sampling.batching import SamplingRequest
from tunefork._generation.sampling.server_versions import Version
from tunefork._generation.sampling.vllm_api import RejectedError, Server, ServerError

# Each request holds a thread and a socket, and a process often may have only 1,024 open files.
_REQUESTS_FOR_A_SERVER, _MOST_REQUESTS = 128, 512
# In seconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _BETWEEN_LOOKS, _WAIT_FOR_SLOWER, _WAIT_TO_RELEASE = 0.1, 15, 1, 5, 1
ABANDONED = "The rollout was ended before the servers had answered."

Draw = Callable[[Server, Version, SamplingRequest, float], list[Completion]]


@dataclass(eq=False)
class Member:
    """What is known of a server from one rollout to the next."""

    server: Server
    # The model that it was started on, as the start-up check found it.
    root: str | None = None
    # From a failure until it is seen to have a rollout's weights.
    is_away: bool = False
    # Its last failure, until it answers a request again.
    problem: str | None = None
    # An abandoned rollout may still be loading its weights.
    in_use: threading.Lock = field(default_factory=threading.Lock)


class ServerPool:
    """A thread for each server sees that it has the version, and others wait for answers. All are daemons."""

    def __init__(
        self, members: Sequence[Member], version: Version, draw: Draw, timeout: float, remove: Callable[[], None] | None
    ) -> None:
        """Rank 0 gives `remove`, which deletes the version's folder. It alone loads weights into the servers."""
        self._members, self._version, self._draw, self._timeout, self._remove = members, version, draw, timeout, remove
        self._closed = threading.Event()
        # It guards all that follows.
        self._changed = threading.Condition()
        self._ready: set[Member] = set()
        # These count as ready for a while, or the first to load the weights would get every group.
        self._expected = {each for each in members if not each.is_away}
        self._expected_until = math.inf
        self._pauses = dict.fromkeys(members, _SHORTEST_PAUSE)
        self._homes: dict[tuple[int, ...], Member] = {}
        self._samples: Counter[Member] = Counter()
        self._queue: deque[tuple[SamplingRequest, Future[list[Completion]], float]] = deque()
        self._futures: set[Future[list[Completion]]] = set()
        self._workers, self._keepers_left = 0, len(members)
        self._keepers: list[threading.Thread] = []
        self._opened_at = self._answered_at = time.monotonic()
        if remove:  # Other hosts depend on rank 0's keepers, even if it has nothing to ask.
            self._start_keepers()

    def submit(self, request: SamplingRequest) -> Future[list[Completion]]:
        future: Future[list[Completion]] = Future()
        with self._changed:
            if self._closed.is_set():
                future.set_exception(PreparationError(ABANDONED))
                return future
            self._start_keepers()
            self._futures.add(future)
            self._queue.append((request, future, time.monotonic()))
            if self._workers < min(_REQUESTS_FOR_A_SERVER * len(self._members), _MOST_REQUESTS):
                self._workers += 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def close(self) -> None:
        """Waits for no request, and only for a moment for the servers to unload an adapter."""
        with self._changed:
            self._closed.set()
            self._queue.clear()
            abandoned = list(self._futures)
            self._changed.notify_all()
        for future in abandoned:
            with suppress(InvalidStateError):
                future.set_exception(PreparationError(ABANDONED))
        until = time.monotonic() + _WAIT_TO_RELEASE
        for keeper in self._keepers if self._remove else ():
            keeper.join(max(until - time.monotonic(), 0))

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._workers -= 1
                    return
                request, future, asked_at = self._queue.popleft()
            with suppress(InvalidStateError):  # It was abandoned or cancelled meanwhile.
                try:
                    future.set_result([] if future.done() else self._answer(request, asked_at))
                except Exception as error:  # noqa: BLE001 (whoever waits for the future raises it)
                    future.set_exception(error)
            with self._changed:
                self._futures.discard(future)

    def _answer(self, request: SamplingRequest, asked_at: float) -> list[Completion]:
        willing = list(self._members)
        while True:
            member = self._take(request, willing, asked_at)
            try:
                seconds = min(self._timeout / 2, max(self._seconds_left(asked_at), 0.01))
                drawn = self._draw(member.server, self._version, request, seconds)
            except ServerError as error:
                if isinstance(error, RejectedError):
                    willing.remove(member)
                if not willing:
                    raise PreparationError(f"The server at {member.server.url} failed: {error}.") from None
                self._leave_out(member, error)
            else:
                self._note_answer(member)
                return drawn
            finally:
                with self._changed:
                    self._samples[member] -= request.count

    def _seconds_left(self, asked_at: float) -> float:
        return max(asked_at, self._answered_at) + self._timeout - time.monotonic()

    def _take(self, request: SamplingRequest, willing: Sequence[Member], asked_at: float) -> Member:
        """Waits for the server of the request's group, which has its prompt cached. The request adds to its load."""
        group = request.key[:4]
        with self._changed:
            while not self._closed.is_set():
                if (left := self._seconds_left(asked_at)) <= 0:
                    problems = (
                        f"{each.server.url}: {each.problem or 'it has not got the weights'}" for each in willing
                    )
                    raise PreparationError(f"The servers did not answer in time. {'. '.join(problems)}.")
                if time.monotonic() > self._expected_until:
                    self._expected.clear()
                usable = [each for each in willing if each in self._ready or each in self._expected]
                if usable and self._homes.get(group) not in usable:
                    self._homes[group] = min(usable, key=self._samples.__getitem__)
                home = self._homes.get(group)
                waiting = [home] if home in usable else []
                for member in waiting:
                    self._samples[member] += request.count
                    if member in self._ready:
                        return member
                self._changed.wait(min(left, _BETWEEN_LOOKS))
                for member in waiting:
                    self._samples[member] -= request.count
        raise PreparationError(ABANDONED)

    def _note_answer(self, member: Member) -> None:
        with self._changed:
            self._answered_at, self._pauses[member] = time.monotonic(), _SHORTEST_PAUSE
            if member.problem and member in self._ready:
                member.problem = None
                say(f"The server at {member.server.url} is back.")

    def _leave_out(self, member: Member, error: ServerError) -> None:
        with self._changed:
            if self._closed.is_set():
                return
            if not member.problem:
                warn(f"The server at {member.server.url} is left out until it works again: {error}.")
            member.is_away, member.problem = True, str(error)
            self._ready.discard(member)
            self._expected.discard(member)
            self._changed.notify_all()

    def _admit(self, member: Member) -> None:
        with self._changed:
            now = time.monotonic()
            wait = min(max(now - self._opened_at, _WAIT_FOR_SLOWER), self._timeout / 4)
            self._expected_until = min(self._expected_until, now + wait)
            member.is_away = False
            self._ready.add(member)
            self._changed.notify_all()

    def _start_keepers(self) -> None:
        if not self._keepers:
            self._keepers = [threading.Thread(target=self._keep, args=(each,), daemon=True) for each in self._members]
            for keeper in self._keepers:
                keeper.start()

    def _keep(self, member: Member) -> None:
        try:
            while not member.in_use.acquire(timeout=_SHORTEST_PAUSE):
                if self._closed.is_set():
                    return
            try:
                while not self._closed.is_set():
                    self._closed.wait(self._look_after(member))
                if self._remove:
                    self._version.release(member.server)
            finally:
                member.in_use.release()
        finally:
            with self._changed:
                self._keepers_left -= 1
                is_last = not self._keepers_left
            # Not before, since a server may be reading it.
            if is_last and self._remove:
                self._remove()

    def _look_after(self, member: Member) -> float:
        """Gives the seconds until the next look."""
        server, pause = member.server, self._pauses[member]
        if member.is_away:
            # It may have the weights and still fail every request.
            self._pauses[member] = min(2 * pause, _LONGEST_PAUSE, self._timeout / 8)
        try:
            if not self._version.is_on(server):
                with self._changed:
                    self._ready.discard(member)
                if not self._remove or self._closed.is_set():
                    return pause
                if member.root not in (None, root := server.base().root):
                    raise ServerError(f"it now serves {root!r:.200}, and not {member.root!r:.200}")
                self._version.load(server, self._timeout)
        except ServerError as error:
            self._leave_out(member, error)
            return pause
        self._admit(member)
        return max(pause, min(_BETWEEN_LOOKS, self._timeout / 8))
