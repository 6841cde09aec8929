"""The table of commands: each one's function, settings and other arguments."""

from functools import partial
from typing import Any

from tunefork._cli.parsing import Command
from tunefork._commands import (
    audit,
    chat,
    compare,
    devices,
    doctor,
    eval,
    export,
    migrate,
    predict,
    preview,
    report,
    resume,
    split,
    sweep,
    train,
)
from tunefork._commands.doctor import DoctorSettings
from tunefork._commands.preview import PreviewSettings
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.settings import ChatSettings, EvalSettings
from tunefork._export.settings import ExportSettings
from tunefork._job.resuming import ResumeSettings
from tunefork._objectives.methods import METHODS
from tunefork._split.settings import SplitSettings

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
        name: Command(partial(train.main, name), _MODEL_AND_DATA, method.settings, _CONFIG, method.summary)
        for name, method in METHODS.items()
    },
    "resume": Command(resume.main, "DIR", ResumeSettings, {"folder": {"help": "The folder of a run or a sweep."}}),
    "sweep": Command(
        sweep.main,
        f"METHOD {_MODEL_AND_DATA} --grid NAME=VALUES... --out DIR",
        arguments=_GRID | _CONFIG | _JSON,
        settings_after={name: method.settings for name, method in METHODS.items()},
    ),
    "preview": Command(preview.main, _MODEL_AND_DATA, PreviewSettings, _CONFIG | _METHOD | _JSON | _ROWS),
    "split": Command(split.main, "--data DATA --out DIR", SplitSettings, _JSON),
    "eval": Command(eval.main, "MODEL --data DATA", EvalSettings, _MODEL | _JSON),
    "predict": Command(predict.main, "MODEL --data DATA --out FILE", PredictSettings, _MODEL | _JSON),
    "chat": Command(chat.main, "MODEL", ChatSettings, _MODEL | _PROMPT),
    "export": Command(export.main, "DIR --out DIR2", ExportSettings, _RUN | _JSON),
    "devices": Command(devices.main, arguments=_JSON),
    "doctor": Command(doctor.main, settings=DoctorSettings, arguments=_JSON),
    "compare": Command(
        compare.main, "A B", arguments={"a": {"help": "A run's folder."}, "b": {"help": "Another."}, **_JSON, **_REPORT}
    ),
    "report": Command(report.main, "DIR...", arguments={"runs": {"nargs": "+", "help": "Runs' folders."}, **_OUT}),
    "migrate": Command(migrate.main, "FILE", arguments=_PEER_CONFIG),
    "audit": Command(audit.main, "PATH...", arguments={"paths": {"nargs": "+", "help": "Files or folders."}, **_JSON}),
}
