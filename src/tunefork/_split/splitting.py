"""Writing a split: the two sides, what was dropped, and the answers that conflict."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import recover_from_kill, sole_writer
from tunefork._core.phases import phase
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRecordError, BadRow
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import DataSource, open_data_source
from tunefork._runs.outputs import OutputFolder
from tunefork._split.drawing import draw_test
from tunefork._split.rows import fitting_reading, lines_in, rows_and_records, wording_in
from tunefork._split.settings import SplitSettings
from tunefork._split.survey import Survey

TRAIN, TEST = "train.jsonl", "test.jsonl"
# They hold JSON Lines too, under names that `--data FOLDER` does not read as data.
DROPPED, CONFLICTS = "dropped.log", "conflicts.log"


def write_split(settings: SplitSettings) -> dict[str, Any]:
    given = Reading(**settings.model_dump(include={"columns", "prompt_template", "encoding"}))
    reading, as_prompts = fitting_reading(settings.data[0], given)
    sources, out = [open_data_source(name, reading) for name in settings.data], settings.out.resolve()
    with _writing(out, sources, settings.overwrite) as folder:
        with _open(kept := folder / "kept") as rows, _open(folder / DROPPED) as log:
            survey = Survey(sources, as_prompts, settings.skip_bad_rows, out, rows, log)
        for warning in (warning for source in sources for warning in source.warnings):
            warn(warning)
        if not len(survey):
            raise RefusedError("Every row is a bad one. Leave out --skip-bad-rows to see why.")
        groups, (names, labels), conflicts = survey.groups(), survey.labels(), survey.conflicts()
        is_test = draw_test(groups, labels, settings.test_share, settings.seed)
        _write_sides(kept, is_test, reading.encoding)
        _write_conflicts(kept, survey, conflicts)
        kept.unlink()
        if not survey.is_uniform:
            for name, mask in ((TRAIN, ~is_test), (TEST, is_test)):
                _check(open_data_source(str(folder / name), reading), as_prompts, survey, np.flatnonzero(mask))

    sizes = np.bincount(groups)
    totals, held = (np.bincount(each, minlength=len(names)).tolist() for each in (labels, labels[is_test]))
    return {
        "out": str(settings.out),
        "rows": survey.read,
        "train": int((~is_test).sum()),
        "test": int(is_test.sum()),
        "dropped": {"duplicates": survey.duplicates, "bad_rows": survey.bad},
        "groups": {
            "count": int((sizes > 1).sum()),
            "records": int(sizes[sizes > 1].sum()),
            "largest": int(sizes.max()),
        },
        "conflicts": len(conflicts),
        "labels": {name: {"train": totals[at] - held[at], "test": held[at]} for at, name in enumerate(names)},
    }


@contextmanager
def _writing(out: Path, sources: Sequence[DataSource], overwrite: bool) -> Iterator[Path]:
    """An empty folder beside `out`, which takes its place if the block ends well."""
    for source in sources:
        if Path(source.name).is_dir() and out.is_relative_to(Path(source.name).resolve()):
            raise RefusedError(
                f"{out} lies in {source.name}, which would then hold each record twice. Choose another --out."
            )
    inputs = [path for source in sources for path in source.paths]
    try:
        with sole_writer(out):
            recover_from_kill(out)
            (output := OutputFolder(out, "split")).refuse_unfit([*inputs, Path.cwd()], overwrite)
            with output.writing_whole(made_from=()) as folder:
                yield folder
    except OSError as error:
        raise RunFailedError(f"Cannot write the split to {out}: {first_line(error)}") from None


def _open(path: Path, encoding: str | None = None) -> TextIO:
    # A file's name can hold surrogates, which this spells as JSON does.
    return path.open("w", encoding=encoding or "utf-8", errors="backslashreplace", newline="\n")


def _write_sides(kept: Path, is_test: NDArray[np.bool_], encoding: str | None) -> None:
    with _open(kept.with_name(TRAIN), encoding) as train, _open(kept.with_name(TEST), encoding) as test:
        for line, is_held in zip(lines_in(kept), is_test.tolist(), strict=True):
            (test if is_held else train).write(line)


def _write_conflicts(kept: Path, survey: Survey, conflicts: list[list[int]]) -> None:
    wanted = {index for each in conflicts for index in each}
    rows = {index: line.rstrip("\n") for index, line in enumerate(lines_in(kept)) if index in wanted} if wanted else {}
    with _open(kept.with_name(CONFLICTS)) as file:
        for each in conflicts:
            places = json.dumps(list(map(survey.place, each)), ensure_ascii=False)
            file.write(f'{{"places": {places}, "rows": [{", ".join(rows[index] for index in each)}]}}\n')


@phase("checking what was written")
def _check(written: DataSource, as_prompts: bool, survey: Survey, indices: NDArray[np.intp]) -> None:
    """A file's first row decides how the others are read, and its folder where their images are."""
    records = (record for _, record in rows_and_records(written, as_prompts))
    for index in indices.tolist():
        try:
            if isinstance(record := next(records), BadRow):
                raise BadRecordError(record.cause)
            if wording_in(record).keys() != survey.facts["keys"][index].item():
                raise BadRecordError("its text or its images would change.")
        except (BadRecordError, RefusedError) as error:
            raise RefusedError(
                f"{survey.place(index)} would not be read the same from {written.paths[0].name}: {error} "
                "Split files with different columns one at a time, and give images by their absolute paths."
            ) from None
