"""Putting the page on disk, whole and over nothing but an earlier report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write
from tunefork._runs.folder import REPORT
from tunefork._runs.report.page import SIGNATURE, render_page
from tunefork._runs.report.reading import read_runs

_HEAD_BYTES = 512


def write_report(runs: Sequence[Path], out: Path | None = None, comparison: Mapping[str, Any] | None = None) -> Path:
    """Draw the runs, with the verdict of `compare_runs` if there is one, and return where the page is."""
    if not runs:
        raise RefusedError("A report needs a run. Name the folder that --out made.")
    page = render_page(read_runs([Path(run) for run in runs]), comparison)
    if out is None:
        out = Path(runs[0] if len(runs) == 1 else ".", REPORT)
    out = Path(out)
    try:
        _refuse_to_replace_other_files(out)
        with atomic_write(out) as partial:
            # As bytes: the policy's hash of the style would not survive translated line ends.
            partial.write_bytes(page.encode())
    except OSError as error:
        raise RefusedError(f"Cannot write the report to {out}: {error.strerror or error}.") from None
    return out


def _refuse_to_replace_other_files(out: Path) -> None:
    if out.is_dir():
        raise RefusedError(f"{out} is a folder. Name a file for the report, such as {out / REPORT}.")
    if out.exists() and not _is_report_or_empty(out):
        raise RefusedError(f"{out} exists and is not a tunefork report. Move it, or name another file for the report.")


def _is_report_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or SIGNATURE.encode() in head
