"""The commands as Python functions. Each imports its job late, so that `--help` needs no torch."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, overload

from tunefork._commands.chat.settings import ChatSettings
from tunefork._commands.common.checkpoints import at_checkpoint
from tunefork._commands.common.objects import by_name
from tunefork._commands.common.readings import inherit_reading
from tunefork._commands.common.run_object import Run
from tunefork._commands.doctor.settings import DoctorSettings
from tunefork._commands.eval.settings import EvalSettings
from tunefork._commands.export import ExportSettings, export_run
from tunefork._commands.predict.settings import PredictSettings
from tunefork._commands.preview.settings import PreviewSettings
from tunefork._commands.resume import ResumeSettings, resume_run
from tunefork._commands.sweep.grid import Grid
from tunefork._commands.train.command import launch_training
from tunefork._commands.train.ending import say_what_changed
from tunefork._config import TrainSettings
from tunefork._config.reading import read_settings
from tunefork._config.signatures import with_keywords_of
from tunefork._distributed.launch import launch
from tunefork._objectives.methods import METHODS, find_method, refuse_incompatible, training_options

FilePath = str | os.PathLike[str]
ConfigFile = FilePath | None


class Trainer(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[True], config: ConfigFile = None, **settings: Any) -> dict[str, Any]: ...
    @overload
    def __call__(self, *, config: ConfigFile = None, **settings: Any) -> Run: ...


def trainer(method: str) -> Trainer:
    """The Python function of one of the `METHODS`."""

    def train(*, config: ConfigFile = None, **settings: Any) -> Any:
        parsed = read_settings(METHODS[method].settings, by_name(settings, trains=True), config)
        refuse_incompatible(method, parsed)
        parsed = inherit_reading(parsed, METHODS[method].takes_under(parsed))
        if not parsed.dry_run:
            return say_what_changed(Run(launch_training(method, parsed).path), parsed.node_rank)
        from tunefork._commands.train.dry_run.plan import plan_run

        return plan_run(method, parsed)

    train.__name__ = train.__qualname__ = method
    train.__doc__ = f"""{METHODS[method].summary} Returns the finished `Run`, or with `dry_run` the plan.

    Takes the options of `tunefork {method}` as keywords. `model` and `tokenizer` may also be loaded ones, `adapter` a
    `LoraConfig`, and `data` a list of dicts, a `datasets.Dataset`, a table of pandas or Arrow, or several of them.
    Raises `RefusedError` for a request that cannot be served, and `RunFailedError` for a run that fails.
    """
    return with_keywords_of(METHODS[method].settings)(train)


sft, dpo, kto, reward, grpo, ppo, distill = map(trainer, ("sft", "dpo", "kto", "reward", "grpo", "ppo", "distill"))


@with_keywords_of(ResumeSettings)
def resume(run: FilePath, **settings: Any) -> Run:
    """Go on from a run's last whole checkpoint. Takes the hardware options, and `epochs` to train a finished run on."""
    return say_what_changed(Run(resume_run(Path(run), by_name(settings)).path), int(settings.get("node_rank") or 0))


@with_keywords_of(PreviewSettings)
def preview(*, method: str | None = None, config: ConfigFile = None, **settings: Any) -> list[dict[str, Any]]:
    """Show what would be trained, by `method` if one is named.

    Takes the data options as keywords, and returns `{"row", "ids", "trained"}` for each sequence,
    with `"label"` where the data has pairs or labels.
    """
    from tunefork._commands.preview.command import preview_sequences

    parsed = read_settings(PreviewSettings, by_name(settings), config, training_options())
    return preview_sequences(parsed, find_method(method).takes if method else None)


@with_keywords_of(EvalSettings)
def eval(model: FilePath, **settings: Any) -> dict[str, Any]:
    """Measure a model or a run on `data`, beside its base. Returns what `--json` prints.

    Takes the options of `tunefork eval` as keywords. `data` may also be a list of dicts, and `reward` a function.
    """
    from tunefork._commands.eval.plan import plan_evaluation

    parsed = read_settings(EvalSettings, by_name({**settings, "model": model}))
    with at_checkpoint(parsed) as asked:
        plan = plan_evaluation(asked)

        from tunefork._commands.eval.command import evaluate_model

        step = "" if parsed.checkpoint is None else f" (checkpoint {parsed.checkpoint})"
        return evaluate_model(asked, plan, parsed.model + step)


@with_keywords_of(PredictSettings)
def predict(model: FilePath, **settings: Any) -> dict[str, Any]:
    """Write a model's or a run's reply to each record of `data` into the file `out`. Returns what `--json` prints."""
    parsed = read_settings(PredictSettings, by_name({**settings, "model": model}))

    from tunefork._commands.predict.command import predict_rank

    with at_checkpoint(parsed) as asked:
        request = inherit_reading(asked, "prompts").model_dump(mode="json", exclude_unset=True)
        return launch(predict_rank, request, asked, asked.device)


@with_keywords_of(TrainSettings, is_open=True)
def sweep(method: str, *, grid: Grid, config: ConfigFile = None, **settings: Any) -> dict[str, Any]:
    """Train one run for each point of the `grid`, such as `{"lr": [1e-4, 3e-4]}`, in the folder `out`.

    Takes the method's options as keywords. Returns what sweep.json holds; `["best"]` is the best run's folder's name.
    """
    from tunefork._commands.sweep.command import run_sweep

    return run_sweep(method, grid, by_name(settings, trains=True), config)


@with_keywords_of(ChatSettings)
def chat(model: FilePath, prompt: str | Sequence[dict[str, Any]], **settings: Any) -> str:
    """A model's or a run's reply to a text or to a list of messages. Takes the options of `tunefork chat`."""
    parsed = read_settings(ChatSettings, by_name({**settings, "model": model}))

    from tunefork._commands.chat.command import answer

    with at_checkpoint(parsed) as asked:
        return answer(asked, prompt)


@with_keywords_of(ExportSettings)
def export(run: FilePath, **settings: Any) -> dict[str, Any]:
    """Write a run into `out`, merged, as GGUF or as its adapter, and check it. Returns what `--json` prints."""
    return export_run(Path(run), read_settings(ExportSettings, settings))


def devices() -> dict[str, Any]:
    """Each device with its capabilities, and any accelerator that torch cannot use: what `--json` prints."""
    from tunefork._commands.devices import describe_devices

    return describe_devices()


@with_keywords_of(DoctorSettings)
def doctor(*, config: ConfigFile = None, **settings: Any) -> dict[str, Any]:
    """Test a device against the CPU. Returns what `--json` prints; `["ok"]` is the verdict."""
    parsed = read_settings(DoctorSettings, settings, config, training_options())

    from tunefork._commands.doctor.command import launch_collectives, run_doctor

    collectives = partial(launch_collectives, parsed) if parsed.nproc or parsed.devices or parsed.nodes > 1 else None
    return run_doctor(
        parsed.device, parsed.model, parsed.trust_remote_code, parsed.time_limit, collectives, parsed.compile
    )


def compare(a: FilePath, b: FilePath, *, report: FilePath | None = None) -> dict[str, Any]:
    """Judge whether two runs agree. Returns what `--json` prints; `["agree"]` is the verdict.

    With `report`, also draw both runs and the verdict on that HTML page.
    """
    from tunefork._runs.compare import compare_runs

    result = compare_runs(Path(a), Path(b))
    if report is not None:
        from tunefork._runs.report import write_report

        write_report([Path(a), Path(b)], Path(report), comparison=result)
    return result


def report(*runs: FilePath, out: FilePath | None = None) -> Path:
    """Draw one run, or several over each other, on an HTML page that works offline. Returns the page's path."""
    from tunefork._runs.report import write_report

    return write_report([Path(run) for run in runs], None if out is None else Path(out))


def audit(*paths: FilePath) -> dict[str, Any]:
    """Find vendor-bound code in Python files and notebooks. Returns what `--json` prints."""
    from tunefork._commands.audit import audit_paths

    return audit_paths([Path(path) for path in paths])


def migrate(file: FilePath, method: str | None = None, world_size: int = 1) -> dict[str, Any]:
    """Translate a TRL, axolotl or LLaMA-Factory config that ran on `world_size` devices.

    Returns the `peer`, the `method`, its `settings` and their `yaml`. Each key of the file is in `translated`, with
    the settings that it became, or in `needless` or `unsupported`, with the reason. `notes` says what else differs.
    """
    from tunefork._commands.migrate.command import migrate_file

    return migrate_file(Path(file), method, world_size)
