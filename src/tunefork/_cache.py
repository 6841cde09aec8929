"""Where tunefork keeps what it can work out again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TUNEFORK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunefork"
