from collections import Counter
from itertools import permutations, product

import numpy as np
import pytest
from scipy import stats

from lawful_prereg.stats.arrays import Undefined
from lawful_prereg.stats.permutations import Relabellings, circular_shift, permutation
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.stats.signs import mcnemar, sign_flip
from lawful_prereg.stats.statistics import Accuracy, Auc, Difference, Spearman
from lawful_prereg.stats.tails import tail

sided = pytest.mark.parametrize("alternative", ["greater", "less", "two_sided"])
X = np.array([0.3, 0.1, 0.2, 0.7, 0.1, -0.4, 0.3, 0.0])
SIDES = np.array([1, 0, 1, 1, 0, 0, 0, 0])


def brute(observed, null, alternative, centre=0):
    """The share of [draws, points] whose most extreme point reaches the observed one's."""
    turn = {"greater": np.positive, "less": np.negative, "two_sided": np.abs}[alternative]
    null = np.reshape(null, (len(null), -1))
    return np.mean(turn(null - centre).max(1) >= np.max(turn(observed - centre)) - 1e-9)


def flip(values, alternative="greater", resamples=999):
    return sign_flip(np.atleast_2d(values), alternative, resamples, RandomGenerator(0))


def difference(x, sides):
    return x[..., sides == 1].mean(-1) - x[..., sides == 0].mean(-1)


def auc(x, sides):
    return np.mean((np.sign(x[sides == 1, None] - x[sides == 0]) + 1) / 2)


def spearman(x, y):
    return np.corrcoef(stats.rankdata(x), stats.rankdata(y))[0, 1]


def arrangements(labels):
    return np.array(sorted(set(permutations(labels.tolist()))))


def test_a_sign_flip_of_four_units_gives_the_p_counted_by_hand():
    assert [flip([0.3, -0.1, 0.2, 0], side).p for side in ("greater", "two_sided")] == [0.25, 0.5]


@sided
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 7), (1, 12), (3, 8)])
def test_sign_flip_and_its_maximum_agree_with_brute_force(shape, alternative):
    signs = np.array(list(product([1, -1], repeat=shape[1])))
    for seed in range(10):
        values = np.random.default_rng(seed).integers(-2, 4, size=shape) / 10
        found = flip(values, alternative)
        assert found.exact
        assert found.p == brute(values.sum(1), signs @ values.T, alternative)


@pytest.mark.parametrize(("units", "exact"), [(40, True), (41, False), (601, False)])
def test_sign_flip_of_unit_values_is_the_binomial_test(units, exact):
    gains = units // 2 + 4
    found = flip(np.where(np.arange(units) < gains, 0.1, -0.1), resamples=20_000)
    expected = stats.binomtest(gains, units, alternative="greater").pvalue
    assert found.exact == exact
    assert found.p == pytest.approx(expected, abs=4 * found.monte_carlo_error + 1e-15)


@sided
@pytest.mark.parametrize(
    ("kind", "oracle", "centre"),
    [(Difference, difference, 0), (Auc, auc, 0.5), (Spearman, spearman, 0)],
)
def test_permutations_agree_with_brute_force(kind, oracle, centre, alternative):
    def check(null, **design):
        found = permutation([kind(X, SIDES)], alternative, 999, RandomGenerator(0), **design)
        assert (found.exact, found.draws) == (True, len(null))
        null = [oracle(X, labels) for labels in null]
        assert found.p == brute(oracle(X, SIDES), null, alternative, centre)
        assert found.null_mean == pytest.approx(np.mean(null))

    check(arrangements(SIDES))
    blocks = np.array([0, 0, 1, 0, 1, 1, 0, 1])
    inside = [a for a in arrangements(SIDES) if a[blocks == 0].sum() == 2]
    check(inside, blocks=blocks)
    check(inside, clusters=blocks)
    if kind is not Difference:  # An endpoint takes a difference of the clusters' means.
        clusters = np.array([0, 1, 0, 2, 3, 3, 3, 4])
        check(arrangements(np.array([1, 0, 1, 0, 0]))[:, clusters], clusters=clusters)


@sided
def test_the_maximum_is_tested_against_each_relabellings_maximum(alternative):
    layers = np.stack([X, -X[::-1], np.roll(X, 3)])
    found = permutation(
        [Difference(x, SIDES) for x in layers], alternative, 999, RandomGenerator(0)
    )
    null = [difference(layers, labels) for labels in arrangements(SIDES)]
    assert found.p == brute(difference(layers, SIDES), null, alternative)


def test_a_sampled_permutation_estimates_the_mann_whitney_test():
    x, sides = np.random.default_rng(1).normal(size=30), np.arange(30) % 2
    found = permutation([Auc(x, sides)], "greater", 20_000, RandomGenerator(0))
    exact = stats.mannwhitneyu(x[1::2], x[::2], alternative="greater", method="exact").pvalue
    assert not found.exact
    assert found.p == pytest.approx(exact, abs=4 * found.monte_carlo_error)


def test_sampled_relabellings_are_uniform_and_stay_in_their_blocks():
    labels, blocks = np.tile([2, 0, 1], 12), np.arange(36) % 4
    drawn = np.vstack(list(Relabellings(labels, blocks, 6000, RandomGenerator(0))))
    for block in range(4):
        assert (np.sort(drawn[:, blocks == block]) == np.sort(labels[blocks == block])).all()
    pairs = Counter(map(tuple, drawn[:, [0, 1]].tolist()))
    assert len(pairs) == 9
    assert stats.chisquare(list(pairs.values())).pvalue > 0.001


@sided
@pytest.mark.parametrize("reverse", [False, True])
def test_circular_shift_agrees_with_brute_force(alternative, reverse):
    x, y = np.random.default_rng(4).integers(9, size=(2, 25)) / 10
    null = [spearman(x, np.roll(c, k)) for c in (y, y[::-1])[: 1 + reverse] for k in range(25)]
    found = circular_shift(Spearman(x, y), alternative, reverse)
    assert found.p == brute(spearman(x, y), null, alternative)


@sided
@pytest.mark.parametrize(("gains", "losses"), [(5, 8), (7, 0), (3, 3)])
def test_mcnemar_is_the_binomial_test(gains, losses, alternative):
    expected = stats.binomtest(gains, gains + losses, alternative=alternative.replace("_", "-"))
    assert mcnemar(gains, losses, 50, alternative).p == pytest.approx(expected.pvalue)
    assert mcnemar(0, 0, 50, alternative).p == 1


def test_nan_never_becomes_a_p_value():
    with pytest.raises(Undefined):
        flip([1, np.nan, 2])
    for observed, null in (([np.nan], [[0.0, 1]]), ([2.0], [[np.nan, 1]])):
        with pytest.raises(Undefined):
            tail(np.array(observed), np.array(null), "greater", False, 1)


@sided
@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_ties_hold_at_any_scale(scale, alternative):

    def p(x, sides=SIDES):
        return permutation([Difference(x, sides)], alternative, 999, RandomGenerator(0)).p

    assert flip(X * scale, alternative).p == flip(X, alternative).p
    assert p(X * scale) == p(X)
    assert p(np.where(np.arange(40) % 2, 0.1 + 0.2, 0.3) * scale, np.arange(40) % 2) == 1


def test_only_a_sampled_null_adds_one():
    x = np.arange(1.0, 61)
    assert (flip(x).p, flip(x[:10]).p) == (1 / 1000, 1 / 1024)
    for units, p in ((60, 1 / 1000), (6, 1 / 20)):
        sides = (x[:units] > units / 2).astype(np.int64)
        found = permutation([Difference(x[:units], sides)], "greater", 999, RandomGenerator(0))
        assert found.p == found.smallest == p


def test_the_null_mean_is_reported_and_centres_a_two_sided_accuracy():
    labels = np.array([0, 0, 1, 1, 1, 1])
    found = permutation([Accuracy(labels, labels)], "two_sided", 999, RandomGenerator(0))
    assert (found.null_mean, found.p) == pytest.approx((5 / 9, 1 / 15))
