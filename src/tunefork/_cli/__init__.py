"""The command line."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence

from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import parse
from tunefork._core.errors import RunStoppedError, TuneforkError, refusing_unusable_paths
from tunefork._core.process import begin_command, skip_teardown
from tunefork._core.streams import discard_output, forgiving
from tunefork._core.terminal import say, stdout
from tunefork._core.user_files import has_imported_foreign_code
from tunefork._distributed.launch import is_first_rank

_INTERRUPTED, _PIPE_CLOSED = 130, 141
_SECONDS_TO_EXIT = 10


def run() -> int:
    """The `tunefork` command, in a process of its own."""
    begin_command()
    status = main()
    # Such code may rely on Python's teardown to flush its files.
    if not has_imported_foreign_code():
        skip_teardown(status)
    return status


@forgiving("stderr")
def main(argv: Sequence[str] | None = None) -> int:
    stdout.quiet = not is_first_rank()
    try:
        with refusing_unusable_paths():
            status = parse(sys.argv[1:] if argv is None else argv, COMMANDS, sys.modules["tunefork"].__doc__)()
        sys.stdout.flush()
    except RunStoppedError as stop:
        if argv is None:
            # All is saved, and Python would wait for ever for the threads of a reward that hangs.
            deadline = threading.Timer(_SECONDS_TO_EXIT, _exit_now, [stop.exit_status])
            deadline.daemon = True
            deadline.start()
        say(str(stop))
        return stop.exit_status
    except TuneforkError as error:
        say(f"error: {error}", style="red")
        return error.exit_status
    except KeyboardInterrupt:
        say("Stopped.")
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has had enough, as in `| head`. Python would complain again as it flushes at exit.
        discard_output(sys.stdout.fileno())
        return _PIPE_CLOSED
    return status


def _exit_now(status: int) -> None:
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
