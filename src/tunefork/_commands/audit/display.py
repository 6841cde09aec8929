"""An audit as a person reads it."""

from collections.abc import Mapping
from typing import Any

from tunefork._core.terminal import fit_for_stdout, stdout


def print_audit(report: Mapping[str, Any]) -> None:
    for finding in report["findings"]:
        _print(f"{_place(finding)}:{finding['line']}:{finding['column']}: {finding['code']} ({finding['vendor']})")
        _print(f"    portable: {finding['portable']}", "dim")
    for entry in report["unreadable"]:
        _print(f"{_place(entry)}: not audited: {entry['cause']}", "yellow")
    summary = f"{_counted(len(report['findings']), 'finding')} in {_counted(report['files'], 'file')}"
    if report["marked"]:
        summary += f"; {report['marked']:,} marked as meant"
    if report["unreadable"]:
        summary += f"; {len(report['unreadable']):,} unreadable"
    _print(f"{summary}.", "bold")


def _place(entry: Mapping[str, Any]) -> str:
    return entry["file"] if entry["cell"] is None else f"{entry['file']}:cell {entry['cell']}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _print(line: str, style: str | None = None) -> None:
    # A file's name may hold a newline.
    stdout.print(fit_for_stdout(line).replace("\n", r"\n"), style=style)
