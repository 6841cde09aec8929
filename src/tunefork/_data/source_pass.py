"""What a pass over a source does with any kind of record: naming its place, and refusing or skipping a bad one."""

from pathlib import Path

from tunefork._data.account import Account
from tunefork._data.forms import Options
from tunefork._data.problems import BadRow, Place, refusal_of
from tunefork._data.sources import DataSource
from tunefork._data.store import StoreWriter


class SourcePass:
    def __init__(self, source: DataSource, store: StoreWriter, options: Options) -> None:
        self._source, self._store, self._options = source, store, options
        self._file_name = Path(source.name).name
        self.account = Account(form=options.form, max_length=options.max_length, window=options.window)

    def _reject(self, bad: BadRow) -> None:
        if not self._options.skip_bad_rows:
            raise refusal_of(bad)
        self.account.skipped += 1
        self._store.skip(f"{self._where(bad.place)}: {bad.cause}")

    def _where(self, place: Place) -> str:
        """Names the file only in a source of several, so that the account still holds for a renamed one."""
        file = place.path.name
        return str(place) if file == self._file_name else f"{file}, {place}"
