"""`export`: a run or an adapter as one merged transformers model. Importing this loads no torch."""

from pathlib import Path
from typing import Any

from tunefork._jobs.export.display import print_export
from tunefork._jobs.export.folders import refuse_unfit_out
from tunefork._jobs.export.settings import ExportSettings

__all__ = ["ExportSettings", "export_run", "print_export"]


def export_run(run: Path, settings: ExportSettings) -> dict[str, Any]:
    """`run` is a run's folder or an adapter's. Returns what `--json` prints."""
    run = run.expanduser().absolute()
    refuse_unfit_out(settings, run)

    from tunefork._jobs.export.job import export

    return export(run, settings)
