"""`export`: a run as one merged model, a GGUF file or its adapter."""

import signal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.errors import RefusedError, RunStoppedError
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.stopping import Interrupted, handling_stop_signals
from tunefork._core.terminal import printable, show, stdout
from tunefork._export.gguf.quantizing import refuse_unknown_type
from tunefork._export.settings import ExportSettings
from tunefork._job.stored import named_checkpoint
from tunefork._runs.outputs import OutputFolder


@with_keywords_of(ExportSettings)
@phase("exporting")
def export(run: FilePath, **settings: Any) -> dict[str, Any]:
    """Write a run into `out`, merged, as GGUF or as its adapter, and check it. Returns what `--json` prints."""
    parsed = read_settings(ExportSettings, settings)
    origin, checkpoint = named_checkpoint(Path(run).expanduser().absolute(), parsed.checkpoint)
    # Before anything slow. The guard is asked again once the model's inputs are known.
    OutputFolder(parsed.out.resolve(), "export").refuse_unfit([origin, Path.cwd()], parsed.overwrite)
    if parsed.format == "gguf" and not find_spec("gguf"):
        raise RefusedError("--format gguf needs the gguf library: pip install 'tunefork[gguf]'")
    if parsed.quantize:
        refuse_unknown_type(parsed.quantize)
    with phase("loading the libraries"), importing():
        from tunefork._export.exporting import write_export
        from tunefork._export.push import push, refuse_impossible_push

    if parsed.push:
        refuse_impossible_push(parsed.push)
    try:
        with handling_stop_signals(_interrupt):
            result = write_export(origin, parsed.model_copy(update={"checkpoint": checkpoint}))
    except Interrupted as stop:
        raise RunStoppedError("The export was stopped.", stop.signal_number) from None
    return result | ({"pushed": push(parsed.out, parsed.push, parsed.public)} if parsed.push else {})


def _interrupt(signal_number: int) -> None:
    """Raising ends the engines that check an export, and removes its partial files."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else Interrupted(signal_number)


def main(as_json: bool, run: str, **given: Any) -> int:
    """Write a run as one merged model, a GGUF file or its adapter, and check what was written."""
    show(export(run, **given), as_json, print_export)
    return 0


def print_export(result: dict[str, Any]) -> None:
    from tunefork._export.card import describe_gap

    step = "" if result["step"] is None else f" of step {result['step']:,}"
    stored = {"transformers": f"dtype: {result['dtype']}", "gguf": f"type: {result.get('quantize')}"}
    lines = [
        f"Wrote the model{step} to {result['out']}: {result['bytes'] / 1e6:,.1f} MB.",
        *([f"{stored[result['format']]} ({result['dtype_reason']})"] if result["format"] in stored else []),
        *describe_gap(result),
    ]
    if result.get("pushed"):
        lines.append(f"Uploaded it to {result['pushed']}")
    if result["prompt_template"]:
        lines.append(f"It was trained on prompts of the form {result['prompt_template']!r}. Send yours in that form.")
    lines += result["notes"]
    if result["serve"]:
        lines += ["To serve it:", *(f"  {command}" for command in result["serve"])]
    stdout.print(printable("\n".join(lines)))
