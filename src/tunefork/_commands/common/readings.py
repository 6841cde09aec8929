"""How each source is read: as the settings say, or as the run that made the model read its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from tunefork._commands.common.origin import training_of
from tunefork._config import flag
from tunefork._config.settings import PER_SOURCE_SETTINGS, RecordSettings, ToolSettings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Takes
from tunefork._core.terminal import say, warn
from tunefork._data.problems import BadRow
from tunefork._data.reading import Reading
from tunefork._data.sources import DataSource, open_data_source
from tunefork._data.suitability import objection

S = TypeVar("S", bound=RecordSettings)

_RECORDS_TRIED = 100


def open_sources(
    settings: RecordSettings, takes: Takes | None, tools: list[dict[str, Any]] | None = None
) -> list[DataSource]:
    """The data, and then the held-out data. `tools` are the schemas of --tools."""
    readings = (replace(reading, tools=tools) for reading in _readings(settings, takes))
    return list(map(open_data_source, settings.sources, readings))


def inherit_reading(settings: S, takes: Takes | None) -> S:
    """Fills in what is left open from the run that made the model. Its way of reading serves the files that it fits."""
    if not (training := training_of(settings.model)):
        return settings
    trained = training.settings
    note_absent_tools(settings, trained)
    found = {name: getattr(trained, name) for name in ("system", "template_args") if getattr(settings, name) is None}
    if open_names := [
        name for name in PER_SOURCE_SETTINGS if getattr(trained, name) and getattr(settings, name) is None
    ]:
        readings = [
            _first_that_fits(source, _inherited(source, own, trained, open_names), takes) or own
            for source, own in zip(settings.sources, _readings(settings, takes), strict=True)
        ]
        for name in open_names:
            values = [getattr(reading, name) for reading in readings]
            found[name] = values[0] if values.count(values[0]) == len(values) else values
    if found := {name: value for name, value in found.items() if value}:
        say(f"As in the run that made the model: {', '.join(map(flag, found))}.")
    return settings.model_copy(update=found)


def note_absent_tools(settings: ToolSettings, trained: ToolSettings) -> None:
    """They are not inherited, since a run's folder must not make its reader run code."""
    if trained.tools and not settings.tools:
        warn(f"The model was trained with tools. For its prompts to list them, add --tools {' '.join(trained.tools)}")


def _readings(settings: RecordSettings, takes: Takes | None) -> Iterator[Reading]:
    for index, source in enumerate(settings.sources):
        candidates = _candidates(settings, index)
        yield (_first_that_fits(source, candidates, takes) if len(candidates) > 1 else None) or candidates[0]


def _candidates(settings: RecordSettings, index: int) -> list[Reading]:
    """One, unless this is held-out data and values were given only for each source of --data."""

    def value(name: str, like: int) -> Any:
        given = getattr(settings, name)
        if not isinstance(given, list):
            return given
        return given[-1 if len(settings.sources) == 1 else index if index < len(given) else like]

    common = Reading(
        system=settings.system,
        template_args=settings.template_args,
        needs_answer=not {"number", "exact", "math"}.isdisjoint(getattr(settings, "reward", None) or ()),
        is_legacy=getattr(settings, "data_rules", 2) == 1,
    )
    candidates: list[Reading] = []
    for like in range(len(settings.data)):
        reading = replace(common, **{name: value(name, like) for name in PER_SOURCE_SETTINGS})
        candidates += [] if reading in candidates else [reading]
    return candidates


def _inherited(source: str, own: Reading, trained: RecordSettings, names: list[str]) -> Iterator[Reading]:
    """In the order in which to try them."""
    is_new = source not in trained.sources
    indices = range(len(trained.sources)) if is_new else [trained.sources.index(source)]
    earlier = [each for index in indices for each in _candidates(trained, index)]
    readings = [replace(own, **{name: getattr(each, name) for name in names}) for each in earlier]
    without_columns = [replace(own, encoding=each.encoding) for each in readings]
    # Positions fit any table, so its own header comes first.
    is_positional = any(column.isdecimal() for each in readings for column in each.asked)
    for reading in without_columns + readings if is_new and is_positional else readings + without_columns:
        # Any bytes pass for cp1252, and few but UTF-8 pass for that.
        if is_new and reading.encoding != own.encoding and _can_be_read(source, replace(reading, encoding=None)):
            reading = replace(reading, encoding=None)
        yield reading


def _can_be_read(source: str, reading: Reading) -> bool:
    try:
        return sum(1 for _ in open_data_source(source, reading).records(as_prompts=True)) > 0
    except RefusedError:
        return False


def _first_that_fits(source: str, readings: Iterable[Reading], takes: Takes | None) -> Reading | None:
    for reading in readings:
        try:
            records = islice(open_data_source(source, reading).records(takes == "prompts"), _RECORDS_TRIED)
            first = next((record for record in records if not isinstance(record, BadRow)), None)
        except RefusedError:
            continue  # If none fits, the job's own reading gives the refusal.
        if first is not None and not (takes and objection(first, takes)):
            return reading
    return None
