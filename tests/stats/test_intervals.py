from itertools import product

import numpy as np
import pytest
from scipy import stats

from lawful_prereg.stats.intervals import (
    Scheme,
    clopper_pearson,
    mean_bootstrap,
    percentile_bootstrap,
)
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.stats.statistics import Auc, Mean, Median, Spearman

X, Y = np.random.default_rng(0).exponential(size=(2, 24)).round(1)
SIDES, CLUSTERS = (np.arange(24) % 3 == 0).astype(np.int64), np.arange(24) % 7
DRAWS = 30_000


def of_means(values, sides=None, scheme=None, studentized=True, draws=DRAWS, name=0):
    scheme = scheme or Scheme(len(values), strata=sides)
    return mean_bootstrap(values, sides, scheme, 0.95, draws, RandomGenerator(name), studentized)


def of_any(statistic, scheme):
    return percentile_bootstrap(statistic, scheme, 0.95, DRAWS, RandomGenerator(0))


def assert_tails(limits, reference):
    """Each limit cuts off 2.5% of the reference, up to ties and Monte Carlo error."""
    for limit, share in ((limits.lower, 0.025), (limits.upper, 0.975)):
        assert np.mean(reference < limit - 1e-9) - 0.005 <= share
        assert np.mean(reference <= limit + 1e-9) + 0.005 >= share


def by_scipy(data, statistic, **options):
    options |= {"n_resamples": DRAWS, "method": "percentile", "rng": 1}
    return stats.bootstrap(data, statistic, **options).bootstrap_distribution


def test_percentile_intervals_agree_with_scipy():
    def auc(high, low, axis):
        return (np.sign(high[..., None] - low[..., None, :]) + 1).mean((-1, -2)) / 2

    def spearman(x, y, axis):
        return stats.pearsonr(*(stats.rankdata(v, axis=axis) for v in (x, y)), axis=axis).statistic

    groups, plain = (X[SIDES == 1], X[SIDES == 0]), Scheme(24)
    assert_tails(of_means(X, studentized=False), by_scipy((X,), np.mean))
    assert_tails(of_any(Median(X), plain), by_scipy((X,), np.median))
    assert_tails(of_any(Spearman(X, Y), plain), by_scipy((X, Y), spearman, paired=True))
    assert_tails(of_any(Auc(X, SIDES), Scheme(24, strata=SIDES)), by_scipy(groups, auc))
    differences = by_scipy(groups, lambda a, b, axis: a.mean(axis) - b.mean(axis))
    assert_tails(of_means(X, SIDES, studentized=False), differences)
    pooled = by_scipy(groups, lambda *both, axis: np.concatenate(both, axis).mean(axis))
    assert_tails(of_means(X, None, Scheme(24, strata=SIDES), studentized=False), pooled)


def test_the_studentized_interval_agrees_with_all_resamples_of_six():
    x = np.array([0.2, 1.9, 0.5, 3.1, 0.9, -0.4])
    every = np.array(list(product(x, repeat=6)))
    with np.errstate(divide="ignore"):
        pivots = (every.mean(1) - x.mean()) / every.std(1)
    assert_tails(of_means(x), x.mean() - pivots * x.std())


def test_the_studentized_difference_is_the_bootstrap_of_welchs_t():
    def welch(high, low, axis=-1):
        error = np.hypot(stats.sem(high, axis=axis), stats.sem(low, axis=axis))
        return high.mean(axis) - low.mean(axis), error

    rng, groups = np.random.default_rng(2), (X[SIDES == 1], X[SIDES == 0])
    estimate, error = welch(*groups)
    estimates, errors = welch(*(rng.choice(g, (DRAWS, len(g))) for g in groups))
    assert_tails(of_means(X, SIDES), estimate - (estimates - estimate) / errors * error)


@pytest.mark.parametrize("stages", [1, 2])
def test_cluster_bootstraps_agree_with_direct_resampling(stages):
    rng, sums = np.random.default_rng(3), np.zeros((DRAWS, 7))
    picked = rng.integers(7, size=sums.shape)
    for cluster in range(7):
        own, at = X[cluster == CLUSTERS], picked == cluster
        sums[at] = rng.choice(own, (at.sum(), len(own))).sum(1) if stages == 2 else own.sum()
    sizes, scheme = np.bincount(CLUSTERS)[picked], Scheme(24, CLUSTERS, stages=stages)
    assert_tails(of_means(X, None, scheme, studentized=False), (sums / sizes).mean(1))
    assert_tails(of_any(Mean(X), scheme), sums.sum(1) / sizes.sum(1))


@pytest.mark.parametrize(("hits", "trials"), [(0, 6), (6, 6), (18, 24), (1, 1000)])
def test_clopper_pearson_agrees_with_scipy(hits, trials):
    found = clopper_pearson(hits, trials, 0.9)
    expected = stats.binomtest(hits, trials).proportion_ci(0.9)
    assert (found.lower, found.upper) == pytest.approx(expected, abs=1e-10)


def test_six_units_need_the_studentized_interval():
    studies = np.random.default_rng(5).normal(size=(1000, 6))

    def coverage(studentized):
        found = [of_means(x, None, None, studentized, 499, i) for i, x in enumerate(studies)]
        return np.mean([limits.lower <= 0 <= limits.upper for limits in found])

    assert coverage(True) >= 0.93
    assert coverage(False) < 0.89


def test_constant_resamples_leave_a_limit_unbounded():
    """A third of these resamples are all ones."""
    found = of_means(np.array([1.0, 1, 1, 1, 1, 0]))
    assert (found.lower, found.degenerate) == (None, False)
    assert found.upper > 5 / 6


@pytest.mark.parametrize("values", [[0.0] * 6, [0.1] * 6, [0.3, 0.1 + 0.2] * 3])
def test_constant_data_is_degenerate(values):
    x = np.array(values)
    for found in (of_means(x), of_means(x, studentized=False), of_any(Median(x), Scheme(6))):
        assert (found.lower, found.upper, found.degenerate) == (None, None, True)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_an_interval_scales_with_its_data(scale):
    assert of_means(X * scale).lower / scale == pytest.approx(of_means(X).lower)


@pytest.mark.parametrize("hit", [0.1, 0.125, 0.3, 0.7, 1.1])
def test_a_limit_at_zero_is_exactly_zero(hit):
    """Over a third of the resamples miss the one value that is not zero."""
    values = np.append(np.zeros(49), hit)
    scheme = Scheme(50, clusters=np.arange(50) % 10, stages=2)
    assert of_means(values, scheme=scheme, studentized=False, draws=2000).lower == 0
