"""A run's held-out scores, record by record. Each evaluation has one line, with the metrics that can rank runs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tunefork._runs.folder import HELD_OUT_SCORES, Run
from tunefork._runs.intervals import Mean


def scores_line(step: int, means: Mapping[str, Mean]) -> dict[str, Any]:
    """A record that no metric scored is still among the `rows`."""
    rows = np.unique(np.concatenate([mean.rows for mean in means.values()]))
    scores = {
        name: {column: values.tolist() for column, values in vars(mean).items()}
        for name, mean in means.items()
        if (name in ("loss", "accuracy", "reward") or name.startswith("metric/")) and np.isfinite(mean.sums).all()
    }
    return {"step": step, "rows": rows.tolist(), "scores": scores}


def held_out_rows(run: Run) -> list[int] | None:
    """None for a run that has not stored them."""
    return next((line["rows"] for line in _lines(run)), None)


def held_out_scores(run: Run, step: int, name: str) -> Mean | None:
    found = next((line["scores"].get(name) for line in _lines(run) if line["step"] == step), None)
    return Mean(**{column: np.array(values) for column, values in found.items()}) if found else None


def _lines(run: Run) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), (run.path / HELD_OUT_SCORES).open("rb") as file:
        for text in file:
            with suppress(ValueError):  # A kill can tear the last line.
                yield json.loads(text)
