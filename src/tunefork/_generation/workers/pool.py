"""Starting worker processes, calling them within a time limit, and ending them."""

import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

from tunefork._config.functions import is_given
from tunefork._core.background import in_background
from tunefork._core.cleanup import at_end_of_command
from tunefork._core.errors import RefusedError
from tunefork._core.stopping import is_stop
from tunefork._core.terminal import warn
from tunefork._core.user_files import is_running_script, read_file
from tunefork._generation.workers.channel import Channel, ProcessEndedError, Remote, channel_of

# An interrupted call has the first to return, and an idle worker the second to run its exit handlers.
_SECONDS_TO_RETURN, _SECONDS_TO_EXIT = 1, 5
# By default there are as many workers as these allow.
_MOST_WORKERS, _SHARE_OF_MEMORY, _SECONDS_TO_START_ALL = 64, 1 / 4, 20
_CORES = os.cpu_count() or 1


class OverdueError(TimeoutError):
    """A call has been ended for taking too long."""


def why_in_this_process(name: str, workers: int | None) -> str | None:
    """For FILE.py or FILE.py:NAME. None if a worker can run it."""
    if workers == 0:
        return "--workers is 0"
    if not hasattr(os, "killpg"):
        return "this system has no process groups"
    # Its globals may have been set by the program, and a fresh import would silently lack that.
    if is_given(name) or is_running_script(file_of(name)):
        return f"{name.rpartition(':')[2]} belongs to the running program"
    return None


def file_of(name: str) -> str:
    return name if name.endswith(".py") else name.rpartition(":")[0]


class _Process:
    def __init__(self) -> None:
        requests, answers, lifeline = os.pipe(), os.pipe(), os.pipe()
        theirs = requests[0], answers[1], lifeline[0]
        command = [sys.executable, "-P", "-u", str(Path(__file__).with_name("main.py")), *map(str, theirs)]
        self._pipes = os.fdopen(answers[0], "rb"), os.fdopen(requests[1], "wb"), os.fdopen(lifeline[1], "wb")
        try:
            # In a session of its own, so that the terminal's Ctrl-C cannot falsify a result.
            self._popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=theirs, start_new_session=True)
        finally:
            for each in theirs:
                os.close(each)
        self.pid, self._parent = self._popen.pid, os.getpid()
        self.channel = Channel(*self._pipes[:2], {"await": _await_in_its_worker}, is_stop, self.kill)
        _processes.add(self)

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):  # `Popen.send_signal` would reap a dead worker, whose group may live on.
            os.kill(self.pid, signal.SIGUSR2)

    def kill(self) -> None:
        """With any processes that it has started. A call that waits for it then raises."""
        self.channel.has_ended = True
        if self._popen.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def cause_of_end(self) -> str:
        status = self._popen.wait()
        return f"by {signal.Signals(-status).name}" if status < 0 else f"with the status {status}"

    def end_call(self) -> None:
        if self.channel.waiter:
            self.kill()

    def hang_up(self) -> None:
        self.end_call()
        self.channel.has_ended = True
        with suppress(OSError):
            self._pipes[1].close()

    def close(self) -> None:
        if os.getpid() != self._parent:  # A fork of this process must leave the worker alone.
            return
        _processes.discard(self)
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(_SECONDS_TO_EXIT)
        self.kill()
        self._popen.wait()
        for each in reversed(self._pipes):
            with suppress(OSError):
                each.close()


# Those that have not been closed.
_processes: set[_Process] = set()


def _await_in_its_worker(remote: Remote) -> Any:
    return channel_of(remote).request("await", remote)


class Worker:
    """One process, which runs one call at a time in its main thread. After its end, the next call starts another."""

    def __init__(self) -> None:
        # Read once, so that a later process runs the same code even if the file has been edited.
        self.sources: dict[str, tuple[str, bytes]] = {}
        self._process: _Process | None = None
        self._close: Callable[[], object] = lambda: None
        self._loaded: set[str] = set()
        self._lock, self._is_closed = threading.RLock(), False

    def add(self, file: str, option: str) -> None:
        if file not in self.sources:
            self.sources[file] = option, read_file(file, option)

    def start(self) -> _Process:
        """Raises `RefusedError` if a file cannot be imported."""
        with self._lock:
            if self._is_closed:
                raise ProcessEndedError
            if not self._process or self._process.channel.has_ended:
                self._close()
                self._process, self._loaded = _Process(), set()
                self._close = weakref.finalize(self, self._process.close)
            for file in [file for file in self.sources if file not in self._loaded]:
                try:
                    self._process.channel.request("load", sys.path, file, *self.sources[file])
                except ProcessEndedError:
                    raise RefusedError(f"Importing {file} ended its worker process.") from None
                self._loaded.add(file)
            return self._process

    def call(self, operation: str, *arguments: Any, seconds: float | None = None) -> Any:
        """One of the operations of `main.py`. After `seconds` the call is interrupted, and failing that killed."""
        with self._lock:
            process = self.start()
            try:
                with process.channel.lock, _time_limit(process, seconds):
                    return process.channel.request(operation, *arguments)
            except ProcessEndedError:
                raise ProcessEndedError(process.cause_of_end()) from None

    def holds(self, remote: Remote) -> bool:
        return bool(self._process and self._process.channel is channel_of(remote) and not channel_of(remote).has_ended)

    def end_call(self) -> None:
        if self._process:
            self._process.end_call()

    def hang_up(self) -> None:
        """Lets the process begin its exit, so that `close` need not wait for each of many in turn."""
        self._is_closed = True
        if self._process:
            self._process.hang_up()

    def close(self) -> None:
        """For good."""
        self.hang_up()
        self._close()


@contextmanager
def _time_limit(process: _Process, seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return
    has_returned, is_late, caller = threading.Event(), threading.Event(), threading.get_ident()

    def watch() -> None:
        if not has_returned.wait(seconds):
            is_late.set()
            process.interrupt()
            if not has_returned.wait(_SECONDS_TO_RETURN):
                # A reward may be waiting for an environment in another worker.
                for each in [each for each in _processes.copy() if each.channel.waiter == caller]:
                    each.kill()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception:
        if not is_late.is_set():
            raise
    finally:
        has_returned.set()
        watcher.join()
    if is_late.is_set():
        raise OverdueError(f"there was no answer within {seconds:g} s")


class WorkerPool:
    """The workers for a job's tools. It begins with one, and grows as calls wait."""

    def __init__(self, files: Sequence[str], most: int | None) -> None:
        self._workers, self._most = [Worker()], most
        for file in files:
            self._workers[0].add(file, "tools")
        self._idle: list[Worker] = []
        at_end_of_command(self.close)
        self._changed, self._starting = threading.Condition(), threading.Semaphore(_CORES)
        self._being_added, self._is_closed = 0, False
        self._seconds_to_start = 0.0

    def start(self) -> None:
        """The first worker shows what one costs, which is much where the tools' file loads a model."""
        if self._seconds_to_start:
            return
        began = monotonic()
        try:
            process = self._workers[0].start()
        except RefusedError as error:
            raise RefusedError(f"{error} If the file can be imported only once, add --workers 0.") from None
        self._seconds_to_start, self._idle = monotonic() - began, self._workers[:1]
        by_memory = _SHARE_OF_MEMORY * psutil.virtual_memory().available / psutil.Process(process.pid).memory_info().rss
        by_time = _SECONDS_TO_START_ALL * _CORES / self._seconds_to_start
        self._most = self._most or max(1, int(min(_MOST_WORKERS, by_memory, by_time)))

    def for_episodes(self, count: int) -> list[Worker]:
        """A worker for each, as far as there may be as many. They are not started yet."""
        assert self._most
        while len(self._workers) < min(count, self._most):
            self._add()
        return [self._workers[number % len(self._workers)] for number in range(count)]

    def owner_of(self, remote: Remote) -> Worker | None:
        """None if its process has ended."""
        return next((each for each in self._workers if each.holds(remote)), None)

    def started(self, worker: Worker) -> Worker:
        """The worker, or the first one if it cannot start."""
        try:
            with self._starting:
                worker.start()
        except (RefusedError, OSError, ProcessEndedError) as error:
            if worker is self._workers[0] or self._is_closed:
                raise
            with self._changed:
                if worker in self._workers:
                    self._workers.remove(worker)
                if (self._most or 0) > len(self._workers):
                    self._most = len(self._workers)
                    warn(f"No more than {self._most} workers could start, so tools share those. {error}")
            worker.close()
            return self._workers[0]
        return worker

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        """A call that has waited for as long as a start takes has another worker started, and takes the first free."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._idle or self._is_closed, self._seconds_to_start):
                if len(self._workers) < (self._most or 0) and self._being_added < _CORES:
                    self._being_added += 1
                    in_background(partial(self._make_idle, self._add()))
            if self._is_closed:
                raise ProcessEndedError
            worker = self._idle.pop()
        try:
            yield worker
        finally:
            with self._changed:
                self._idle.append(worker)
                self._changed.notify()

    def _make_idle(self, new: Worker) -> None:
        has_started = self.started(new) is new
        with self._changed:
            self._being_added -= 1
            self._idle += [new] * has_started
            self._changed.notify()

    def _add(self) -> Worker:
        if self._is_closed:
            raise ProcessEndedError
        worker = Worker()
        worker.sources = self._workers[0].sources
        self._workers.append(worker)
        return worker

    def end_calls(self) -> None:
        for worker in list(self._workers):
            worker.end_call()

    def close(self) -> None:
        self._is_closed = True
        for step in (Worker.hang_up, Worker.close):
            for worker in list(self._workers):
                step(worker)
