"""`sweep`: one run for each point of a grid of settings, and the best of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefork._config import TrainSettings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.terminal import show, write, write_table
from tunefork._job.objects import with_objects_named
from tunefork._runs.folder import REPORT, open_config
from tunefork._runs.intervals import is_beyond_noise
from tunefork._sweep.points import Grid


@with_keywords_of(TrainSettings, is_open=True)
def sweep(method: str, *, grid: Grid, config: FilePath | None = None, **settings: Any) -> dict[str, Any]:
    """Train one run for each point of the `grid`, such as `{"lr": [1e-4, 3e-4]}`, in the folder `out`.

    Takes the method's options as keywords. Returns what sweep.json holds; `["best"]` is the best run's folder's name.
    """
    from tunefork._sweep.folder import run_sweep

    return run_sweep(method, grid, with_objects_named(settings, trains=True), open_config(config))


def main(as_json: bool, **given: Any) -> int:
    """Train one run for each point of a grid of settings, and find the best. It takes the method's own options."""
    return int(not show(sweep(**given), as_json, print_sweep)["best"])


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
        write(f"\nThe best is {best}. {_noise_of(points)}The report is {report}.\n")


def _noise_of(points: Sequence[Mapping[str, Any]]) -> str:
    compared = {point["name"]: point["versus"] for point in points if "versus" in point}
    if close := [name for name, each in compared.items() if each and not is_beyond_noise(each)]:
        return f"Its lead over {', '.join(close)} is within noise, and more held-out records could change the winner. "
    if not all(compared.values()):
        return "Whether its lead is beyond noise is unknown, since a point has no held-out scores by record. "
    return "Its lead over every other point is beyond noise. " * bool(compared)
