"""Answers that took time or money, kept in the cache so that a stopped or repeated command need not ask again."""

import json
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from tunefork._core.files import cache_folder, json_digest, private_folder
from tunefork._core.terminal import warn

_ABANDONED_SECONDS = 14 * 24 * 3600


class KeptAnswers:
    """JSON values by key, in one SQLite file. A cache that cannot be used costs only the asking again."""

    def __init__(self, kind: str, identity: object) -> None:
        """`identity` is all that the answers depend on beside their keys."""
        self.path = cache_folder() / kind / f"{json_digest(identity)[:32]}.sqlite"
        self._has_warned = False

    def get(self, keys: Sequence[str]) -> dict[str, Any]:
        found = {}

        def read(database: sqlite3.Connection) -> None:
            for key in keys:
                if row := database.execute("SELECT value FROM answers WHERE key = ?", [key]).fetchone():
                    found[key] = json.loads(row[0])

        self._use(read)
        return found

    def put(self, answers: Mapping[str, Any]) -> None:
        rows = [(key, json.dumps(value, default=str)) for key, value in answers.items()]
        self._use(lambda database: database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", rows))

    def answers(self, keys: Sequence[str], ask: Callable[[list[int]], Sequence[Any]]) -> list[Any]:
        """One for each key. `ask` gets the indices of the keys that have none yet, each key once."""
        found = self.get(keys)
        if new := {key: index for index, key in enumerate(keys) if key not in found}:
            asked = dict(zip(new, ask(list(new.values())), strict=True))
            self.put(asked)
            found |= asked
        return [found[key] for key in keys]

    def forget(self) -> None:
        """Also those of the same kind that a command left behind long ago."""
        with suppress(OSError):
            for path in self.path.parent.glob("*.sqlite"):
                if path == self.path or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def _use(self, work: Callable[[sqlite3.Connection], object]) -> None:
        try:
            private_folder(self.path.parent)
            with closing(sqlite3.connect(self.path, timeout=30)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, value TEXT)")
                work(database)
        except (OSError, sqlite3.Error) as error:
            if not self._has_warned:
                warn(f"Cannot use {self.path} ({error}), so nothing is kept for a later command.")
            self._has_warned = True
