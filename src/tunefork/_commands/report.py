"""`report`: runs drawn on an HTML page."""

from pathlib import Path

from tunefork._config.signatures import FilePath
from tunefork._core.terminal import printable, stdout


def report(*runs: FilePath, out: FilePath | None = None) -> Path:
    """Draw one run, or several over each other, on an HTML page that works offline. Returns the page's path."""
    from tunefork._runs.report import write_report

    return write_report([Path(run) for run in runs], None if out is None else Path(out))


def main(runs: list[str], out: str | None) -> int:
    """Draw one run, or several overlaid, on an HTML page."""
    stdout.print(printable(str(report(*runs, out=out))))
    return 0
