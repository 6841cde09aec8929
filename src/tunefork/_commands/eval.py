"""`eval`: a model's metrics on held-out data, beside its base's."""

from collections.abc import Mapping
from typing import Any

from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.terminal import show, write, write_table
from tunefork._data.account import counted
from tunefork._evaluation.settings import EvalSettings
from tunefork._evaluation.task import read_task
from tunefork._job.checkpoints import at_checkpoint
from tunefork._job.objects import with_objects_named

_LABELS = {
    "pairs": {
        "accuracy": "accuracy by likelihood",
        "accuracy_per_token": "accuracy by likelihood per token",
        "implicit_accuracy": "accuracy by implicit reward",
        "chosen_loss": "loss on chosen replies",
        "rejected_loss": "loss on rejected replies",
        "loss": "the run's own loss",
    },
    "labels": {
        "implicit_accuracy": "accuracy by implicit reward",
        "chosen_loss": "loss on good replies",
        "rejected_loss": "loss on bad replies",
        "loss": "the run's own loss",
    },
    "scores": {"accuracy": "accuracy by score", "chosen_reward": "chosen score", "rejected_reward": "rejected score"},
    "rewards": {
        "no_reward": "share with no reward",
        "completion_length": "tokens a reply",
        "cut_off": "share cut off",
        "turns": "turns an episode",
        "tool_calls": "calls an episode",
        "failed_calls": "failed calls an episode",
    },
}


@with_keywords_of(EvalSettings)
@phase("starting")
def eval(model: FilePath, **settings: Any) -> dict[str, Any]:
    """Measure a model or a run on `data`, beside its base. Returns what `--json` prints.

    Takes the options of `tunefork eval` as keywords. `data` may also be a list of dicts, and `metric` a function.
    """
    parsed = read_settings(EvalSettings, with_objects_named({**settings, "model": model}))
    with at_checkpoint(parsed) as asked:
        task = read_task(asked)
        with phase("loading the libraries"), importing():
            from tunefork._evaluation.evaluating import evaluate_model

        step = "" if parsed.checkpoint is None else f" (checkpoint {parsed.checkpoint})"
        return evaluate_model(task, parsed.model + step)


def main(as_json: bool, **given: Any) -> int:
    """Measure a model or a run on held-out data, beside its base model."""
    show(eval(**given), as_json, print_evaluation)
    return 0


def print_evaluation(result: Mapping[str, Any]) -> None:
    columns = {side: result[side] for side in ("base", "model") if result[side]}
    for side, metrics in columns.items():
        write(f"{side}: {metrics['name']}\n")
    write(f"{_records(result['data'])}, in {result['precision']} on {result['device']}\n\n")
    if "trained_on" in result["model"]:
        columns |= {f"{side}, on trained records": metrics["trained_on"] for side, metrics in columns.items()}
    rows = [["", *columns]]
    hidden = ("name", "samples", "labels", "confusion", "trained_on")
    for name in (name for name in result["model"] if not name.startswith(hidden)):
        label = _LABELS.get(result["kind"], {}).get(name, name if "/" in name else name.replace("_", " "))
        rows.append([label, *(_cell(metrics, name) for metrics in columns.values())])
    write_table(rows)
    if labels := result["model"].get("labels"):
        rows = [["label", "precision", "recall", "F1", "records"]]
        for label, own in labels.items():
            rows.append([label, *(f"{own[name]:.4f}" for name in ("precision", "recall", "f1")), f"{own['count']:,}"])
        write("\n")
        write_table(rows)
        confusion = result["model"]["confusion"]
        header = ["answer \\ reply", *next(iter(confusion.values()))]
        write("\n")
        write_table([header, *([answer, *map(str, row.values())] for answer, row in confusion.items())])


def _records(data: Mapping[str, Any]) -> str:
    """What the figures are of, and what they leave out."""
    kept, trained = data["kept"], data["trained_on"] or 0
    scored = f"{counted(kept)}, all of which the run trained on" if trained == kept else counted(kept - trained)
    others = {
        "more that the run trained on are shown apart": trained * (trained < kept),
        "cut": data["cut"],
        "left out": data["dropped"] + data["skipped"],
    }
    notes = ", ".join(f"{count:,} {fate}" for fate, count in others.items() if count)
    if data["trained_on"] is None:
        scored += ", of which the model may have trained on some"
    return f"{scored} ({notes})" if notes else scored


def _cell(metrics: Mapping[str, Any], name: str) -> str:
    if name not in metrics:
        return "-"
    return "not finite" if metrics[name] is None else f"{metrics[name]:,.4f}"
