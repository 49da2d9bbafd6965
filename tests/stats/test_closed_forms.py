"""Intervals and tests in closed form, against SciPy, brute force and simulation."""

import itertools

import numpy as np
import pytest
from scipy import stats

from lawful_prereg.stats import scores, statistics, student
from lawful_prereg.stats.dependence import OneWay, TwoWay
from lawful_prereg.stats.permutations import permutation
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.stats.statistics import Auc, Difference, Mean, Median, Ratio

ALTERNATIVES = ("greater", "less", "two_sided")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def independent(units, sides=None):
    return OneWay(np.arange(units), sides)


def span(limits):
    return limits.lower, limits.upper


@pytest.mark.parametrize("alternative", ALTERNATIVES)
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_t_is_scipys_one_sample_and_welch(rng, alternative, scale):
    x, sides = rng.normal(size=11), np.repeat([1, 0], [4, 7])
    side = alternative.replace("_", "-")
    one = Mean(x * scale), independent(11)
    two = Difference(x * scale, sides), independent(11, sides)
    expected = stats.ttest_1samp(x, 0.2, alternative=side).pvalue
    assert student.t_test(*one, 0.2 * scale, alternative).p == pytest.approx(expected)
    expected = stats.ttest_ind(x[:4], x[4:], equal_var=False, alternative=side).pvalue
    assert student.t_test(*two, 0, alternative).p == pytest.approx(expected)
    oracles = stats.ttest_1samp(x, 0), stats.ttest_ind(x[:4], x[4:], equal_var=False)
    for ours, oracle in zip((one, two), oracles, strict=True):
        found = np.array(span(student.t_interval(*ours, 0.9))) / scale
        assert found == pytest.approx(oracle.confidence_interval(0.9))


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_constant_values_give_no_t_interval_and_no_evidence(value):
    constant = Mean(np.full(7, value)), independent(7)
    assert student.t_interval(*constant, 0.95).degenerate
    assert student.t_test(*constant, -1, "greater").p == 1
    assert student.bootstrap_t_test(constant[0], -1, "greater", 200, RandomGenerator(0)).p == 1
    assert student.t_interval(Mean(np.ones(1)), independent(1), 0.95).too_few


@pytest.mark.parametrize("sign", [1, -1])
def test_a_ratios_limits_are_where_scipys_t_test_of_the_residuals_rejects(rng, sign):
    gap = sign * rng.normal(2, 1.2, 12)
    y = rng.normal(0.8 * gap, 0.5)
    ratio = Ratio(y, gap), independent(12)
    assert ratio[0].estimate() == pytest.approx(y.mean() / gap.mean())
    for limit in span(student.t_interval(*ratio, 0.95)):
        assert stats.ttest_1samp(y - limit * gap, 0).pvalue == pytest.approx(0.05)
    expected = stats.ttest_1samp(sign * (y - 0.6 * gap), 0, alternative="greater").pvalue
    assert student.t_test(*ratio, 0.6, "greater").p == pytest.approx(expected)
    near_zero = Ratio(y, gap - 0.99 * gap.mean())
    assert span(student.t_interval(near_zero, independent(12), 0.95)) == (None, None)


def test_influence_is_the_derivative_by_a_units_count(rng):
    x, y = rng.integers(8, size=(2, 15)) + 1.0
    sides, (said, truth) = np.arange(15) % 2, rng.integers(3, size=(2, 15))
    counts = 10**4 + np.column_stack([np.eye(15, dtype=np.int64), -np.eye(15, dtype=np.int64)])
    for statistic in (
        Mean(x),
        Ratio(x, y),
        Difference(x, sides),
        Auc(x, sides),
        statistics.Spearman(x, y),
        statistics.Accuracy(said, truth),
        statistics.MacroF1(said, truth),
        statistics.FleissKappa(rng.multinomial(4, [0.5, 0.3, 0.2], 15)),
    ):
        more, fewer = statistic.weighted(np.ascontiguousarray(counts)).reshape(2, -1)
        assert statistic.influence() == pytest.approx((more - fewer) * 10**4 / 2, abs=1e-7)


def test_equal_clusters_give_the_t_interval_of_their_means(rng):
    x = rng.normal(size=(6, 4))
    limits = student.t_interval(Mean(x.ravel()), OneWay(np.repeat(np.arange(6), 4)), 0.95)
    assert span(limits) == pytest.approx(stats.ttest_1samp(x.mean(1), 0).confidence_interval())


def test_strata_take_their_differences_out_of_the_variance(rng):
    strata = np.repeat([0, 1], [4, 8])
    x = rng.normal(size=12) + 100 * strata
    found = OneWay(np.arange(12), strata=strata).variance(Mean(x).influence())
    assert found.value == pytest.approx((4 * x[:4].var(ddof=1) + 8 * x[4:].var(ddof=1)) / 144)


CROSSED = np.array(list(itertools.product(range(12), range(12, 24))))
TEMPLATES = np.array(list(itertools.product(range(30), range(30, 34))))
PAIRS = np.array(list(itertools.combinations(range(6), 2)))
ONE_SET = np.array(list(itertools.product(range(8), repeat=2)))


@pytest.mark.parametrize(
    ("members", "size"), [(CROSSED, 12), (TEMPLATES, 4), (PAIRS, 5), (ONE_SET, 8)]
)
def test_two_way_clusters_hold_their_level(rng, members, size):
    dependence, studies = TwoWay(members), 1000
    own = rng.normal(size=(studies, members.max() + 1))
    values = own[:, members].sum(axis=2) + rng.normal(size=(studies, len(members)))
    assert dependence.size == size
    p = np.array([student.t_test(Mean(x), dependence, 0, "greater").p for x in values])
    assert 0.02 < np.mean(p <= 0.05) < 0.07
    assert (
        np.mean(stats.ttest_1samp(values, 0, axis=1, alternative="greater").pvalue <= 0.05) > 0.15
    )


def test_the_two_way_variance_sums_over_units_that_share_a_member(rng):
    influence = Mean(rng.normal(size=8)[ONE_SET].sum(axis=1)).influence()
    shared = np.array([[len({*a} & {*b}) for a in ONE_SET] for b in ONE_SET])
    weights = np.where(shared == 2, 1 + 1 / 7, shared)
    expected = influence @ weights @ influence / np.mean(shared == 0)
    assert TwoWay(ONE_SET).variance(influence) == pytest.approx((expected, 7))


def test_units_that_all_share_a_member_have_no_variance():
    for members in ([[0, 1], [0, 2], [3, 0]], [[0, 1], [1, 2], [2, 0]]):
        assert student.t_interval(Mean(np.arange(3.0)), TwoWay(np.array(members)), 0.95).too_few


@pytest.mark.parametrize("hits", [0, 1, 7, 11, 12])
def test_score_limits_of_independent_hits_are_scipys_exact_binomial(hits):
    share = Mean(1.0 * (np.arange(12) < hits)), independent(12)
    exact = stats.binomtest(hits, 12).proportion_ci()
    assert span(scores.score_interval(*share, 0.95)) == pytest.approx(exact)
    for side in ("greater", "less"):
        expected = stats.binomtest(hits, 12, 0.3, side).pvalue
        assert scores.score_test(*share, 0.3, side).p == pytest.approx(expected)


def test_score_limits_are_near_the_dirichlet_quantiles_that_they_stand_for(rng):
    means = rng.binomial(5, 0.7, 10) / 5
    weights = rng.dirichlet(np.ones(11), 100_000)
    expected = [np.quantile(weights @ [*means, end], q) for end, q in ((0, 0.025), (1, 0.975))]
    found = scores.score_interval(Mean(means), independent(10), 0.95)
    assert span(found) == pytest.approx(expected, abs=0.015)


def test_moving_two_groups_apart_raises_the_aucs_lower_limit(rng):
    sides, noise = np.arange(20) % 2, rng.normal(size=20)
    shifted = (Auc(noise + shift * sides, sides) for shift in (0, 1, 2, 3, 5, 50))
    found = [scores.score_interval(auc, independent(20, sides), 0.95) for auc in shifted]
    lowers = [limits.lower for limits in found]
    assert lowers == sorted(lowers)
    assert span(found[-1]) == pytest.approx((found[0].best[0], 1))
    assert lowers[-1] > 0.8


@pytest.mark.parametrize("units", [6, 7, 20, 51])
def test_a_medians_limits_are_scipys_order_statistics(rng, units):
    for x in (rng.normal(size=units), rng.integers(4, size=units) + 0.0):
        found = scores.median_interval(Median(x), independent(units), 0.95)
        assert span(found) == tuple(stats.quantile_test(x).confidence_interval())


def test_a_median_of_few_clusters_is_unbounded(rng):
    for clusters in (np.arange(2), np.arange(5), np.arange(20) % 4):
        found = scores.median_interval(
            Median(rng.normal(size=len(clusters))), OneWay(clusters), 0.95
        )
        assert (*span(found), found.too_few) == (None, None, True)


def studentized(x, sides, alternative):
    return permutation(
        [Difference(x, sides)], alternative, 10**4, RandomGenerator(0), studentized=True
    )


@pytest.mark.parametrize("alternative", ALTERNATIVES)
@pytest.mark.parametrize("high", [3, 5])
def test_the_studentized_permutation_is_brute_force_over_welchs_t(rng, alternative, high):
    sides, side = 1 * (np.arange(10) < high), alternative.replace("_", "-")
    chosen = np.array([np.isin(range(10), c) for c in itertools.combinations(range(10), high)])
    for x in rng.normal(sides, 1 + 2 * sides, (5, 10)):
        every = np.tile(x, (len(chosen), 1))
        groups = (every[mask].reshape(len(chosen), -1) for mask in (chosen, ~chosen))
        t, p = stats.ttest_ind(*groups, axis=1, equal_var=False, alternative=side)
        t = {"greater": t, "less": -t, "two_sided": abs(t)}[alternative]
        expected = max(np.mean(t >= t[0] - 1e-9), p[0] if high == 3 else 0)
        found = studentized(x, sides, alternative)
        assert (found.p, found.null_mean) == pytest.approx((expected, 0))


def test_one_unit_against_controls_is_ranked_and_groups_with_no_variance_are_extreme(rng):
    x, own = np.sort(rng.normal(size=20)), np.eye(20, dtype=np.int64)
    assert [studentized(x, own[-k], "greater").p for k in (1, 2, 7)] == [0.05, 0.1, 0.35]
    sides = np.repeat([1, 0], [3, 5])
    assert studentized(0.1 + sides, sides, "greater").p == 1 / 56
    assert studentized(np.full(8, 0.1), sides, "greater").p == 1


def test_the_bootstrap_t_test_is_plain_resampling(rng):
    x = 2 - rng.lognormal(size=12)
    drawn = rng.choice(x - x.mean(), (40_000, 12))
    t, plain = stats.ttest_1samp(x, 0, alternative="greater")
    expected = np.mean(stats.ttest_1samp(drawn, 0, axis=1).statistic >= t)
    assert expected > plain
    found = student.bootstrap_t_test(Mean(x), 0, "greater", 40_000, RandomGenerator(0))
    assert found.p == pytest.approx(expected, abs=0.01)
