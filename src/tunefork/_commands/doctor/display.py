"""The doctor's report, for people."""

from collections import Counter, defaultdict
from typing import Any

from rich.table import Table
from rich.text import Text

from tunefork._commands.doctor.catalogue import PRECISIONS
from tunefork._core.terminal import printable, stdout

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}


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
    table = Table("probe", *PRECISIONS, box=None, pad_edge=False)
    for name, cells in rows.items():
        table.add_row(name, *(cells.get(precision, "") for precision in PRECISIONS))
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
