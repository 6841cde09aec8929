"""What each command calls, prints and exits with."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tunefork import _api
from tunefork._cli.parsing import Command
from tunefork._commands.chat.settings import ChatSettings
from tunefork._commands.common.checkpoints import at_checkpoint
from tunefork._commands.doctor.settings import DoctorSettings
from tunefork._commands.eval.settings import EvalSettings
from tunefork._commands.export import ExportSettings, print_export
from tunefork._commands.predict.settings import PredictSettings
from tunefork._commands.preview.settings import PreviewSettings
from tunefork._commands.resume import ResumeSettings
from tunefork._config.reading import read_settings
from tunefork._core.streams import forgiving
from tunefork._core.terminal import printable, say, stdout, warn, write
from tunefork._objectives.methods import METHODS, training_options
from tunefork._runs.folder import Run


@forgiving("stdout")
def _train(method: str, **given: Any) -> int:
    result = _api.trainer(method)(**given)
    if isinstance(result, Run):
        stdout.print(printable(str(result.path)))
    else:
        from tunefork._commands.train.dry_run.plan import print_plan

        print_plan(result)
    return 0


@forgiving("stdout")
def _resume(folder: str, **given: Any) -> int:
    """Go on from a run's last whole checkpoint, on the same hardware or on other."""
    stdout.print(printable(str(_api.resume(folder, **given).path)))
    return 0


def _preview(as_json: bool, method: str | None, rows: int | None, config: str | None, **given: Any) -> int:
    """Show which tokens would be trained."""
    from tunefork._commands.preview.command import run_preview

    settings = read_settings(PreviewSettings, given, config, training_options())
    run_preview(settings, METHODS[method].takes if method else None, as_json, rows)
    return 0


def _eval(as_json: bool, **given: Any) -> int:
    """Measure a model or a run on held-out data, beside its base model."""
    from tunefork._commands.eval.display import print_evaluation

    _show(_api.eval(**given), as_json, print_evaluation)
    return 0


def _chat(prompt: str | None, **given: Any) -> int:
    """Talk with a model or a run, or have it answer one prompt."""
    settings = read_settings(ChatSettings, given)

    from tunefork._commands.chat.command import answer, converse, read_stdin

    with at_checkpoint(settings) as asked:
        if prompt is None:
            converse(asked)
        else:
            answer(asked, read_stdin(sys.stdin.read).rstrip("\r\n") if prompt == "-" else prompt, shows=True)
    return 0


def _predict(as_json: bool, **given: Any) -> int:
    """Write a model's or a run's reply to each record of a file."""

    def print_for_people(result: dict[str, Any]) -> None:
        for name, value in result["metrics"].items():
            say(f"{name}: {value:.4f}")
        stdout.print(printable(result["out"]))

    _show(_api.predict(**given), as_json, print_for_people)
    return 0


def _sweep(as_json: bool, **given: Any) -> int:
    """Train one run for each point of a grid of settings, and find the best. It takes the method's own options."""
    from tunefork._commands.sweep.results import print_sweep

    return int(not _show(_api.sweep(**given), as_json, print_sweep)["best"])


def _export(as_json: bool, run: str, **given: Any) -> int:
    """Write a run as one merged model, a GGUF file or its adapter, and check what was written."""
    _show(_api.export(run, **given), as_json, print_export)
    return 0


def _devices(as_json: bool) -> int:
    """List the hardware, and what each device can do."""
    from tunefork._commands.devices import print_devices

    _show(_api.devices(), as_json, print_devices)
    return 0


def _doctor(as_json: bool, **given: Any) -> int:
    """Test a device's arithmetic against the CPU's."""
    from tunefork._commands.doctor.display import print_report

    return int(not _show(_api.doctor(**given), as_json, print_report)["ok"])


def _compare(as_json: bool, a: str, b: str, report: str | None) -> int:
    """Judge whether two runs agree."""
    from tunefork._commands.compare import print_comparison

    return int(not _show(_api.compare(a, b, report=report), as_json, print_comparison)["agree"])


def _report(runs: list[str], out: str | None) -> int:
    """Draw one run, or several overlaid, on an HTML page."""
    stdout.print(printable(str(_api.report(*runs, out=out))))
    return 0


def _audit(as_json: bool, paths: list[str]) -> int:
    """Find vendor-bound code in Python files and notebooks."""
    from tunefork._commands.audit import print_audit

    report = _show(_api.audit(*paths), as_json, print_audit)
    return int(bool(report["findings"] or report["unreadable"]))


def _migrate(file: str, method: str | None, world_size: int) -> int:
    """Print a TRL, axolotl or LLaMA-Factory config as tunefork's YAML."""
    result = _api.migrate(file, method, world_size)
    write(result["yaml"])
    for key, reason in result["unsupported"].items():
        warn(f"{key} is unsupported: {reason}.")
    return 0


def _show(result: dict[str, Any], as_json: bool, print_for_people: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    if as_json:
        stdout.print(json.dumps(result, indent=2))
    else:
        print_for_people(result)
    return result


_Arguments = dict[str, dict[str, Any]]
_JSON: _Arguments = {"--json": {"dest": "as_json", "action": "store_true", "help": "Print JSON."}}
_CONFIG: _Arguments = {"--config": {"metavar": "FILE", "help": "A YAML file of settings; flags override it."}}
_ROWS: _Arguments = {"--rows": {"type": int, "metavar": "N", "help": "Records to show. Default: 5, or all as JSON."}}
_METHOD: _Arguments = {"--method": {"choices": list(METHODS), "help": "Show the records as this method takes them."}}
_REPORT: _Arguments = {"--report": {"metavar": "FILE", "help": "Also draw both runs and the verdict on this page."}}
_OUT: _Arguments = {"--out": {"metavar": "FILE", "help": "Default: report.html in the run's folder; here for several."}}
_MODEL: _Arguments = {"model": {"help": "A hub name, a model folder, or the folder of a run, a checkpoint or a sweep."}}
_RUN: _Arguments = {"run": {"help": "The folder of a run, a checkpoint, a sweep or an adapter."}}
_PROMPT: _Arguments = {"--prompt": {"metavar": "TEXT", "help": "Answer this and end; - reads all of stdin."}}
_GRID: _Arguments = {
    "method": {"choices": list(METHODS), "help": "Give it first, and --help shows its options too."},
    "--grid": {"nargs": "+", "action": "extend", "required": True, "help": "As in lr=1e-4,3e-4 rank=8,16."},
}
_PEER_CONFIG: _Arguments = {
    "file": {"help": "The other trainer's YAML file."},
    "--method": {"help": "For TRL, whose configs do not name it; also orpo or cpo. Default: guessed from the file."},
    "--world-size": {"type": int, "default": 1, "metavar": "N", "help": "The devices that it ran on. Default: 1."},
}
_MODEL_AND_DATA = "--model MODEL --data DATA"

COMMANDS = {
    **{
        name: Command(partial(_train, name), _MODEL_AND_DATA, method.settings, _CONFIG, method.summary)
        for name, method in METHODS.items()
    },
    "resume": Command(_resume, "DIR", ResumeSettings, {"folder": {"help": "The run's folder."}}),
    "sweep": Command(
        _sweep,
        f"METHOD {_MODEL_AND_DATA} --grid NAME=VALUES... --out DIR",
        arguments=_GRID | _CONFIG | _JSON,
        settings_after={name: method.settings for name, method in METHODS.items()},
    ),
    "preview": Command(_preview, _MODEL_AND_DATA, PreviewSettings, _CONFIG | _METHOD | _JSON | _ROWS),
    "eval": Command(_eval, "MODEL --data DATA", EvalSettings, _MODEL | _JSON),
    "predict": Command(_predict, "MODEL --data DATA --out FILE", PredictSettings, _MODEL | _JSON),
    "chat": Command(_chat, "MODEL", ChatSettings, _MODEL | _PROMPT),
    "export": Command(_export, "DIR --out DIR2", ExportSettings, _RUN | _JSON),
    "devices": Command(_devices, arguments=_JSON),
    "doctor": Command(_doctor, settings=DoctorSettings, arguments=_JSON),
    "compare": Command(
        _compare, "A B", arguments={"a": {"help": "A run's folder."}, "b": {"help": "Another."}, **_JSON, **_REPORT}
    ),
    "report": Command(_report, "DIR...", arguments={"runs": {"nargs": "+", "help": "Runs' folders."}, **_OUT}),
    "migrate": Command(_migrate, "FILE", arguments=_PEER_CONFIG),
    "audit": Command(_audit, "PATH...", arguments={"paths": {"nargs": "+", "help": "Files or folders."}, **_JSON}),
}
