"""The command line."""

import os
import sys
from collections.abc import Sequence

from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import parse
from tunefork._core.errors import RunStoppedError, TuneforkError
from tunefork._core.terminal import say, stdout
from tunefork._distributed.launch import is_first_rank

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    stdout.quiet = not is_first_rank()
    try:
        status = parse(sys.argv[1:] if argv is None else argv, COMMANDS, sys.modules["tunefork"].__doc__)()
        sys.stdout.flush()
    except RunStoppedError as stop:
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return status
