"""`export`: a run or an adapter as one merged transformers model. Importing this loads no torch."""

from pathlib import Path
from typing import Any

from tunefork._commands.export.display import print_export
from tunefork._commands.export.folders import refuse_unfit_out
from tunefork._commands.export.settings import ExportSettings

__all__ = ["ExportSettings", "export_run", "print_export"]


def export_run(run: Path, settings: ExportSettings) -> dict[str, Any]:
    """`run` is a run's folder or an adapter's. Returns what `--json` prints."""
    run = run.expanduser().absolute()
    refuse_unfit_out(settings, run)

    from tunefork._commands.export.command import export

    return export(run, settings)
