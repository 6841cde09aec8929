"""The metrics of a classifier, an embedding model and a reranker, from their outputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tunefork._core.heads import Head
from tunefork._core.sequences import Example
from tunefork._evaluation.labels import Indices, label_metrics, probability_metrics
from tunefork._objectives.rerank import relevance_of
from tunefork._runs.intervals import Floats, Observation, Statistic, means_of

_TOP = 10
NDCG = f"ndcg@{_TOP}"
_QUERIES_AT_ONCE = 256


def prediction_of(head: Head, output: np.ndarray) -> dict[str, Any]:
    """As a line of `predict` has it, from what the model gives for one sequence."""
    if head.kind in ("vector", "number"):
        return {"prediction": output.tolist()}
    shares = np.exp(_log_shares(head, output.astype(np.float64)))
    if head.kind == "relevance":
        return {"prediction": float(shares)}
    several = [label for label, share in zip(head.labels, shares, strict=True) if share > 0.5]
    prediction = several if head.kind == "labels" else head.labels[shares.argmax()]
    return {"prediction": prediction, "probabilities": dict(zip(head.labels, shares.tolist(), strict=True))}


def _log_shares(head: Head, outputs: Floats) -> Floats:
    if head.kind == "label":
        return outputs - np.logaddexp.reduce(outputs, axis=-1, keepdims=True)
    return -np.logaddexp(0, -outputs)


def classifier_metrics(head: Head, examples: Sequence[Example], outputs: Floats) -> dict[str, Any]:
    rows = np.array([each.row for each in examples])
    targets = np.stack([head.target_of(each.asked.columns["label"]) for each in examples])
    if head.kind == "label":
        answers, replies = ([head.labels[index] for index in each] for each in (targets, outputs.argmax(1)))
        found = probability_metrics(rows.tolist(), targets, _log_shares(head, outputs))
        return found | label_metrics(rows.tolist(), answers, replies, head.labels)
    return _number_metrics(rows, targets, outputs) if head.kind == "number" else _set_metrics(rows, targets, outputs)


def _means(rows: Indices, by_name: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return means_of((name, *each, 1) for name, values in by_name.items() for each in zip(rows, values, strict=True))


def _number_metrics(rows: Indices, targets: Floats, outputs: Floats) -> dict[str, Any]:
    errors = np.abs(outputs - targets)

    def correlation(one: Floats, other: Floats) -> Statistic:
        def function(weights: Indices) -> float:
            a, b = (each - np.average(each, weights=weights) for each in (one, other))
            spread = np.sqrt((weights @ a**2) * (weights @ b**2))
            return float(weights @ (a * b) / spread) if spread else np.nan

        return Statistic(rows, function, -errors)

    return _means(rows, {"absolute_error": errors, "loss": errors**2}) | {
        "pearson": correlation(targets, outputs),
        "spearman": correlation(_ranks(targets), _ranks(outputs)),
    }


def _ranks(values: Floats) -> Floats:
    """Ties share their mean rank."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[which]


def _set_metrics(rows: Indices, targets: Floats, logits: Floats) -> dict[str, Any]:
    """`accuracy` asks for exactly the record's labels."""
    said = (logits > 0) * 1.0
    right, both = 2 * said * targets, said + targets

    def macro_f1(weights: Indices) -> float:
        is_asked = weights @ targets > 0
        return float(np.mean((weights @ right)[is_asked] / (weights @ both)[is_asked])) if is_asked.any() else np.nan

    losses = (np.logaddexp(0, logits) - targets * logits).mean(1)
    return {
        **_means(rows, {"accuracy": (said == targets).all(1), "loss": losses}),
        **means_of(("micro_f1", *each) for each in zip(rows, right.sum(1), both.sum(1), strict=True)),
        "macro_f1": Statistic(rows, macro_f1, (said == targets).mean(1)),
    }


def retrieval_metrics(examples: Sequence[Example], vectors: Sequence[Floats]) -> dict[str, Any]:
    """Each distinct query searches all the documents of the data. `vectors` has a matrix for each example."""
    documents: dict[int, Floats] = {}
    queries: dict[int, tuple[int, Floats]] = {}
    positives: defaultdict[int, set[int]] = defaultdict(set)
    for example, own in zip(examples, vectors, strict=True):
        query, *keys = example.asked.columns["keys"]
        queries.setdefault(query, (example.row, own[0]))
        positives[query].add(keys[0])
        documents |= dict(zip(keys, own[1:], strict=True))
    number_of, corpus = {key: number for number, key in enumerate(documents)}, unit(np.stack([*documents.values()]))
    observations: list[Observation] = []
    for start in range(0, len(asked := list(queries)), _QUERIES_AT_ONCE):
        some = asked[start : start + _QUERIES_AT_ONCE]
        for query, scores in zip(some, unit(np.stack([queries[key][1] for key in some])) @ corpus.T, strict=True):
            gains = np.zeros(len(corpus))
            gains[[number_of[key] for key in positives[query]]] = 1
            if query in number_of and query not in positives[query]:  # A query does not compete with itself.
                scores[number_of[query]] = -np.inf
            observations += _ranking(queries[query][0], scores, gains)
    return means_of(observations) | {"documents": len(corpus)}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def reranking_metrics(examples: Sequence[Example], logits: Sequence[Floats]) -> dict[str, Any]:
    """A query's candidates are those of all its records. Only a query with better and worse ones is ranked."""
    candidates: defaultdict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
    rows: dict[int, int] = {}
    observations: list[Observation] = []
    for example, own in zip(examples, logits, strict=True):
        (query, *keys), gains = example.asked.columns["keys"], relevance_of(example)
        rows.setdefault(query, example.row)
        candidates[query] |= dict(zip(keys, zip(own, gains, strict=True), strict=True))
        observations.append(("loss", rows[query], float((np.logaddexp(0, own) - gains * own).sum()), len(own)))
    for query, found in candidates.items():
        scores, gains = np.array([*found.values()]).T
        observations += _ranking(rows[query], scores, gains) if np.ptp(gains) else ()
    # Among so few candidates, any model would find them all.
    has_few = all(len(found) <= _TOP for found in candidates.values())
    return means_of(each for each in observations if not (has_few and each[0] == f"recall@{_TOP}"))


def _ranking(row: int, scores: Floats, gains: Floats) -> Iterator[Observation]:
    """A tie goes against the model. With graded scores, the relevant documents are those with the highest."""
    top = np.flatnonzero(scores >= np.partition(scores, -min(_TOP, len(scores)))[-min(_TOP, len(scores))])
    found = gains[top[np.lexsort((gains[top], -scores[top]))]][:_TOP]
    discounts, is_hit = 1 / np.log2(np.arange(len(found)) + 2), found == gains.max()
    values = {
        NDCG: found @ discounts / (np.sort(gains[gains > 0])[::-1][:_TOP] @ discounts[: (gains > 0).sum()]),
        f"mrr@{_TOP}": is_hit.any() / (is_hit.argmax() + 1),
        **{f"recall@{k}": is_hit[:k].sum() / (gains == gains.max()).sum() for k in (1, _TOP)},
    }
    return ((name, row, float(value), 1) for name, value in values.items())
