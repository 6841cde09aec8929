"""What a finished run says: what changed, and what to try next."""

import math
import shlex
from statistics import fmean
from typing import Any, TypeVar

from tunefork._core.terminal import say
from tunefork._distributed.launch import is_first_rank
from tunefork._runs.folder import REPORT, Run, holds_run, model_step

R = TypeVar("R", bound=Run)

_LATEST_SHARE = 0.1


def say_what_changed(run: R, node_rank: int | None = None) -> R:
    # Another host may not have the folder.
    if node_rank or not is_first_rank() or not holds_run(run.path) or (step := model_step(run)) is None:
        return run
    lines, folder = run.metrics, shlex.quote(str(run.path))
    steps = [line for line in lines if line["split"] == "train" and line["step"] <= step]
    held_out = {line["step"]: line for line in lines if line["split"] == "eval"}
    said = [f"Finished. The model, of step {step:,}, is in {run.model_path}"]
    said += _changes("training", steps[:1], steps[-math.ceil(_LATEST_SHARE * len(steps)) :]) if steps else []
    said += _changes("held-out", [held_out[0]], [held_out[step]]) if {0, step} <= held_out.keys() else []
    commands = [f"chat {folder}"] if run.info["method"] != "reward" else []
    commands += [f"eval {folder} --data FILE"]
    commands += [f"export {folder} --out merged"] if run.config["adapter"] != "cpt" else []
    say("\n".join([*said, f"Open {run.path / REPORT}, or try:", *(f"  tunefork {each}" for each in commands)]))
    return run


def _changes(split: str, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> list[str]:
    # Where completions are rewarded, the loss says nothing.
    headlines = ("reward",) if "reward" in before[0] else ("loss", "accuracy")
    changes = []
    for name in (name for name in before[0] if name in headlines or name.startswith("metric/")):
        values = [[line[name] for line in lines if line.get(name) is not None] for lines in (before, after)]
        if all(values):
            changes.append(
                f"  {split} {name.removeprefix('metric/')}: {fmean(values[0]):.4f} -> {fmean(values[1]):.4f}"
            )
    return changes
