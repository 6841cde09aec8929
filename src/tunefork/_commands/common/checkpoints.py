"""Choosing one of a run's checkpoints, and making a model of it."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import yaml

from tunefork._commands.common.origin import stored_settings
from tunefork._commands.common.settings import CheckpointSettings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say
from tunefork._runs.folder import (
    CONFIG,
    MODEL_FOLDER,
    RECORD,
    Run,
    checkpoints_of,
    model_step,
    run_and_step,
    run_of_model,
    selection_metric,
)

S = TypeVar("S", bound=CheckpointSettings)


def named_checkpoint(path: Path, wanted: int | str | None) -> tuple[Path, int | str | None]:
    """The run and the checkpoint, where the `path` may be a checkpoint's own or a sweep's."""
    run, step = run_and_step(path)
    if step is not None and wanted not in (None, step):
        raise RefusedError(f"{path} is a checkpoint, and --checkpoint names another. Keep one.")
    return run, wanted if step is None else step


def choose_step(run: Run, wanted: int | str | None) -> int | None:
    """None stands for the finished run's model."""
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


@contextmanager
def at_checkpoint(settings: S) -> Iterator[S]:
    """The settings with a model that loads as any other. A checkpoint becomes a finished run in a temporary folder."""
    path, wanted = named_checkpoint(Path(settings.model), settings.checkpoint)
    run = run_of_model(path)
    if wanted is not None and not run:
        raise RefusedError(f"{settings.model} is no run, and only a run has checkpoints. Leave out --checkpoint.")
    if not run or wanted is None or (step := choose_step(run, wanted)) is None:
        yield settings if path == Path(settings.model) else settings.model_copy(update={"model": str(path)})
        return
    from tunefork._commands.common.rebuilding import save_checkpoint_as_model

    say(f"Using the checkpoint of step {step}.")
    with tempfile.TemporaryDirectory(prefix="tunefork-") as name:
        shutil.copyfile(run.path / RECORD, Path(name, RECORD))
        Path(name, CONFIG).write_text(yaml.safe_dump(stored_settings(run, settings.base)))
        save_checkpoint_as_model(run, step, settings.base, settings.trust_remote_code, Path(name, MODEL_FOLDER))
        yield settings.model_copy(update={"model": name, "base": None})
