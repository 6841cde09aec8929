"""`resume`: go on with a run or a sweep."""

from pathlib import Path
from typing import Any

from tunefork._commands.sweep import print_sweep
from tunefork._commands.train import say_what_changed
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.errors import RunFailedError
from tunefork._core.streams import forgiving
from tunefork._core.terminal import printable, stdout
from tunefork._job.objects import with_objects_named
from tunefork._job.resuming import ResumeSettings, resume_run
from tunefork._job.run_object import Run
from tunefork._runs.folder import SWEEP


@with_keywords_of(ResumeSettings)
def resume(run: FilePath, **settings: Any) -> Run:
    """Go on from a run's last whole checkpoint. Takes the hardware options, and `epochs` to train a finished run on.

    For a sweep's folder, it goes on with the points that are left, and returns the best run.
    """
    if not Path(run, SWEEP).is_file():
        return say_what_changed(
            Run(resume_run(Path(run), with_objects_named(settings)).path), int(settings.get("node_rank") or 0)
        )
    if not (best := _resume_sweep(run, settings)["best"]):
        raise RunFailedError(f"The sweep in {run} has no best point. Its {SWEEP} says how each point ended.")
    return Run(Path(run, best).absolute())


@forgiving("stdout")
def main(folder: str, **given: Any) -> int:
    """Go on with a stopped run or sweep, on the same hardware or on other."""
    if Path(folder, SWEEP).is_file():
        print_sweep(result := _resume_sweep(folder, given))
        return int(not result["best"])
    stdout.print(printable(str(resume(folder, **given).path)))
    return 0


def _resume_sweep(folder: FilePath, given: dict[str, Any]) -> dict[str, Any]:
    from tunefork._sweep.folder import resume_sweep

    return resume_sweep(Path(folder).absolute(), given)
