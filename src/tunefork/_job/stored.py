"""What a run's folder says of the run: its settings, with its files where they now are, and its checkpoints."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunefork._config import ModelSettings, TrainSettings
from tunefork._config.reading import read_settings, read_yaml
from tunefork._config.rewards import FUNCTION_IN_FILE, rubric_file
from tunefork._config.settings import FUNCTION_SETTINGS, SOURCE_SETTINGS
from tunefork._core.errors import RefusedError, first_line
from tunefork._data.splitting import Keys
from tunefork._data.store import KEYS
from tunefork._job.inputs import Inputs
from tunefork._job.prompt_format import PromptFormat
from tunefork._models.location import locate_model
from tunefork._objectives.base import Method
from tunefork._objectives.methods import METHODS
from tunefork._runs import migration
from tunefork._runs.folder import (
    CONFIG,
    TRAINED_RECORDS,
    Run,
    checkpoints_of,
    earlier_models,
    model_step,
    relocated,
    run_and_step,
    run_of_model,
    selection_metric,
)

# For each source, the places of the held-out records among its usable ones. Empty lists hold nothing out.
StoredSplit = list[list[int]]

_FILE_SETTINGS = ("model", "base", "tokenizer", "chat_template", "teacher", *SOURCE_SETTINGS, *FUNCTION_SETTINGS)


@dataclass(frozen=True)
class Training:
    """How a model was trained."""

    method: Method
    settings: TrainSettings
    inputs: Inputs


def training_of(model: str, base: str | None = None) -> Training | None:
    """None for a model that is no run."""
    if not (run := run_of_model(Path(model))):
        return None
    info = run.info
    if (name := info.get("method")) not in METHODS:
        raise RefusedError(f"{model} was trained by {name!r}, which this tunefork lacks. Upgrade it.")
    settings = read_settings(METHODS[name].settings, stored_settings(run, base))
    return Training(METHODS[name], settings, Inputs.from_json(info["inputs"]))


def trained_records(model: str) -> Keys:
    """Of a run and its earlier stages. Empty for any other model."""
    run = run_of_model(Path(model))
    if not run or not (path := run.path / TRAINED_RECORDS).is_file():
        return np.empty(0, KEYS)
    try:
        return np.load(path).astype(KEYS)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise RefusedError(f"{path} is damaged ({first_line(error)}). Delete it to go on without it.") from None


def stored_settings(run: Run, base: str | None = None) -> dict[str, Any]:
    """The run's config.yaml, with its files where they now are. `base` is where the user says its base model is."""
    inputs = Inputs.from_json(run.info["inputs"])

    def found(setting: str, name: str) -> str:
        if rubric := rubric_file(name):
            return f"judge:{relocated(str(rubric), run)}"
        if match := FUNCTION_IN_FILE.fullmatch(name):
            return f"{relocated(match['file'], run)}:{match['function']}"
        digests = {each.digest for each in inputs.of(setting, "weights")}
        name = relocated(name, run)
        # A run that has been extended since has kept the model that was used here.
        kept = map(str, earlier_models(Path(name)) if digests else ())
        for each in kept:
            with suppress(RefusedError):  # Its base is elsewhere, which opening the model will say.
                if (
                    locate_model(ModelSettings(model=each, base=base if setting == "model" else None)).digest()
                    in digests
                ):
                    return each
        return name

    stored = migration.upgrade_run_config(read_yaml(run.path / CONFIG), run.path)
    for name in _FILE_SETTINGS if stored.get("judge_endpoint") else (*_FILE_SETTINGS, "judge"):
        if value := stored.get(name):
            stored[name] = [found(name, each) for each in value] if isinstance(value, list) else found(name, value)
    if base and base != stored.get("model"):
        weights, whole = ([each.digest for each in inputs.of("model", kind)] for kind in ("weights", "base"))
        began_with_adapter = weights != whole
        stored |= {"base": base} if began_with_adapter else {"model": base, "revision": None}
    return stored


def named_checkpoint(path: Path, wanted: int | str | None) -> tuple[Path, int | str | None]:
    """The run and the checkpoint, where the `path` may be a checkpoint's own or a sweep's."""
    run, step = run_and_step(path)
    if step is not None and wanted not in (None, step):
        raise RefusedError(f"{path} is a checkpoint, and --checkpoint names another. Keep one.")
    return run, wanted if step is None else step


def choose_step(run: Run, wanted: int | str | None) -> int | None:
    """The step of the checkpoint to use, or None for the finished run's model."""
    kept, final = list(checkpoints_of(run)), model_step(run)
    if not kept and final is None:
        raise RefusedError(f"The run in {run.path} has no model and no checkpoint yet. Let it go on, or resume it.")
    steps = sorted({*kept, final or kept[-1]})
    wanted = _best_step(run) if wanted == "best" else steps[-1] if wanted == "last" else wanted
    if final is not None and wanted in (None, final):
        return None
    if wanted is None:
        raise RefusedError(f"The run in {run.path} did not finish. Resume it, or pass --checkpoint last.")
    if wanted not in kept:
        listed = ", ".join(map(str, steps))
        raise RefusedError(f"The run in {run.path} did not keep step {wanted}. Give --checkpoint one of {listed}.")
    return int(wanted)


def _best_step(run: Run) -> int:
    losses = {line["step"]: selection_metric(line)[1] for line in run.metrics if line["split"] == "eval"}
    if not (finite := [step for step, loss in losses.items() if step and math.isfinite(loss)]):
        raise RefusedError(f"The run in {run.path} has no held-out loss to choose the best by. Use --checkpoint last.")
    return min(finite, key=losses.__getitem__)


@dataclass(frozen=True)
class Resumption:
    prompt_format: PromptFormat
    # The settings that the user has given anew. A reward model among them may be another one.
    renewed: Collection[str]
    # None where the split follows from the settings.
    split: StoredSplit | None
    # The name of the run's device, and the choices in its run.json.
    device: str
    choices: Mapping[str, Any]
