"""The file of `predict --keep`. A record may give no line or several, so a log says which lines each one gave.

The log follows the job's description in the hidden file. It is written first, so a line that it lacks is not ours.
"""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from tunefork._core.terminal import say, warn
from tunefork._data.account import CauseCount, counted
from tunefork._evaluation.keeping import CAUSES, Keeper
from tunefork._evaluation.prediction_file import Predictions, digest_of, encoded
from tunefork._evaluation.prompt_rows import Answer

_PLACES_SHOWN = 5


class KeptRecords(Predictions):
    def __init__(self, path: Path, keeper: Keeper) -> None:
        super().__init__(path)
        self._keeper = keeper
        self._digests: set[str] = set()
        self._dropped: Counter[str] = Counter()
        self._fruitless: defaultdict[str, CauseCount] = defaultdict(CauseCount)
        self._scored_zero = 0

    def summary(self) -> dict[str, Any]:
        nothing = {cause: found.count for cause, found in self._fruitless.items()}
        own = {"kept": len(self._digests), "gave_nothing": nothing, "dropped_replies": dict(self._dropped)}
        return super().summary() | own

    def report(self) -> None:
        givers = self.count - sum(found.count for found in self._fruitless.values())
        say(f"Kept {counted(len(self._digests))}, from {givers:,} of the {counted(self.count, 'prompt')}.")
        if self._dropped:
            say(f"Replies left out: {', '.join(f'{n:,} ({CAUSES[cause]})' for cause, n in self._dropped.items())}.")
        for cause, found in self._fruitless.items():
            warn(f"{counted(found.count, 'prompt')} gave nothing ({CAUSES[cause]}): {found}.")
        if self._scored_zero:
            warn(f"For {counted(self._scored_zero, 'prompt')}, the best reply scored 0. --min-score leaves those out.")

    def _write(self, answers: Iterable[Answer]) -> None:
        entries: list[bytes] = []
        lines: list[bytes] = []
        for answer in answers:
            kept = self._keeper(answer)
            own = {digest_of(line): line for line in map(encoded, kept.records)}
            # Two records may have the same prompt.
            new = {digest: line for digest, line in own.items() if digest not in self._digests}
            causes = kept.causes + ["duplicate"] * (len(kept.records) - len(new))
            replies = [{k: v for k, v in each.keys.items() if k in ("cut_off", "scores")} for each in answer.samples]
            entry = {"lines": list(new), "causes": causes, "replies": replies, "place": answer.row.place}
            entry |= {"scored_zero": kept.scored_zero and bool(new)}
            self._count_entry(entry)
            entries.append(encoded(entry))
            lines += new.values()
        for path, texts in ((self._written.record_path, entries), (self._written.path, lines)):
            with path.open("ab") as file:
                file.writelines(texts)

    def _has_begun(self) -> bool:
        """The first records may all have given nothing."""
        return self._written.path.exists() and bool(self._written.record)

    def _take_whole_lines(self, _columns: Iterator[Mapping[str, Any]]) -> None:
        with self._written.record_path.open("rb") as log, self._written.path.open("rb") as file:
            log_size, size = len(log.readline()), 0
            for text in log:
                if not text.endswith(b"\n"):
                    break
                try:
                    entry = json.loads(text)
                except ValueError:
                    raise self._refusal(f"has a damaged log, {self._written.record_path.name}") from None
                lines = [line for line in islice(file, len(entry["lines"])) if line.endswith(b"\n")]
                if list(map(digest_of, lines)) != entry["lines"][: len(lines)]:
                    raise self._changed()
                if len(lines) < len(entry["lines"]):  # A kill came before they were whole.
                    break
                self._count_entry(entry)
                log_size, size = log_size + len(text), size + sum(map(len, lines))
            if file.read(1):
                raise self._changed()
        os.truncate(self._written.path, size)
        os.truncate(self._written.record_path, log_size)

    def _changed(self) -> Exception:
        return self._refusal(f"has been changed after its first {counted(len(self._digests), 'line')}")

    def _count_entry(self, entry: Mapping[str, Any]) -> None:
        self._count(entry["replies"], is_answered=any(entry["replies"]))
        self._digests.update(entry["lines"])
        self._dropped.update(cause for cause in entry["causes"] if cause != "tied")
        self._scored_zero += entry["scored_zero"]
        if not entry["lines"]:
            found = self._fruitless[max(entry["causes"], key=list(CAUSES).index)]
            found.count += 1
            found.first_places += [entry["place"]] * (found.count <= _PLACES_SHOWN)
