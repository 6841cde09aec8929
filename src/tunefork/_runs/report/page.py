"""Filling the template, through which every text is escaped."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from tunefork._core.terminal import printable
from tunefork._runs.report import charts, formats, summary, tables
from tunefork._runs.report.reading import ShownRun

SIGNATURE = Markup('<meta name="generator" content="tunefork report">')
_RELOAD_SECONDS = 10
_TEMPLATES = Path(__file__).with_name("templates")


def render_page(runs: Sequence[ShownRun], comparison: Mapping[str, Any] | None) -> str:
    sides = (
        {Path(run["path"]).resolve(): side.upper() for side, run in comparison["runs"].items()} if comparison else {}
    )
    return _template().render(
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


@cache
def _template() -> Template:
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
    return environment.get_template("page.html.jinja")


def _spelled_out(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))
