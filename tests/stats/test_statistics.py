import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from lawful_prereg.stats import statistics as ours
from lawful_prereg.stats.arrays import Undefined
from lawful_prereg.stats.multiplicity import adjust

RNG = np.random.default_rng(0)
X, Y = RNG.integers(-3, 6, size=(2, 30)) / 10  # Many ties.
SIDES = (np.arange(30) % 3 == 0).astype(np.int64)
SAID, TRUE = RNG.integers(3, size=(2, 30))
VOTES = RNG.multinomial(5, [0.5, 0.3, 0.2], size=30)


def kappa(votes):
    ratings = [np.repeat(np.arange(len(row)), row) for row in votes]
    agree = [a == b for r in ratings for i, a in enumerate(r) for b in r[:i]]
    everyone = np.concatenate(ratings)
    chance = np.mean(everyone[:, None] == everyone)
    return (np.mean(agree) - chance) / (1 - chance)


CASES = {
    "mean": (ours.Mean, np.mean, X),
    "median": (ours.Median, np.median, X),
    "difference": (ours.Difference, lambda x, s: x[s == 1].mean() - x[s == 0].mean(), X, SIDES),
    "auc": (ours.Auc, lambda x, s: metrics.roc_auc_score(s, x), X, SIDES),
    "spearman": (ours.Spearman, lambda x, y: stats.spearmanr(x, y).statistic, X, Y),
    "accuracy": (ours.Accuracy, metrics.accuracy_score, SAID, TRUE),
    "macro_f1": (ours.MacroF1, lambda p, t: metrics.f1_score(t, p, average="macro"), SAID, TRUE),
    "kappa": (ours.FleissKappa, kappa, VOTES),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "draws"), [(np.int16, 8), (np.int16, 5), (np.int64, 3)])
def test_a_statistic_of_counts_is_the_oracle_on_the_repeated_units(name, dtype, draws):
    kind, oracle, *data = CASES[name]
    counts = np.random.default_rng(1).integers(4, size=(30, draws)).astype(dtype)
    expected = [oracle(*(np.repeat(d, c, axis=0) for d in data)) for c in counts.T]
    assert kind(*data).weighted(counts) == pytest.approx(expected, abs=1e-12)
    assert kind(*data).estimate() == pytest.approx(oracle(*data), abs=1e-12)


@pytest.mark.parametrize("name", ["difference", "auc", "spearman", "accuracy", "macro_f1"])
def test_a_relabelled_statistic_is_the_oracle_on_the_moved_labels(name):
    kind, oracle, values, labels = CASES[name]
    orders = np.random.default_rng(2).random((6, 30)).argsort()
    statistic = kind(values, labels)
    expected = [oracle(values, labels[order]) for order in orders]
    assert statistic.relabelled(statistic.labels[orders]) == pytest.approx(expected, abs=1e-12)


def test_values_that_differ_by_rounding_tie():
    assert ours.Auc(np.array([0.1 + 0.2, 0.3]), np.array([1, 0])).estimate() == 0.5
    assert ours.Mean(np.array([0.1, 0.2, -0.3])).estimate() == 0
    assert ours.Median(np.array([1e-3, 2e-3, 1e15])).estimate() == 2e-3


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["mean", "median", "difference", "auc", "spearman"])
def test_a_value_that_is_not_finite_is_an_error(name, bad):
    kind, _, values, *rest = CASES[name]
    with pytest.raises(Undefined, match="finite"):
        kind(np.append(values[1:], bad), *rest)


def test_a_statistic_without_meaning_is_an_error():
    for statistic in (
        ours.Spearman(X, np.ones(30)),
        ours.Auc(X, np.ones(30, dtype=np.int64)),
        ours.FleissKappa(np.array([[3, 0], [3, 0]])),
    ):
        with pytest.raises(Undefined):
            statistic.estimate()


def test_adjustments_agree_with_scipy_and_the_definition():
    p = np.array([0.04, 0.001, 0.04, 0.5, 0.012, 0.9, 0.02])
    assert adjust(p, "benjamini_hochberg") == pytest.approx(stats.false_discovery_control(p))
    holm = [min(max(q * (p >= q).sum() for q in p if q <= own), 1) for own in p]
    assert adjust(p, "holm") == pytest.approx(holm)
