"""`compare`: whether two runs agree."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefork._config.signatures import FilePath
from tunefork._core.terminal import fit_for_stdout, show, stdout

Row = tuple[str, ...]


def compare(a: FilePath, b: FilePath, *, report: FilePath | None = None) -> dict[str, Any]:
    """Judge whether two runs agree. Returns what `--json` prints; `["agree"]` is the verdict.

    With `report`, also draw both runs and the verdict on that HTML page.
    """
    from tunefork._runs.compare import compare_runs

    result = compare_runs(Path(a), Path(b))
    if report is not None:
        from tunefork._runs.report import write_report

        write_report([Path(a), Path(b)], Path(report), comparison=result)
    return result


def main(as_json: bool, a: str, b: str, report: str | None) -> int:
    """Judge whether two runs agree."""
    return int(not show(compare(a, b, report=report), as_json, print_comparison)["agree"])


def print_comparison(result: Mapping[str, Any]) -> None:
    for side, run in result["runs"].items():
        where = f"{run['precision']} on {run['device'].get('type')}"
        _print(f"{side.upper()}: {run['path']} ({run['steps']:,} steps, {where}, {run['status']})")
    _print_table(("Check", "Gap", f"Limit in {result['tolerances']['precision']}", ""), list(_checks(result)))
    _print_table(("Cost", "A", "B", "B / A"), list(_costs(result)))
    _print_table(("Differs", "A", "B", ""), [_setting(setting) for setting in result["settings"]])
    _print("")
    if result["agree"]:
        _print("The runs agree.", "bold green")
        return
    step = result["first_departure"]
    _print("The runs do not agree." + ("" if step is None else f" They first depart at step {step}."), "bold red")
    for reason in result["reasons"]:
        _print(f"  {reason}")


def _checks(result: Mapping[str, Any]) -> Iterator[Row]:
    from tunefork._runs.compare import CURVES

    limits = result["tolerances"]
    for name, label in CURVES.items():
        yield from _widest_gap(result["steps"], name, label, limits[name]["point"])
        if drift := result["drift"][name]:
            yield f"{label} drift", f"{drift['mean_gap']:+.1e}", f"{drift['limit']:.1e}", "mean of all steps"
    yield from _widest_gap(result["evaluations"], "loss", "evaluation loss", limits["loss"]["point"])
    weights = result["weights"] or {}
    if weights.get("gap") is not None:
        scale = "the update" if weights["relative_to"] == "update_norm" else "what the learning rates allow"
        yield "final weights", f"{weights['gap']: .1e}", f"{limits['weights']:.1e}", f"relative to {scale}"
    if weights.get("update_norm_gap") is not None:
        yield "length of the update", f"{weights['update_norm_gap']:+.1e}", f"{limits['update_norm']:.1e}", ""


def _widest_gap(rows: Sequence[Mapping[str, Any]], name: str, label: str, limit: float) -> Iterator[Row]:
    if gaps := {row["step"]: row[name]["gap"] for row in rows if row[name]["gap"] is not None}:
        step = max(gaps, key=lambda step: abs(gaps[step]))
        yield label, f"{gaps[step]:+.1e}", f"{limit:.1e}", f"widest, at step {step}"


def _costs(result: Mapping[str, Any]) -> Iterator[Row]:
    for label, name, unit in (("tokens/s", "tokens_per_second", 1), ("peak memory, MB", "peak_memory_bytes", 1e6)):
        a, b = result[name]["a"], result[name]["b"]
        figures = ["unknown" if figure is None else f"{figure / unit:,.0f}" for figure in (a, b)]
        yield label, *figures, f"{b / a:.2f}" if a and b else ""


def _setting(setting: Mapping[str, Any]) -> Row:
    values = ["unset" if setting[side] is None else str(setting[side]) for side in "ab"]
    return setting["name"], *values, "hardware: may differ" if setting["hardware"] else ""


def _print_table(heading: Row, rows: Sequence[Row]) -> None:
    """Padded by hand, since rich would cut a long path to fit the terminal."""
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    _print("")
    for row in (heading, *rows):
        _print("  ".join(map(str.ljust, row, widths)).rstrip(), "bold" if row is heading else None)


def _print(text: str, style: str | None = None) -> None:
    stdout.print(fit_for_stdout(text), style=style)
