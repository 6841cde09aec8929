"""The training commands: `tunefork grpo` and `tunefork.grpo`, and the same for each of the `METHODS`.

`_cli/parsing.py` makes a flag of each field of the method's settings, and passes the flags here as keywords.
"""

import math
import shlex
from statistics import fmean
from typing import Any, Literal, Protocol, overload

from tunefork._commands.dry_run import print_plan
from tunefork._config import ADAPTERS
from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.sequences import OutputKind
from tunefork._core.streams import forgiving
from tunefork._core.terminal import printable, say, stdout, warn
from tunefork._distributed.launch import is_first_rank
from tunefork._job.launching import launch_training
from tunefork._job.objects import with_objects_named
from tunefork._job.run_object import Run
from tunefork._objectives.methods import METHODS, refuse_incompatible
from tunefork._runs.folder import REPORT, holds_run, model_step, open_config, selection_metric

_LATEST_SHARE = 0.1


class Trainer(Protocol):
    @overload
    def __call__(
        self, *, dry_run: Literal[True], config: FilePath | None = None, **settings: Any
    ) -> dict[str, Any]: ...
    @overload
    def __call__(self, *, config: FilePath | None = None, **settings: Any) -> Run: ...


def trainer(method: str) -> Trainer:
    """The Python function of one of the `METHODS`."""

    def train(*, config: FilePath | None = None, **settings: Any) -> Any:
        parsed = read_settings(METHODS[method].settings, with_objects_named(settings, trains=True), open_config(config))
        refuse_incompatible(method, parsed)
        if parsed.dry_run:
            from tunefork._job.dry_run import plan_run

            return plan_run(method, parsed)
        return say_what_changed(Run(launch_training(method, parsed).path), parsed.node_rank)

    train.__name__ = train.__qualname__ = method
    train.__doc__ = f"""{METHODS[method].summary} Returns the finished `Run`, or with `dry_run` the plan.

    Takes the options of `tunefork {method}` as keywords. `model` and `tokenizer` may also be loaded ones, `adapter` a
    `LoraConfig`, and `data` a list of dicts, a `datasets.Dataset`, a table of pandas or Arrow, or several of them.
    Raises `RefusedError` for a request that cannot be served, and `RunFailedError` for a run that fails.
    """
    return with_keywords_of(METHODS[method].settings)(train)


sft, dpo, kto, reward, grpo, ppo, distill = map(trainer, ("sft", "dpo", "kto", "reward", "grpo", "ppo", "distill"))
classify, embed, rerank = map(trainer, ("classify", "embed", "rerank"))


@forgiving("stdout")
def main(method: str, **given: Any) -> int:
    result = trainer(method)(**given)
    if isinstance(result, Run):
        stdout.print(printable(str(result.path)))
    else:
        print_plan(result)
    return 0


def say_what_changed(run: Run, node_rank: int | None = None) -> Run:
    """What a finished run says: how its figures changed, and what to try next."""
    # Another host may not have the folder.
    if node_rank or not is_first_rank() or not holds_run(run.path) or (step := model_step(run)) is None:
        return run
    lines, folder = run.metrics, shlex.quote(str(run.path))
    steps = [line for line in lines if line["split"] == "train" and line["step"] <= step]
    held_out = {line["step"]: line for line in lines if line["split"] == "eval"}
    said = [f"Finished. The model, of step {step:,}, is in {run.model_path}"]
    said += _changes("training", steps[:1], steps[-math.ceil(_LATEST_SHARE * len(steps)) :]) if steps else []
    kind = "held-out" if run.info.get("is_held_out", True) else "training-data"
    said += _changes(kind, [held_out[0]], [held_out[step]]) if {0, step} <= held_out.keys() else []
    uses = {OutputKind.SCORE: [], OutputKind.HEAD: [f"predict {folder} --data FILE --out predictions.jsonl"]}
    commands = uses.get(METHODS[run.info["method"]].head, [f"chat {folder}"])
    commands += [f"eval {folder}{' --data FILE' * (not held_out)}"]
    commands += [f"export {folder} --out merged"] if ADAPTERS[run.config["adapter"]].is_mergeable else []
    say("\n".join([*said, f"Open {run.path / REPORT}, or try:", *(f"  tunefork {each}" for each in commands)]))
    if run.config["patience"] and {0, step} <= held_out.keys():
        (name, start), (_, kept) = (selection_metric(held_out[each]) for each in (0, step))
        if start < kept:
            warn(
                f"The {kind} {name.removeprefix('metric/')} was better before training than at step {step:,}, the best "
                "that --patience found. Keep the model that the run began with, or try a lower --lr."
            )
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
