"""How each data source is read: as the settings say, or as the model's training data was read."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from tunefork._config import DataSettings, TrainSettings
from tunefork._config.rewards import IN_THIS_PROCESS, code_file
from tunefork._config.settings import PER_SOURCE_SETTINGS, REWARD_SETTINGS, RecordSettings, named_functions
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TEXT_TAKES, Takes
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRow, refusal_of
from tunefork._data.schema.columns import FILE_OPTIONS
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Record, sides_of
from tunefork._data.schema.texts import Texts
from tunefork._data.sources import DataSource, objection, open_data_source
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import training_of
from tunefork._objectives.methods import METHODS

_RECORDS_TRIED = 100
_ANSWER_ROLES = ("completion", "chosen", "rejected", "label", "margin")
_METRICS_WITH_ANSWERS = {"number", "exact", "math", "f1", "rouge_l", "chrf", "json"}


def open_sources(settings: RecordSettings, takes: Takes | None, prompt_format: PromptFormat) -> list[DataSource]:
    """The data, and then the held-out data."""
    tools: dict[str, Any] = {"tools" if settings.tools else "default_tools": prompt_format.tools}
    system: dict[str, Any] = {"system": prompt_format.system, "system_role": prompt_format.system_role}
    readings = (replace(each, **system, **tools) for each in _readings(settings, takes))
    return list(map(open_data_source, settings.sources, readings))


def with_trained_defaults(source: DataSource, trained: PromptFormat) -> DataSource:
    """Held-out records get what all the training records share, as they would in a later `eval`."""
    reading = replace(
        source.reading,
        system=trained.system,
        system_role=trained.system_role,
        default_tools=trained.tools,
        template_args=trained.template_args,
    )
    return source if reading == source.reading else open_data_source(source.name, reading)


def check_first_record(source: DataSource, settings: RecordSettings, takes: Takes | None) -> None:
    """The first record shows most mistakes, such as columns that are not recognised, and the kind of all the others."""
    for record in _records(source, takes):
        if not isinstance(record, BadRow):
            if cause := _objection(record, takes):
                raise RefusedError(str(BadRow(record.place, cause)))
            break
        if not settings.skip_bad_rows:
            raise refusal_of(record)
    for warning in source.warnings:
        warn(warning)


def _records(source: DataSource, takes: Takes | None) -> Iterator[Record | Texts | BadRow]:
    return source.texts() if takes in TEXT_TAKES else source.records(as_prompts=takes == "prompts")


def _objection(record: Record | Texts, takes: Takes | None) -> str | None:
    return objection(record, takes) if takes and not isinstance(record, Texts) else None


def inherited_reading(settings: RecordSettings, takes: Takes | None, trained: PromptFormat) -> dict[str, Any]:
    """Values for the settings that were left open, from the model's training. Each serves the files that it fits."""
    training = training_of(settings.model)
    unset = [name for name in PER_SOURCE_SETTINGS if getattr(settings, name) is None]
    readings, given = [], list(_readings(settings, takes))
    for source, own in zip(settings.sources, given, strict=True):
        is_known = training and source in training.settings.sources
        if training and is_known:
            earlier = _candidates(training.settings, training.settings.sources.index(source), takes)
        else:  # An encoding and the file options belong to a file, and do not pass to another.
            earlier = [Reading(_without(FILE_OPTIONS, each.columns), each.prompt_template) for each in trained.layouts]
            # New records may lack the answers, or have pairs in their place.
            earlier += [replace(each, columns=_without(_ANSWER_ROLES, each.columns)) for each in earlier]
        inherited = [replace(own, **{name: getattr(each, name) for name in unset}) for each in earlier]
        plain = [replace(own, encoding=each.encoding) for each in inherited]
        # Columns that are given by position fit any table, so a new file's own header comes first.
        is_positional = any(column.isdecimal() for each in inherited for column in each.asked)
        # So does an embedding model's `text`, which is a document even if the run's queries were in such a column.
        candidates = plain + inherited if (is_positional or takes == "queries") and not is_known else inherited + plain
        has_choice = any(each != own for each in candidates)
        reading = (_first_that_fits(source, candidates, takes) if has_choice else None) or own
        may_wrap = "prompt_template" in unset and not (is_known or reading.prompt_template or reading.texts)
        if may_wrap and trained.around_prompt:
            reading = _wrapping_prompts(source, reading, takes, *trained.around_prompt)
        readings.append(reading)
    found = {
        name: values
        for name in PER_SOURCE_SETTINGS
        if (values := [getattr(each, name) for each in readings]) != [getattr(each, name) for each in given]
    }
    return {name: each[0] if each.count(each[0]) == len(each) else each for name, each in found.items()}


def _without(roles: Collection[str], columns: Mapping[str, str] | None) -> dict[str, str] | None:
    return {role: name for role, name in (columns or {}).items() if role not in roles} or None


def _wrapping_prompts(source: str, reading: Reading, takes: Takes | None, before: str, after: str) -> Reading:
    """Puts a column of bare prompts into the run's prompt template, as `chat` and the exported template do."""
    opened = open_data_source(source, reading)
    records = islice(opened.records(takes == "prompts"), _RECORDS_TRIED)
    first = next((record for record in records if not isinstance(record, BadRow)), None)
    if first is None or not opened.layout or not (column := opened.layout.columns.get("prompt")):
        return reading
    side = sides_of(first)[0][0]
    texts = [each["content"] for each in getattr(side, "messages", ()) if each["role"] == "user"]
    is_bare = len(texts) == 1 and isinstance(texts[0], str) and "input" not in opened.layout.columns
    if not is_bare or (texts[0].startswith(before) and texts[0].endswith(after)):
        return reading
    before, after = (text.replace("{", "{{").replace("}", "}}") for text in (before, after))
    others = {role: name for role, name in (reading.columns or {}).items() if role != "prompt"}
    wrapping = replace(reading, columns=others or None, prompt_template=f"{before}{{{column}}}{after}")
    return _first_that_fits(source, [wrapping], takes) or reading


def _readings(settings: RecordSettings, takes: Takes | None) -> Iterator[Reading]:
    for index, source in enumerate(settings.sources):
        candidates = _candidates(settings, index, takes)
        yield (_first_that_fits(source, candidates, takes) if len(candidates) > 1 else None) or candidates[0]


def _candidates(settings: RecordSettings, index: int, takes: Takes | None) -> list[Reading]:
    """One reading. Held-out data gets several to choose from, if values were given only for each source of --data."""

    def value(name: str, like: int) -> Any:
        given = getattr(settings, name)
        if not isinstance(given, list):
            return given
        return given[-1 if len(settings.sources) == 1 else index if index < len(given) else like]

    scorers = getattr(settings, "reward", None) or getattr(settings, "metric", None) or ()
    common = Reading(
        system=settings.system or None,
        template_args=settings.template_args,
        needs_answer=not _METRICS_WITH_ANSWERS.isdisjoint(scorers),
        # Without a scorer, `predict` writes the columns back, and `preview` does not know who will read them.
        passes_columns_on=_has_functions(settings) or (takes == "prompts" and not (scorers or _trains(settings))),
        split="held_out" if index >= len(settings.data) else "training" if _is_for_training(settings) else "all",
    )
    if takes in TEXT_TAKES:  # `predict` has no use for labels, and needs positives only to find negatives.
        needs_answer = isinstance(settings, DataSettings) or bool(getattr(settings, "hard_negatives", None))
        common = replace(common, texts=takes, needs_answer=needs_answer)
    candidates: list[Reading] = []
    for like in range(len(settings.data)):
        reading = replace(common, **{name: value(name, like) for name in PER_SOURCE_SETTINGS})
        candidates += [] if reading in candidates else [reading]
    return candidates


def _has_functions(settings: RecordSettings) -> bool:
    """Rewards, metrics and tools of the user's own, which are given a record's columns."""
    names = (name for setting, name in named_functions(settings) if setting in (*REWARD_SETTINGS, "tools"))
    return any(name.startswith(IN_THIS_PROCESS) or code_file(name) for name in names)


def _trains(settings: RecordSettings) -> bool:
    """`eval` borrows the training settings that all methods share."""
    return any(isinstance(settings, method.settings) for method in METHODS.values())


def _is_for_training(settings: RecordSettings) -> bool:
    is_preview = isinstance(settings, DataSettings) and not isinstance(settings, TrainSettings)
    return is_preview or _trains(settings)


def _first_that_fits(source: str, readings: Iterable[Reading], takes: Takes | None) -> Reading | None:
    for reading in readings:
        try:
            records = islice(_records(open_data_source(source, reading), takes), _RECORDS_TRIED)
            first = next((record for record in records if not isinstance(record, BadRow)), None)
        except RefusedError:
            continue  # If none fits, the job's own reading gives the refusal.
        if first is not None and not _objection(first, takes):
            return reading
    return None
