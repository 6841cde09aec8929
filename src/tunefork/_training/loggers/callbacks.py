"""The user's functions that follow a run's metrics, and may end it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tunefork._config.functions import describe_failure, open_function
from tunefork._core.errors import PreparationError
from tunefork._distributed.ranks import Ranks
from tunefork._runs.writer import as_json_line


class Callbacks:
    """They run on rank 0. What they ask for waits for the end of the batch, where a run can save."""

    def __init__(self, names: Sequence[str], ranks: Ranks) -> None:
        self._functions = [(name, open_function(name, "callbacks")) for name in names]
        self._ranks = ranks
        self._failure: str | None = None
        self._asks_to_end = False

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        for name, function in self._functions if self._ranks.is_first and not self._failure else ():
            try:
                answer = function(json.loads(as_json_line(metrics)))
            except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code may raise anything)
                self._failure = describe_failure("callback", name, error)
                return
            self._asks_to_end |= isinstance(answer, str) and answer == "stop"

    def end_the_run(self) -> bool:
        """Whether one has asked to. Every rank calls this, and raises if one has failed."""
        if not self._functions:
            return False
        failure, asks_to_end = self._ranks.broadcast_object((self._failure, self._asks_to_end))
        if failure:
            raise PreparationError(failure)
        return asks_to_end
