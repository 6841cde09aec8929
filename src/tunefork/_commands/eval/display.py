"""An evaluation as a person reads it."""

from collections.abc import Mapping
from typing import Any

from tunefork._core.terminal import write, write_table
from tunefork._data.account import counted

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


def print_evaluation(result: Mapping[str, Any]) -> None:
    columns = {side: result[side] for side in ("base", "model") if result[side]}
    for side, metrics in columns.items():
        write(f"{side}: {metrics['name']}\n")
    write(f"{counted(result['data']['kept'])}, in {result['precision']} on {result['device']}\n\n")
    rows = [["", *columns]]
    # The reward's figures repeat the metrics, but for their weighted sum.
    hidden = ("name", "samples", "labels", "confusion", "reward/")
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


def _cell(metrics: Mapping[str, Any], name: str) -> str:
    if name not in metrics:
        return "-"
    return "not finite" if metrics[name] is None else f"{metrics[name]:,.4f}"
