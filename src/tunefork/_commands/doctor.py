"""`doctor`: a device's arithmetic against the CPU's."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any, get_args

from pydantic import Field
from rich.table import Table
from rich.text import Text

from tunefork._config import LaunchSettings
from tunefork._config.reading import read_settings
from tunefork._config.settings import PrecisionName
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._config.types import ModelName
from tunefork._core.terminal import printable, show, stdout
from tunefork._objectives.methods import training_options
from tunefork._runs.folder import open_config

_PRECISIONS = get_args(PrecisionName)
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


class DoctorSettings(LaunchSettings):
    """Checks"""

    device: str = "auto"
    """The device to test, as for training."""
    model: ModelName | None = None
    """Use this model's widths and vocabulary. Only its config is read."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    time_limit: float | None = Field(None, gt=0)
    """Seconds after which a probe counts as hung."""
    compile: bool = False
    """Also try the kernels that must be compiled, which takes minutes."""


@with_keywords_of(DoctorSettings)
def doctor(*, config: FilePath | None = None, **settings: Any) -> dict[str, Any]:
    """Test a device against the CPU. Returns what `--json` prints; `["ok"]` is the verdict."""
    parsed = read_settings(DoctorSettings, settings, open_config(config), training_options())

    from tunefork._checks.doctor import launch_collectives, run_doctor

    has_ranks = parsed.nproc or parsed.devices or parsed.nodes > 1
    collectives = partial(launch_collectives, parsed, parsed.device, parsed.time_limit) if has_ranks else None
    return run_doctor(
        parsed.device, parsed.model, parsed.trust_remote_code, parsed.time_limit, collectives, parsed.compile
    )


def main(as_json: bool, **given: Any) -> int:
    """Test a device's arithmetic against the CPU's."""
    return int(not show(doctor(**given), as_json, print_report)["ok"])


def print_report(report: dict[str, Any]) -> None:
    device, probes = report["device"], report["probes"]
    driver = f", {report['driver']}" if report["driver"] else ""
    _print(f"{device['name']} ({device['type']}){driver}")
    _print(", ".join(f"{library} {version}" for library, version in report["versions"].items()))
    if report["model"]:
        _print(f"{report['model']}: " + ", ".join(f"{name} {size}" for name, size in report["widths"].items() if size))
    for name, capability in report["capabilities"].items():
        if not capability["available"]:
            _print(f"no {name}: {capability['reason']}")
    stdout.print("", _table(probes), "", sep="\n")

    if report["kernels"]:
        stdout.print(_kernel_table(report["kernels"]), "", sep="\n")
    skips = Counter(probe["detail"] for probe in probes if probe["status"] == "skipped")
    for reason, count in skips.items():
        _print(f"{count} skipped: {reason}")
    failures = [probe for probe in probes if probe["status"] == "failed"]
    for probe in failures:
        _print(f"failed: {_describe(probe)}")
    for advice in report["unusable"]:
        _print(advice, "yellow")
    counts = Counter(probe["status"] for probe in probes)
    _print(", ".join(f"{counts[status]} {status}" for status in _STYLES) + f" in {report['seconds']:.0f} s.")
    if failures:
        if failures[0]["advice"]:
            _print(f"{failures[0]['advice']}.", "yellow")
        _print(f"First to disagree: {_describe(failures[0])}.", _STYLES["failed"])
    elif report["verdict"] == "inconclusive":
        _print("Inconclusive: there is too little memory to run the probes. Free some, and run this again.", "yellow")
    else:
        _print("Every probe that ran agrees with the CPU.", _STYLES["passed"])


def _table(probes: list[dict[str, Any]]) -> Table:
    rows: dict[str, dict[str, Text]] = defaultdict(dict)
    for probe in probes:
        gap = "" if probe["gap"] is None or probe["status"] == "skipped" else f" {probe['gap']:.0e}"
        rows[probe["name"]][probe["precision"]] = Text(probe["status"] + gap, _STYLES[probe["status"]])
    table = Table("probe", *_PRECISIONS, box=None, pad_edge=False)
    for name, cells in rows.items():
        table.add_row(name, *(cells.get(precision, "") for precision in _PRECISIONS))
    return table


def _kernel_table(kernels: dict[str, Any]) -> Table:
    table = Table("operator", "kernel", f"in {kernels['precision']}", box=None, pad_edge=False)
    for operator, own in kernels["operators"].items():
        for each in own["candidates"]:
            outcome = Text(printable(f"out: {each['reason']}"), "dim")
            if each["seconds"]:
                is_fastest = each["name"] == own["fastest"]
                words = f"{each['seconds'] * 1e3:.3g} ms, gap {each['gap']:.0e}{', chosen' * is_fastest}"
                outcome = Text(words, "green" if is_fastest else "")
            table.add_row(operator, each["name"], outcome)
    return table


def _describe(probe: dict[str, Any]) -> str:
    return f"{probe['name']} in {probe['precision']}: {probe['detail']}"


def _print(line: str, style: str | None = None) -> None:
    stdout.print(printable(line), style=style)
