"""Filling the report's template, which escapes every text, and writing the page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write
from tunefork._core.terminal import printable
from tunefork._runs.folder import REPORT
from tunefork._runs.outputs import refuse_unfit_file
from tunefork._runs.report import charts, summary
from tunefork._runs.report import summary as formats
from tunefork._runs.report import summary as tables
from tunefork._runs.report.reading import ShownRun, read_runs

SIGNATURE = Markup('<meta name="generator" content="tunefork report">')
_RELOAD_SECONDS = 10
_TEMPLATES = Path(__file__).with_name("templates")


def render_page(runs: Sequence[ShownRun], comparison: Mapping[str, Any] | None) -> str:
    sides = (
        {Path(run["path"]).resolve(): side.upper() for side, run in comparison["runs"].items()} if comparison else {}
    )
    return (
        page_templates()
        .get_template("page.html.jinja")
        .render(
            runs=runs,
            sides=[sides.get(run.path) for run in runs],
            comparison=comparison,
            reload_seconds=_RELOAD_SECONDS if any(run.record.status == "running" for run in runs) else None,
            summaries=[summary.summarise(run) for run in runs],
            gap_charts=charts.gap_charts(comparison) if comparison else [],
            learning_charts=charts.learning_charts(runs, comparison["first_departure"] if comparison else None),
            cost_charts=charts.cost_charts(runs),
            phases=[summary.phase_shares(run) for run in runs],
            differences=tables.differing_settings(runs),
            facts=tables.facts(runs),
        )
    )


@cache
def page_templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_spelled_out,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(value=formats.value, duration=formats.duration, percent=formats.percent)
    style = (_TEMPLATES / "style.css.jinja").read_text(encoding="utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(signature=SIGNATURE, style=Markup(style), style_hash=style_hash)
    return environment


def _spelled_out(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))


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
        if out.is_dir():
            raise RefusedError(f"{out} is a folder. Name a file for the report, such as {out / REPORT}.")
        refuse_unfit_file(out, (), _is_report, "a tunefork report")
        with atomic_write(out) as partial:
            # As bytes: the policy's hash of the style would not survive translated line ends.
            partial.write_bytes(page.encode())
    except OSError as error:
        raise RefusedError(f"Cannot write the report to {out}: {error.strerror or error}.") from None
    return out


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_HEAD_BYTES)
