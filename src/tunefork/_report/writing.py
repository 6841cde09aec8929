"""Putting the page on disk, whole and over nothing but an earlier report."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunefork._errors import RefusedError
from tunefork._report.page import SIGNATURE, render_page
from tunefork._report.reading import read_runs
from tunefork._run_folder import REPORT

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
        _replace(out, page)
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


def _replace(out: Path, page: str) -> None:
    # Named by process, since a user may draw a run just as it draws itself.
    aside = out.with_name(f".{out.name}.{os.getpid()}.partial")
    try:
        # As bytes: the policy's hash of the style would not survive translated line ends.
        aside.write_bytes(page.encode())
        aside.replace(out)
    finally:
        aside.unlink(missing_ok=True)
