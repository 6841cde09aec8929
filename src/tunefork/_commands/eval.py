"""`eval`: a model's metrics on held-out data, beside its base's, and whether they differ by more than noise."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunefork._config.inference import CheckpointSettings
from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.cleanup import cleaning_up
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.terminal import say, show, write, write_table
from tunefork._evaluation.held_out import find_held_out
from tunefork._evaluation.settings import EvalSettings
from tunefork._evaluation.task import read_other_task, read_task
from tunefork._evaluation.verdict import describe_records, figure_names, label_of
from tunefork._job.checkpoints import at_checkpoint
from tunefork._job.objects import with_objects_named
from tunefork._runs.folder import SWEEP

_MOST_LABELS_ACROSS = 20


@with_keywords_of(EvalSettings)
@phase("starting")
@cleaning_up()
def eval(model: FilePath, **settings: Any) -> dict[str, Any]:
    """Measure a model or a run on `data`, beside its base. Returns what `--json` prints.

    Takes the options of `tunefork eval` as keywords. `data` may also be a list of dicts, and `metric` a function.
    """
    given = {name: value for name, value in settings.items() if value is not None or name not in ("data", "against")}
    parsed = read_settings(EvalSettings, with_objects_named({**given, "model": model}))
    held_out, benchmarks = None if parsed.data else find_held_out(parsed), None
    parsed = held_out.settings_for(parsed) if held_out else parsed
    with ExitStack() as stack:
        asked = stack.enter_context(at_checkpoint(parsed))
        step = "" if parsed.checkpoint is None else f" (checkpoint {parsed.checkpoint})"
        is_sweep = Path(parsed.model, SWEEP).is_file() and not step
        task, others = read_task((asked.model if is_sweep else parsed.model) + step, asked, held_out), []
        for name in parsed.against:
            other = CheckpointSettings(model=name, trust_remote_code=parsed.trust_remote_code)
            others.append(read_other_task(name, stack.enter_context(at_checkpoint(other)), asked, task))
        with phase("loading the libraries"), importing():
            from tunefork._evaluation.evaluating import evaluate_models
        if parsed.benchmark:
            from tunefork._evaluation.benchmarks.running import Benchmarks

            benchmarks = Benchmarks(parsed)
        return evaluate_models(task, others, benchmarks, parsed.report)


def main(as_json: bool, **given: Any) -> int:
    """Measure a model or a run on held-out data, and say whether it is better than its base."""
    try:
        show(eval(**given), as_json, print_evaluation)
    except KeyboardInterrupt:
        say("The same command goes on from here.")
        raise
    return 0


def print_evaluation(result: Mapping[str, Any]) -> None:
    columns = {side: result[side] for side in ("base", "model") if result[side]}
    columns |= {f"other {number}": each for number, each in enumerate(result["against"], 1)}
    for side, metrics in columns.items():
        write(f"{side}: {metrics['name']}\n")
    records = describe_records(result["data"]) if result["data"] else "benchmarks"
    write(f"{records}, in {result['precision']} on {result['device']}\n\n")
    columns |= {
        f"{side}, on trained records": own["trained_on"] for side, own in columns.items() if "trained_on" in own
    }
    rows = [["", *columns]]
    for name in figure_names(result["model"]):
        rows.append([label_of(result["kind"], name), *(_cell(metrics, name) for metrics in columns.values())])
        rows.append(["  95% interval", *(_bounds(metrics["intervals"].get(name)) for metrics in columns.values())])
    write_table(rows)
    if labels := result["model"].get("labels"):
        rows = [["label", "precision", "recall", "F1", "records"]]
        for label, own in labels.items():
            rows.append([label, *(f"{own[name]:.4f}" for name in ("precision", "recall", "f1")), f"{own['count']:,}"])
        write("\n")
        write_table(rows)
    if labels and len(labels) <= _MOST_LABELS_ACROSS:
        confusion = result["model"]["confusion"]
        header = ["answer \\ reply", *next(iter(confusion.values()))]
        write("\n")
        write_table([header, *([answer, *map(str, row.values())] for answer, row in confusion.items())])
    for number, verdict in enumerate(result["verdicts"]):
        write("\n" * (not number) + verdict["text"] + "\n")
    if "report" in result:
        write(f"The page is {result['report']}.\n")


def _cell(metrics: Mapping[str, Any], name: str) -> str:
    if name not in metrics:
        return "-"
    return "no figure" if metrics[name] is None else f"{metrics[name]:,.4f}"


def _bounds(interval: list[float] | None) -> str:
    return "{:,.3f} to {:,.3f}".format(*interval) if interval else "-"
