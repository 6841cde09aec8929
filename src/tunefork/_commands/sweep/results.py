"""How each point of a sweep has ended, and which is the best."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from tunefork._core.terminal import write, write_table
from tunefork._runs.folder import REPORT, Run, holds_run, model_step, selection_metric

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


def print_sweep(result: Mapping[str, Any]) -> None:
    points = result["points"]
    measured = next((point for point in points if "measure" in point), None)
    heading = f"{'held-out' if measured['is_held_out'] else 'training'} {measured['measure']}" if measured else "score"
    rows = [["run", heading, "before", "step", "status"]]
    for point in points:
        figures = ("-" if point.get(name) is None else f"{point[name]:.4f}" for name in ("score", "before"))
        status = "best" if point["name"] == result["best"] else point["status"]
        rows.append([point["name"], *figures, str(point.get("step", "-")), status])
    write_table(rows)
    for point in points:
        if point.get("error"):
            write(f"{point['name']}: {point['error']}\n")
    if result["best"]:
        best, report = (Path(result["out"], name) for name in (result["best"], REPORT))
        write(f"\nThe best is {best}. The report is {report}.\n")
