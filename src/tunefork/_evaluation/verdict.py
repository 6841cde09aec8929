"""From each model's findings to `eval`'s result: the figures, their intervals, and how the models compare."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunefork._data.account import counted
from tunefork._runs.intervals import Mean, Measure, interval, is_beyond_noise, versus

if TYPE_CHECKING:
    from tunefork._evaluation.benchmarks.running import Benchmarks
    from tunefork._evaluation.measuring import Findings

# Of a metric that has no direction, such as a length, the higher value counts as `better`.
_LOWER_IS_BETTER = {"loss", "chosen_loss", "calibration_error", "cut_off", "no_reward", "failed_calls", "off_center"}
_LOWER_IS_BETTER |= {"bradley_terry", "absolute_error"}
_CUT_OFF_TO_NAME = 0.05
_UNBOUNDED = {"loss", "chosen_loss", "rejected_loss", "margin", "chosen_reward", "rejected_reward", "bradley_terry"}
_UNBOUNDED |= {"absolute_error"}
_PER_TOKEN = {
    "replies": ("loss",),
    "pairs": ("chosen_loss", "rejected_loss"),
    "labels": ("chosen_loss", "rejected_loss"),
}
_HEADLINES = {
    "replies": ["loss"],
    "pairs": ["accuracy", "loss"],
    "labels": ["loss", "chosen_loss"],
    "scores": ["accuracy"],
    **{kind: ["accuracy"] for kind in ("choices", "classes")},
    "label_sets": ["micro_f1"],
    "numbers": ["absolute_error"],
    "retrieval": ["ndcg@10"],
    "reranking": ["ndcg@10", "loss"],
}
_NO_FIGURES = {"name", "samples", "labels", "label_intervals", "confusion", "trained_on", "is_all_trained"}
_NO_FIGURES |= {"intervals", "versus", "documents"}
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
    "choices": {"roc_auc": "ROC area", "loss": "loss on the right choice"},
}


class Evaluated(NamedTuple):
    name: str
    findings: "Findings"
    # On the records that the model, or for a base the run, has trained on.
    trained_on: "Findings | None"
    is_all_trained: bool


def result_of(
    kind: str,
    model: Evaluated,
    base: Evaluated | None,
    against: Sequence[Evaluated],
    benchmarks: "Benchmarks | None",
) -> dict[str, Any]:
    def figures(each: Evaluated) -> dict[str, Any]:
        apart = {"trained_on": _figures(kind, each.trained_on)} if each.trained_on else {}
        return {"name": each.name, **_figures(kind, each.findings), **apart}

    def compared(other: Evaluated) -> dict[str, Any]:
        own, theirs = model.findings.measures, other.findings.measures
        found = {
            name: versus(own[name], theirs[name], _is_lower(name, benchmarks), name in _UNBOUNDED)
            for name in own
            if name in theirs and are_comparable(kind, name, own[name], theirs[name])
        }
        if kind == "replies" and (loss := found.get("loss")):
            found["perplexity"] = _as_perplexity(loss, theirs["loss"].value)
        return figures(other) | {"versus": {name: each for name, each in found.items() if each}}

    result = {
        "model": figures(model),
        "base": base and compared(base),
        "against": [compared(each) | {"is_all_trained": each.is_all_trained} for each in against],
    }
    return result | {"verdicts": _verdicts(kind, result, model.is_all_trained, benchmarks)}


def _is_lower(name: str, benchmarks: "Benchmarks | None") -> bool:
    return benchmarks.lower_is_better(name) if benchmarks and name.startswith("benchmark/") else is_lower_better(name)


def is_lower_better(name: str) -> bool:
    """Of any metric but a benchmark's."""
    return name in _LOWER_IS_BETTER or name.endswith("/unread")


def _figures(kind: str, findings: "Findings") -> dict[str, Any]:
    values = {name: each.value for name, each in findings.measures.items()}
    intervals = {name: interval(each, name in _UNBOUNDED) for name, each in findings.measures.items()}
    if kind == "replies":
        values = {"loss": values["loss"], "perplexity": _exp(values["loss"])} | values
        intervals["perplexity"] = intervals["loss"] and _finite(list(map(_exp, intervals["loss"])))
    # JSON has no NaN and no infinity.
    values_or_none = {name: value if math.isfinite(value) else None for name, value in values.items()}
    return {**values_or_none, **findings.tables, "intervals": intervals}


def are_comparable(kind: str, name: str, one: Measure, other: Measure) -> bool:
    """A loss per token is lower with a tokenizer that makes more tokens, so such models cannot be compared by it."""
    if name not in _PER_TOKEN.get(kind, ()) or not (isinstance(one, Mean) and isinstance(other, Mean)):
        return True
    return np.allclose(one.on(other.rows).counts, other.on(one.rows).counts)


def _as_perplexity(loss: Mapping[str, Any], other: float) -> dict[str, Any] | None:
    """The ratio of two perplexities follows from the difference of their losses."""
    found = _finite([_exp(other + each) - _exp(other) for each in (loss["difference"], *(loss["interval"] or ()))])
    return {**loss, "difference": found[0], "interval": found[1:] or None} if found else None


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def _finite(values: list[float]) -> list[float] | None:
    return values if all(map(math.isfinite, values)) else None


def figure_names(figures: Mapping[str, Any]) -> list[str]:
    return [name for name in figures if name not in _NO_FIGURES]


def headline_names(kind: str, figures: Mapping[str, Any]) -> list[str]:
    """The metrics that get a verdict. A metric's parts, such as `metric/tool_call/text`, get none."""
    named = [name for name in figures if name.startswith("metric/") and name.count("/") == 1]
    own = [name for name in _HEADLINES.get(kind, ["reward"] * (len(named) > 1)) if name in figures]
    return [*own, *named, *(name for name in figures if name.startswith("benchmark/"))]


def label_of(kind: str, name: str) -> str:
    return _LABELS.get(kind, {}).get(name, name if "/" in name else name.replace("_", " "))


def other_models(result: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Each after what a sentence calls it."""
    return [
        *[("the base", result["base"])] * bool(result["base"]),
        *((each["name"], each) for each in result["against"]),
    ]


def _verdicts(
    kind: str, result: Mapping[str, Any], is_all_trained: bool, benchmarks: "Benchmarks | None"
) -> list[dict[str, Any]]:
    verdicts = []
    for called, other in other_models(result):
        for name in headline_names(kind, result["model"]):
            # Among a group's many members, some would be beyond noise by chance alone.
            if name not in other or (benchmarks and name.startswith("benchmark/") and benchmarks.is_part(name)):
                continue
            label, comparison = label_of(kind, name), other["versus"].get(name)
            if comparison:
                is_gain = (comparison["difference"] < 0) == _is_lower(name, benchmarks)
                outcome = ("better" if is_gain else "worse") if is_beyond_noise(comparison) else "within noise"
                text = _sentence(called, label, comparison, outcome)
            else:
                is_measured = other[name] is not None and result["model"][name] is not None
                cause = "their tokens differ. Give a --metric" if is_measured else "one of them has no figure"
                outcome, text = "unknown", f"The model and {called} cannot be compared by {label}: {cause}."
            if not name.startswith("benchmark/"):
                text += " The model has trained on all these records." * is_all_trained
                text += f" {called} has trained on all these records." * other.get("is_all_trained", False)
                text += _on_cut_off(outcome, called, other.get("cut_off") or 0, result["model"].get("cut_off") or 0)
            verdicts.append({"metric": name, "other": other["name"], "outcome": outcome, "text": text})
    return verdicts


def _on_cut_off(outcome: str, other: str, theirs: float, own: float) -> str:
    """The default limit suits the run's replies, so a wordier model can lose by that alone."""
    loser, share, winners = (other, theirs, own) if outcome == "better" else ("the model", own, theirs)
    if outcome not in ("better", "worse") or share - winners < _CUT_OFF_TO_NAME:
        return ""
    return f" But {share:.0%} of the replies of {loser} were cut off: a higher --max-new-tokens may change this."


def _sentence(other: str, label: str, comparison: Mapping[str, Any], outcome: str) -> str:
    better, worse, records = (comparison[name] for name in ("better", "worse", "records"))
    if not (better or worse):
        return f"By {label}, the model and {other} tie on every record, so any difference is within noise."
    finding = f"the model is {outcome} than {other}, beyond noise"
    if outcome == "within noise":
        finding = f"the difference between the model and {other} is within noise"
    bounds = " (95% interval {:+.4f} to {:+.4f})".format(*comparison["interval"]) if comparison["interval"] else ""
    counts = f"It does better on {better:,} of {records:,} record{'s' * (records != 1)}, and worse on {worse:,}"
    return f"By {label}, {finding}: {comparison['difference']:+.4f}{bounds}. {counts}."


def describe_records(data: Mapping[str, Any]) -> str:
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
