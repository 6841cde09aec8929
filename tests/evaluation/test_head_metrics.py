"""The metrics of classifiers, embedding models and rerankers, against scikit-learn, scipy and sums done by hand."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from tunefork._core.heads import Head
from tunefork._core.sequences import Example, Question, TokenSequence
from tunefork._evaluation.head_metrics import classifier_metrics, reranking_metrics, retrieval_metrics

NAMES = ["a", "b", "c"]
TEXT = TokenSequence(np.zeros(1, np.int32), np.ones(1, bool))


def example(row, label=None, keys=(0, 1)):
    return Example(row, [TEXT] * (len(keys) - 1), question=Question("", [], None, {"label": label, "keys": keys}, ""))


def classified(kind, labels, outputs):
    head = Head(kind=kind, labels=[] if kind == "number" else NAMES)
    return classifier_metrics(head, [example(*each) for each in enumerate(labels)], outputs)


def assert_has(found, expected):
    assert {name: found[name].value for name in expected} == pytest.approx(expected, rel=1e-5)


def test_one_label():
    chance = np.random.default_rng(0)
    wanted, logits = chance.integers(3, size=40), chance.normal(size=(40, 3))
    expected = {
        "accuracy": metrics.accuracy_score(wanted, logits.argmax(1)),
        "macro_f1": metrics.f1_score(wanted, logits.argmax(1), average="macro"),
        "loss": metrics.log_loss(wanted, special.softmax(logits, 1)),
    }
    assert_has(classified("label", [NAMES[each] for each in wanted], logits), expected)


def test_several_labels():
    chance = np.random.default_rng(0)
    wanted, logits = chance.random((40, 3)) < 0.3, chance.normal(size=(40, 3))
    expected = {f"{kind}_f1": metrics.f1_score(wanted, logits > 0, average=kind) for kind in ("micro", "macro")}
    expected["accuracy"] = metrics.accuracy_score(wanted, logits > 0)
    expected["loss"] = metrics.log_loss(wanted.ravel(), special.expit(logits).ravel())
    assert_has(classified("labels", [np.array(NAMES)[each].tolist() for each in wanted], logits), expected)


def test_numbers_with_ties():
    chance = np.random.default_rng(0)
    wanted = chance.integers(5, size=40) / 4
    said = (wanted + chance.normal(size=40)).round(1)
    expected = {
        "absolute_error": metrics.mean_absolute_error(wanted, said),
        "loss": metrics.mean_squared_error(wanted, said),
        "pearson": stats.pearsonr(wanted, said).statistic,
        "spearman": stats.spearmanr(wanted, said).statistic,
    }
    assert_has(classified("number", list(map(str, wanted)), said), expected)


def test_graded_scores_are_ranked_across_a_querys_records():
    chance = np.random.default_rng(0)
    gains, logits = chance.integers(5, size=(3, 15)) / 4, chance.normal(size=(3, 15))
    examples = [example(row, str(gain), (row // 15, 100 + row)) for row, gain in enumerate(gains.ravel())]
    assert_has(reranking_metrics(examples, logits.reshape(-1, 1)), {"ndcg@10": metrics.ndcg_score(gains, logits, k=10)})


def test_a_tie_goes_against_a_reranker_and_few_candidates_have_no_recall_at_10():
    found = reranking_metrics([example(0, keys=(0, 1, 2, 3))], [np.zeros(3)])
    assert_has(found, {"mrr@10": 1 / 3, "ndcg@10": 1 / 2, "recall@1": 0, "loss": np.log(2)})
    assert "recall@10" not in found


def test_a_query_searches_all_documents_but_itself():
    # Query 1 finds 11, 12, 10 in this order, and wants 10 and 11. Query 2 wants 12, and query 11 wants 10.
    degrees = {1: 0, 2: 25, 10: 50, 11: 10, 12: 30}
    vector = {
        key: key * np.array([np.cos(np.radians(each)), np.sin(np.radians(each))]) for key, each in degrees.items()
    }
    pairs = [(1, 10), (1, 11), (2, 12), (11, 10)]
    found = retrieval_metrics(
        [example(row, keys=keys) for row, keys in enumerate(pairs)],
        [np.stack([vector[key] for key in keys]) for keys in pairs],
    )
    second = 1 / np.log2(3)
    ndcg = (1.5 / (1 + second) + 1 + second) / 3
    assert_has(found, {"recall@1": 1.5 / 3, "recall@10": 1, "mrr@10": 2.5 / 3, "ndcg@10": ndcg})
    assert found["documents"] == 3
