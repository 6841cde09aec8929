"""A sweep's points: their settings from the grid, how each has ended, and which is the best."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from tunefork._config import LaunchSettings, TrainSettings, flag
from tunefork._config.reading import refuse_unknown
from tunefork._core.errors import RefusedError
from tunefork._runs.folder import Run, holds_run, model_step, selection_metric

Grid = Mapping[str, Iterable[Any]] | Sequence[str] | str

_MAX_POINTS = 256
_LONGEST_VALUE = 40
# Scores on different held-out records could not be compared.
_FIXED = {"out", "overwrite", "dry_run", "memory", "eval_data", "eval_share", "eval_metric", "device"}
_FIXED |= LaunchSettings.model_fields.keys()


def read_grid(grid: Grid, kind: type[TrainSettings]) -> dict[str, list[Any]]:
    """A mapping, or words such as lr=1e-4,3e-4."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(grid, Mapping):
        pairs = grid.items()
    else:
        pairs = (word.partition("=")[::2] for word in (grid.split() if isinstance(grid, str) else grid))
    axes: dict[str, list[Any]] = {}
    for key, given in pairs:
        name = key.strip().lstrip("-").replace("-", "_")
        refuse_unknown(kind.model_fields, {name: given}, " in --grid")
        if isinstance(given, str):
            given = [value.strip() for value in given.split(",") if value.strip()]
        values = list(given) if isinstance(given, Iterable) else [given]
        if name in _FIXED:
            raise RefusedError(f"{flag(name)} must be the same for every point. Give it outside --grid.")
        if name in axes or not values:
            raise RefusedError(f"--grid must give {name} once, with its values, as in lr=1e-4,3e-4.")
        axes[name] = values
    if not axes or math.prod(map(len, axes.values())) > _MAX_POINTS:
        raise RefusedError(f"--grid takes 1 to {_MAX_POINTS} points, as in --grid lr=1e-4,3e-4 rank=8,16.")
    return axes


def points_of(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def folder_name(values: Mapping[str, Any]) -> str:
    """From checked values, so that 1e-4 and 0.0001 are one point."""
    spelled = {name: re.sub(r"[^\w.+-]+", "-", str(value)).strip("-") for name, value in values.items()}
    return "_".join(f"{name}-{text[-_LONGEST_VALUE:]}" for name, text in spelled.items())


_DIVERGED_ABOVE = 1.25
_LARGEST_UPDATE = 1e4
_LATEST_SHARE = 0.1
# These change what a preference loss measures.
_SCALES_OF_LOSS = {"beta", "loss", "label_smoothing", "sft_weight", "centering", "good_weight", "bad_weight"}


def outcome_of(folder: Path, varied: Mapping[str, Any], failure: str | None) -> dict[str, Any]:
    """`status` is waiting, stopped, failed, diverged or finished. Only a finished point has a `score`."""
    run = Run(folder)
    info = run.info if holds_run(folder) else {"status": "failed" if failure else "waiting"}
    if info["status"] != "finished":
        error = info.get("error") if info["status"] == "failed" and not failure else failure
        status = "failed" if error else "stopped" if holds_run(folder) else "waiting"
        return {"status": "diverged" if "not finite" in (error or "") else status, "error": error}
    step, lines = model_step(run), run.metrics
    steps = [line for line in lines if line["split"] == "train"]
    evaluations = {line["step"]: line for line in lines if line["split"] == "eval"}
    if step in evaluations:
        name, before, after = selection_metric(evaluations[step])[0], evaluations[0], evaluations[step]
        if name == "loss" and "reward" in after:
            name = "reward"
        elif name == "loss" and "accuracy" in after and varied.keys() & _SCALES_OF_LOSS:
            name = "accuracy"
    else:
        name = "reward" if "reward" in lines[0] else "loss"
        before, after = steps[0], {name: _latest_mean(steps, name)}
    score = after.get(name)
    # Overfitting raises only the held-out loss. A rollout's loss says nothing.
    rise = _latest_mean(steps, "loss") > _DIVERGED_ABOVE * (steps[0]["loss"] or 0) and "reward" not in steps[0]
    is_worse = not (after.get("loss") or 0) <= (before["loss"] or 0)
    # Weights that have run away can saturate a layer, and so leave the loss finite.
    has_run_away = not float(info.get("update_norm", 0)) < _LARGEST_UPDATE or steps[-1].get("skipped")
    has_diverged = score is None or not math.isfinite(score) or has_run_away or (rise and is_worse)
    score = score if score is not None and math.isfinite(score) else None
    measured = {"measure": name, "is_held_out": step in evaluations, "before": before.get(name), "step": step}
    return {"status": "diverged" if has_diverged else "finished", "score": score, **measured}


def _latest_mean(steps: list[dict[str, Any]], name: str) -> float:
    latest = steps[-math.ceil(_LATEST_SHARE * len(steps)) :]
    return fmean(math.inf if line.get(name) is None else line[name] for line in latest)


def best_of(points: list[dict[str, Any]]) -> str | None:
    finished = [point for point in points if point["status"] == "finished"]
    best = min(finished, key=lambda point: point["score"] * (1 if point["measure"] == "loss" else -1), default=None)
    return best["name"] if best else None
