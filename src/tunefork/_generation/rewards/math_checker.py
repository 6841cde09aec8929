"""Asking math-verify whether two answers are the same, within a time limit."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.terminal import warn
from tunefork._generation.rewards import math_process

SECONDS = 5.0


def refuse_without_library() -> None:
    if not find_spec("math_verify"):
        raise RefusedError("The reward math needs the math-verify library: pip install 'tunefork[math]'")


@cache
def is_readable(answer: str) -> bool:
    """Whether math-verify finds mathematics in a record's answer, in time. Most answers are plain numbers."""
    return bool(re.fullmatch(r"-?[0-9]{1,99}(?:\.[0-9]{1,99})?", answer) or _checker(os.getpid())(answer, answer))


def same_mathematics(answer: str, completion: str) -> bool:
    verdict = _checker(os.getpid())(answer, completion)
    if verdict is None:
        warn(f"math gives 0 to {completion[-80:]!r}, which it could not judge within {SECONDS:g} s.")
    return bool(verdict)


@cache
def _checker(process_id: int) -> "_Checker":
    """A fork must not share its parent's pipes."""
    checker = _Checker()
    atexit.register(checker.close)
    return checker


class _Checker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def __call__(self, answer: str, completion: str) -> bool | None:
        """None if the time ran out."""
        with self._lock:
            line = ""
            try:
                line = self._ask(json.dumps([answer, completion]))
            finally:
                if not line:  # Also after Ctrl-C, or its late reply would answer the next question.
                    self.close()
        return json.loads(line) if line else None

    def _ask(self, question: str) -> str:
        is_new = self._process is None or self._process.poll() is not None
        if is_new:
            self.close()
            command, pipe = [sys.executable, "-P", math_process.__file__, str(SECONDS)], subprocess.PIPE
            # In a session of its own, so that the terminal's Ctrl-C does not turn into a score of 0.
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert self._process
        assert self._process.stdin
        assert self._process.stdout
        if is_new and self._process.stdout.readline() != "ready\n":
            raise PreparationError("math-verify does not start. Install it again: pip install 'tunefork[math]'.")
        print(question, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()
