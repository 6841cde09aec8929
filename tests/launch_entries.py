"""Small jobs for the launcher's tests, and a program that launches one as the command line would."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError, RunStoppedError, TuneforkError
from tunefork._core.terminal import say
from tunefork._distributed.launch import is_first_rank, launch

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS")


def rank():
    return int(os.environ.get("RANK", 0))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def announce(request, pid=None):
    (Path(request["folder"]) / f"{pid or os.getpid()}.pid").touch()


def announced(folder):
    return [int(path.stem) for path in Path(folder).glob("*.pid")]


def survivors(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in announced(folder) if is_alive(pid)]


def describe(request):
    say(f"hello from rank {rank()}")
    variables = {name: os.environ.get(name) for name in VARIABLES}
    return {"request": request, "pid": os.getpid(), "has_torch": "torch" in sys.modules, **variables}


def add_ranks(request):
    import torch

    from tunefork._devices import Cpu, choose_device, find_accelerators
    from tunefork._distributed.ranks import join_ranks, local_rank

    device = choose_device("auto").value
    physical = None
    if not isinstance(device, Cpu):
        device = find_accelerators()[local_rank() or 0]
        physical = device.module.physical_index(device.torch)
    say(f"hello from rank {rank()}")
    warnings.warn(f"a library warns rank {rank()}", stacklevel=1)
    with join_ranks(device) as ranks:
        sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        return {
            "sum": ranks.all_reduce_sum(torch.tensor([rank() + 1.0], device=device.torch)).item(),
            "physical": ranks.all_gather_object(physical),
            "listening": sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}),
        }


def fail_in_a_collective(request):
    from tunefork._devices import Cpu
    from tunefork._distributed.ranks import join_ranks

    announce(request)
    with join_ranks(Cpu()) as ranks:
        ranks.all_gather_object(None)
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.all_gather_object(None)


def fail(request):
    """Rank 1 fails as asked. The others, and a child of each, would go on for long, and ignore SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN if request.get("stubborn") else signal.SIG_DFL)
    announce(request, subprocess.Popen(["sleep", "120"]).pid)
    announce(request)
    wait_for(lambda: len(announced(request["folder"])) == 2 * int(os.environ["WORLD_SIZE"]))
    if rank() != 1:
        time.sleep(120)
    if request["how"] == "exit":
        os._exit(0)
    raise {"refuse": RefusedError("Rank one objects."), "bug": ValueError("a bug")}[request["how"]]


def save_on_signal(request):
    received = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    announce(request)
    wait_for(lambda: received)
    (Path(request["folder"]) / f"{rank()}.saving").touch()
    time.sleep(request["seconds"] if rank() == 0 else 0.3)
    (Path(request["folder"]) / f"{rank()}.saved").write_text(json.dumps(received))
    raise RunStoppedError("Saved.", received[0])


def describe_the_ranks(request):
    from tunefork._devices import Cpu
    from tunefork._distributed.ranks import join_ranks

    with join_ranks(Cpu()) as ranks:
        return ranks.all_gather_object([os.environ[name] for name in ("RANK", "LOCAL_RANK", "GLOO_SOCKET_IFNAME")])


def broadcast(request):
    """Rank 1's value cannot be pickled, so it must not be sent."""
    from tunefork._devices import Cpu
    from tunefork._distributed.ranks import join_ranks

    with join_ranks(Cpu()) as ranks:
        return ranks.all_gather_object(ranks.broadcast_object((lambda: None) if rank() else "of rank 0"))


def idle(request):
    announce(request)
    time.sleep(120)


def command(function, request, device="cpu", python=sys.executable, **settings):
    job = {"function": function.__name__, "request": request, "device": device, "settings": settings}
    return [python, __file__, json.dumps(job, default=str)]


@contextmanager
def running(arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """The exit status, stdout and stderr."""
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


if __name__ == "__main__":
    # A worker imports the function from its module, which cannot be `__main__`.
    import launch_entries

    job = json.loads(sys.argv[1])
    settings = LaunchSettings(**job["settings"])
    try:
        result = launch(getattr(launch_entries, job["function"]), job["request"], settings, job["device"])
    except TuneforkError as error:
        say(f"{type(error).__name__}: {error}")
        sys.exit(error.exit_status)
    if is_first_rank():
        print(json.dumps(result))
