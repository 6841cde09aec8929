"""`export`: a run as one merged model, a GGUF file or its adapter. Importing this loads no torch."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunefork._commands.common.checkpoints import named_checkpoint
from tunefork._commands.export.display import print_export
from tunefork._commands.export.folders import refuse_unfit_out
from tunefork._commands.export.settings import ExportSettings
from tunefork._core.errors import RefusedError

__all__ = ["ExportSettings", "export_run", "print_export"]


def export_run(run: Path, settings: ExportSettings) -> dict[str, Any]:
    """`run` is the folder of a run, a checkpoint, a sweep or an adapter. Returns what `--json` prints."""
    run, checkpoint = named_checkpoint(run.expanduser().absolute(), settings.checkpoint)
    refuse_unfit_out(settings, run)
    if settings.format == "gguf" and not find_spec("gguf"):
        raise RefusedError("--format gguf needs the gguf library: pip install 'tunefork[gguf]'")
    if settings.quantize == "q4_k_m" and not shutil.which("llama-quantize"):
        raise RefusedError("--quantize q4_k_m needs llama-quantize on the PATH. Install llama.cpp, or use q8_0.")

    from tunefork._commands.export.command import export
    from tunefork._commands.export.push import push, refuse_impossible_push

    if settings.push:
        refuse_impossible_push(settings.push)
    result = export(run, settings.model_copy(update={"checkpoint": checkpoint}))
    return result | ({"pushed": push(settings.out, settings.push, settings.public)} if settings.push else {})
