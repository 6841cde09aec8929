"""`audit`: vendor-bound code in Python files and notebooks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefork._config.signatures import FilePath
from tunefork._core.terminal import fit_for_stdout, show, stdout


def audit(*paths: FilePath) -> dict[str, Any]:
    """Find vendor-bound code in Python files and notebooks. Returns what `--json` prints."""
    from tunefork._audit.report import audit_paths

    return audit_paths([Path(path) for path in paths])


def main(as_json: bool, paths: list[str]) -> int:
    """Find vendor-bound code in Python files and notebooks."""
    report = show(audit(*paths), as_json, print_audit)
    return int(bool(report["findings"] or report["unreadable"]))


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
