"""A sweep's points: their settings from the grid, how each has ended, and which is the best."""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from tunefork._config import LaunchSettings, TrainSettings, flag
from tunefork._config.reading import refuse_unknown
from tunefork._core.errors import RefusedError
from tunefork._objectives.base import Method
from tunefork._runs.folder import Run, holds_run, model_step, selection_metric
from tunefork._runs.held_out import held_out_scores
from tunefork._runs.intervals import versus

Grid = Mapping[str, Iterable[Any]] | Sequence[str] | str

_MAX_POINTS = 256
_LONGEST_VALUE = 40
# In bytes. A file's name may have 255, and a point's log and config add to its name.
_LONGEST_NAME = 240
# Scores on different held-out records could not be compared.
_FIXED = {
    "out",
    "overwrite",
    "dry_run",
    "memory",
    "eval_data",
    "eval_share",
    "eval_metric",
    "eval_max_new_tokens",
    "judge",
    "judge_endpoint",
    "device",
}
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
    whole = "_".join(f"{name}-{text[-_LONGEST_VALUE:]}" for name, text in spelled.items()).encode()
    if len(whole) <= _LONGEST_NAME:
        return whole.decode()
    return f"{whole[: _LONGEST_NAME // 2].decode(errors='ignore')}-{zlib.crc32(whole):08x}"


_DIVERGED_ABOVE = 1.25
_LARGEST_UPDATE = 1e4
_LATEST_SHARE = 0.1


def measure_of(method: Method, point: TrainSettings, axes: Collection[str]) -> str | None:
    """What ranks all points: the first of the method's measures whose scale no axis changes. None for a task metric."""
    if point.eval_metric:
        return None
    for name, scales in method.measures.items():
        if not (changed := scales & {*axes}):
            return name
    raise RefusedError(
        f"{flag(min(changed))} changes what the {name} measures, so the points could not be ranked by it. "
        "Add an --eval-metric, or give one value."
    )


def outcome_of(folder: Path, measure: str | None, failure: str | None) -> dict[str, Any]:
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
        name, before, after = measure or selection_metric(evaluations[step])[0], evaluations[0], evaluations[step]
    else:
        name = measure or "loss"
        before, after = steps[0], {name: _latest_mean(steps, name)}
    score = after.get(name)
    # Overfitting raises only the held-out loss. A rollout's loss says nothing.
    rise = _latest_mean(steps, "loss") > _DIVERGED_ABOVE * (steps[0]["loss"] or 0) and "reward" not in steps[0]
    is_worse = not (after.get("loss") or 0) <= (before["loss"] or 0)
    # Weights that have run away can saturate a layer, and so leave the loss finite.
    has_run_away = not float(info.get("update_norm", 0)) < _LARGEST_UPDATE or steps[-1].get("skipped")
    has_diverged = score is None or not math.isfinite(score) or has_run_away or (rise and is_worse)
    score = score if score is not None and math.isfinite(score) else None
    is_held_out = step in evaluations and info.get("is_held_out", True)
    measured = {"measure": name, "is_held_out": is_held_out, "before": before.get(name), "step": step}
    return {"status": "diverged" if has_diverged else "finished", "score": score, **measured}


def _latest_mean(steps: list[dict[str, Any]], name: str) -> float:
    latest = steps[-math.ceil(_LATEST_SHARE * len(steps)) :]
    return fmean(math.inf if line.get(name) is None else line[name] for line in latest)


def best_of(points: list[dict[str, Any]]) -> str | None:
    finished = [point for point in points if point["status"] == "finished"]
    best = min(finished, key=lambda point: point["score"] * (1 if point["measure"] == "loss" else -1), default=None)
    return best["name"] if best else None


def with_noise(points: list[dict[str, Any]], best: str | None, folder: Path) -> list[dict[str, Any]]:
    """Each other finished point gets `versus`: the best point against it, on the held-out records one by one.

    It is None where either has no scores by record.
    """
    finished = {point["name"]: point for point in points if point["status"] == "finished"}
    scores = {
        name: held_out_scores(Run(folder / name), point["step"], point["measure"]) for name, point in finished.items()
    }

    def compared(name: str) -> dict[str, Any]:
        if not best or name == best or name not in finished:
            return {}
        own, other, is_loss = scores[best], scores[name], finished[best]["measure"] == "loss"
        return {"versus": own and other and versus(own, other, lower_is_better=is_loss, is_unbounded=is_loss)}

    return [point | compared(point["name"]) for point in points]
