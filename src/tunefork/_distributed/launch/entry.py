"""Calling a job's function in this process, as one of its ranks."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

from tunefork._core import terminal


def call_entry(entry: str, request: dict[str, Any], rank: int = 0) -> Any:
    with ExitStack() as stack:
        if rank:
            stack.enter_context(_silence())
        return resolve_name(entry)(request)


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _silence() -> Iterator[None]:
    """Rank 0 says it all. The silence ends before an error leaves the entry, so that the error is seen."""
    before = terminal.stdout.quiet, terminal.stderr.quiet, logging.root.manager.disable
    terminal.stdout.quiet = terminal.stderr.quiet = True
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), variables_set({"HF_HUB_DISABLE_PROGRESS_BARS": "1"}):
            yield
    finally:
        terminal.stdout.quiet, terminal.stderr.quiet, disabled = before
        logging.disable(disabled)
