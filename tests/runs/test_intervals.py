"""Intervals, against scipy and scikit-learn, and by how often they cover the truth. `pytest -s` shows how often."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from tunefork._evaluation.labels import label_metrics, probability_metrics
from tunefork._runs.intervals import Mean, interval, is_beyond_noise, versus


def mean(values, counts=1):
    counts = np.broadcast_to(counts, len(values)).astype(float)
    return Mean(np.arange(len(values)), np.asarray(values) * counts, counts)


def turns(chance, n, lift=0):
    counts = chance.randint(1, 7, n)
    return mean(chance.binomial(counts, chance.beta(0.6 + lift, 0.4, n)) / counts, counts)


def losses(chance, n):
    lengths = chance.geometric(1 / 60, n) + 3
    return mean(chance.lognormal(0.3, 0.4, n), lengths)


def right_or_wrong(chance, n, cells):
    """`cells` are the chances that both are right, the model alone, the other alone, and neither."""
    cell = chance.choice(4, n, p=cells)
    return mean(cell < 2), mean(cell % 2 == 0)


def graded(chance, n):
    ease = chance.normal(size=n)
    return [mean(1 / (1 + np.exp(-ease - lift - chance.normal(0, 0.7, n)))) for lift in (0.4, 0)]


def two_losses(chance, n):
    base = losses(chance, n)
    return mean(base.scores * chance.lognormal(-0.1, 0.1, n), base.counts), base


def classified(chance, n, sharpness=1.5):
    margins = chance.normal(0, 1.5, n)
    answers = (chance.random(n) < 1 / (1 + np.exp(-margins))).astype(int)
    return answers, -np.logaddexp(0, np.stack([margins, -margins], 1) * sharpness)


def of_probabilities(name):
    return lambda chance, n: probability_metrics(np.arange(n), *classified(chance, n)).get(name) or mean([np.nan])


def macro_f1(chance, n):
    answers = chance.choice([*"abc"], n, p=[0.5, 0.3, 0.2])
    replies = np.where(chance.random(n) < 0.6, answers, chance.choice([*"abc"], n))
    return label_metrics(np.arange(n), answers.tolist(), replies.tolist())["macro_f1"]


CASES = {
    **{f"accuracy of {p}": lambda chance, n, p=p: mean(chance.random(n) < p) for p in (0.05, 0.3, 0.5, 0.7, 0.9)},
    "turns of one record": turns,
    "a graded score": lambda chance, n: graded(chance, n)[0],
    "a loss per token": losses,
    "a reward model's score": lambda chance, n: mean(chance.normal(-1, 2, n)),
    "a gain in accuracy": lambda chance, n: right_or_wrong(chance, n, [0.35, 0.35, 0.05, 0.25]),
    "a small gain in accuracy": lambda chance, n: right_or_wrong(chance, n, [0.8, 0.06, 0.03, 0.11]),
    "no gain in accuracy": lambda chance, n: right_or_wrong(chance, n, [0.5, 0.15, 0.15, 0.2]),
    "a gain in a graded score": graded,
    "a gain in loss": two_losses,
}
RESAMPLED = {"macro F1": macro_f1, **{name: of_probabilities(name) for name in ("roc_auc", "calibration_error")}}


def coverage(draw, n, trials):
    chance = np.random.RandomState(0)
    whole = draw(chance, 300_000)
    if isinstance(whole, tuple | list):
        truth, bounds = whole[0].value - whole[1].value, lambda: versus(*draw(chance, n))["interval"]
    else:
        truth, bounds = whole.value, lambda: interval(draw(chance, n))
    share = np.mean([low <= truth <= high for low, high in filter(None, (bounds() for _ in range(trials)))])
    print(f" {share:.1%} at {n}", end="")
    return share


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(every=3)
def test_intervals_cover_the_truth_as_often_as_they_say(name):
    assert 0.93 <= coverage(CASES[name], 200, 2000) <= 0.97
    assert coverage(CASES[name], 20, 2000) >= 0.9


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RESAMPLED)
def test_so_do_those_of_the_bootstrap(name):
    # The calibration error's lower end allows for the worst that noise could add, so it errs on the safe side.
    assert 0.93 <= coverage(RESAMPLED[name], 200, 500) <= (1 if name == "calibration_error" else 0.97)
    assert coverage(RESAMPLED[name], 20, 500) >= 0.9


@pytest.mark.parametrize(("right", "n"), [(14, 20), (0, 5), (200, 200), (1, 1)])
def test_a_share_gets_wilsons_interval(right, n):
    expected = stats.binomtest(right, n).proportion_ci(method="wilson")
    assert interval(mean(np.arange(n) < right)) == pytest.approx(list(expected))


@pytest.mark.parametrize("n", [2, 3, 10, 5000])
def test_other_scores_get_students(n):
    one, other = np.random.RandomState(0).normal(-3, 2, (2, n))
    assert interval(mean(one)) == pytest.approx(list(stats.ttest_1samp(one, 0).confidence_interval()), rel=1e-4)
    found = versus(mean(one), mean(other))["interval"]
    assert found == pytest.approx(list(stats.ttest_rel(one, other).confidence_interval()), rel=1e-4)


def test_a_records_turns_count_as_one():
    once = [(row, row % 2, 1) for row in range(20)]
    assert interval(Mean.of(once * 10)) == interval(Mean.of(once))
    assert versus(Mean.of(once * 10), mean(np.zeros(20)))["better"] == 10


def test_rounding_and_a_few_wins_are_noise_and_only_common_records_are_compared():
    base = losses(np.random.RandomState(0), 200)
    rounded = versus(mean(base.scores * (1 - 1e-6), base.counts), base, lower_is_better=True)
    assert (is_beyond_noise(rounded), rounded["better"]) == (False, 0)
    found = [is_beyond_noise(versus(mean(np.arange(20) < wins), mean(np.zeros(20)))) for wins in (0, 1, 5, 6)]
    assert found == [False, False, False, True]
    assert not is_beyond_noise(versus(mean(np.ones(3)), mean(np.zeros(3))))
    assert interval(mean(np.full(4, 0.5)), is_unbounded=True) == [0.5, 0.5]
    assert versus(mean([1, 1, 0]), Mean.of([(1, 0, 1), (2, 0, 1), (0, 0, 0)]))["difference"] == 0.5


def test_label_metrics_are_scikit_learns_and_a_hand_calculation():
    answers, log_shares = classified(np.random.RandomState(0), 50)
    log_shares[:20] = log_shares[0]  # Ties.
    found, replies = probability_metrics(np.arange(50), answers, log_shares), log_shares.argmax(1)
    assert found["roc_auc"].value == pytest.approx(roc_auc_score(answers, log_shares[:, 1]))
    named = label_metrics(np.arange(50), [*map(str, answers)], [*map(str, replies)])
    assert named["macro_f1"].value == pytest.approx(f1_score(answers, replies, average="macro"))
    shares = np.log([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65]])
    error = probability_metrics(range(3), np.array([0, 1, 1]), shares)["calibration_error"]
    assert error.value == pytest.approx(2 / 3 * 0.45 + 1 / 3 * 0.35)
