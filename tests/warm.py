"""A stand-in for `python` that starts at once, by forking from a server that has already imported torch and tunefork.

    subprocess.run([warm.python(), "-m", "tunefork", "doctor"], env=...)

The command takes a script, `-c` or `-m`. Its fork has the command's streams, environment and folder, and so its own
variant of the simulator. The command ends as the fork does, and killing the command kills the fork.
Off Linux, and beside a real accelerator, it is the interpreter itself.

Use `sys.executable` to test what is imported, signals, the interpreter's exit, or ranks that must hash strings apart.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

_SERVER_IMPORTS = (
    "bitsandbytes",
    "oracles",
    "table_of_losses",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.profiler._memory_profiler",
    "transformers.models.llama.modeling_llama",
    "tunefork._cli",
    "tunefork._checks.doctor",
    "tunefork._checks.probes.steps",
    "tunefork._distributed.launch.agent",
    "tunefork._job.trainer",
    "tunefork._runs.report",
)
_PROBES = "tunefork._checks.probes.child"
# Names the file in which xdist's controller leaves the command's path.
_SHARED = "WARM_PYTHON_FILE"
_POLL_SECONDS = 0.01
# The server may start in the middle of a test, whose changes to the environment must not reach later ones.
_AT_START = dict(os.environ)
_command = None


def python():
    """The command's path. Unless a server is shared, the first call starts one, which ends when this process does."""
    global _command
    if _command is None:
        _command = (_shared_command() or _start_server()) if sys.platform == "linux" else sys.executable
    return _command


def share_with_workers():
    """Starts one server, in the background, for all the processes that this one goes on to start."""
    import atexit
    from tempfile import TemporaryDirectory
    from threading import Thread

    folder = TemporaryDirectory(prefix="warm-")
    atexit.register(folder.cleanup)
    os.environ[_SHARED] = str(Path(folder.name, "command"))

    def start():
        partial = Path(folder.name, "partial")
        partial.touch()
        try:
            partial.write_text(_start_server())
        finally:  # After a failure the file is empty. Each worker then starts a server, and its test shows the error.
            partial.replace(partial.with_name("command"))

    if sys.platform == "linux":
        Thread(target=start).start()


def _shared_command():
    if _SHARED not in _AT_START:
        return None
    file = Path(_AT_START[_SHARED])
    while file.parent.exists() and not file.exists():
        time.sleep(_POLL_SECONDS)
    return file.read_text()


class WithWarmPython:
    """In place of `sys`, for a module that starts `sys.executable`."""

    def __getattr__(self, name):
        return python() if name == "executable" else getattr(sys, name)


def _start_server():
    import atexit
    import shlex
    import subprocess
    from tempfile import TemporaryDirectory

    # Not under pytest's folder: a socket's path must be short.
    folder = TemporaryDirectory(prefix="warm-")
    address, command = Path(folder.name, "socket"), Path(folder.name, "python")
    command.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, str(address)])} "$@"\n')
    command.chmod(0o700)
    environment = {name: value for name, value in _AT_START.items() if not name.startswith("TORCH_SIM")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    script = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import warm; warm.serve({str(address)!r})"
    server = subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    said = []
    for line in server.stdout:
        if line == "ready\n":
            return str(command)
        if line == "cannot fork\n":
            return sys.executable
        said.append(line)
    raise RuntimeError(f"The server of warm interpreters did not start:\n{''.join(said)}")


def serve(address):
    import gc
    from importlib import import_module

    global _command
    _command = str(Path(address).with_name("python"))
    gc.disable()
    # Importing a library may wake a real accelerator's driver, which does not survive a fork.
    if import_module("torch").accelerator.is_available():
        print("cannot fork", flush=True)
        return
    for name in _SERVER_IMPORTS:
        import_module(name)
    # Each fork would read all the source again for these.
    import_module("tunefork._checks.cache")._digest_of_source()
    import_module("tunefork._data.cache")._code_version()
    import_module("shortcuts").take_shortcuts()
    gc.enable()
    listener, forks = socket.create_server(address, family=socket.AF_UNIX), {}
    print("ready", flush=True)
    while True:
        ready, _, _ = select.select([sys.stdin, listener, *forks], [], [], _POLL_SECONDS if forks else None)
        # Stdin, like a command that has made its request, is ready only once its other end has closed.
        for connection, pid in list(forks.items()):
            is_unwanted = connection in ready or sys.stdin in ready
            if is_unwanted:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if is_unwanted else os.WNOHANG)
            if ended:
                _answer(connection, os.waitstatus_to_exitcode(status))
                del forks[connection]
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            connection, _ = listener.accept()
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            with connection.makefile() as lines:
                request = lines.readline()
            if not request.endswith("\n"):  # The command was killed while it asked.
                connection.close()
            elif pid := os.fork():
                forks[connection] = pid
            else:
                for inherited in (listener, connection, *forks):
                    inherited.close()
                _be_the_command(streams, **json.loads(request))
            for stream in streams:
                os.close(stream)


def _answer(connection, status):
    with connection, suppress(ConnectionError):  # A command that was killed needs no answer.
        connection.sendall(str(status).encode())


def _be_the_command(streams, arguments, environment, folder, parent):
    status = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        os.getppid = lambda: parent  # A rank ends when its parent is not the launcher.
        sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        _start_afresh()
        if "TORCH_SIM" in environment or _PROBES in arguments:
            sys.modules["shortcuts"].multiply_halves_in_fp32()
        _run(*dropwhile({"-P", "-u"}.__contains__, arguments))
        status = 0
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:  # noqa: BLE001 - reported as the interpreter would
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _start_afresh():
    import numpy as np
    import torch

    # Forks that drew the same numbers would hide a rank that forgets its seed.
    np.random.seed()
    torch.seed()
    if "TORCH_SIM" in os.environ:
        import torch_sim

        torch_sim.autoload()


def _run(first, *rest):
    import runpy

    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, str(Path(first).parent))
        runpy.run_path(first, run_name="__main__")


def _ask(address, *arguments):
    request = {"arguments": arguments, "environment": dict(os.environ), "folder": str(Path.cwd())}
    request["parent"] = os.getppid()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(f"{json.dumps(request)}\n".encode())
        status = int(connection.recv(8))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    _ask(*sys.argv[1:])
