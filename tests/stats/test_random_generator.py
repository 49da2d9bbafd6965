"""A failure of a pinned value means that frozen studies would change."""

import hashlib

import numpy as np
import pytest
from scipy import stats

from lawful_prereg.stats.intervals import Scheme, mean_bootstrap
from lawful_prereg.stats.permutations import Relabellings
from lawful_prereg.stats.random_generator import RandomGenerator


def stream():
    return RandomGenerator(7, "effect", "test")


def test_words_are_the_raw_output_of_pcg64_seeded_by_the_name():
    seed = int(hashlib.sha256(b'[7, "effect", "test"]').hexdigest(), 16)
    raw = np.random.PCG64(seed).random_raw(2).tolist()
    assert stream().words((2,), 8).tolist() == raw
    assert stream().words((4,), 2).tolist() == [raw[0] >> 16 * i & 0xFFFF for i in range(4)]


def test_seeded_draws_never_change():
    assert stream().words((2,), 8).tolist() == [11392670384430316905, 8512157158758606736]
    assert stream().below(6, (8,)).tolist() == [5, 3, 5, 3, 5, 0, 1, 2]
    assert stream().below(5000, (3,)).tolist() == [2716, 3087, 783]
    assert stream().uniform(2).tolist() == [0.6175978990605308, 0.461444964203206]
    assert stream().normal(2) == pytest.approx(
        [-0.22994339307203387, 1.2435213048331866], rel=1e-14
    )
    drawn = next(iter(Relabellings(np.arange(8), None, 100, stream())))
    assert drawn[1].tolist() == [4, 1, 0, 7, 3, 5, 6, 2]


@pytest.mark.parametrize("cores", [1, 3])
def test_a_bootstrap_in_several_lanes_is_pinned_on_any_number_of_cores(cores, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    found = mean_bootstrap(np.arange(700.0) ** 2, None, Scheme(700), 0.95, 10_000, stream(), True)
    assert (found.lower, found.upper) == pytest.approx(
        (152154.10200017426, 173932.96888665215), rel=1e-12
    )


@pytest.mark.parametrize("limit", [3, 1999, 3000])
def test_integers_are_uniform(limit):
    counts = np.bincount(stream().below(limit, (2_000_000,)))
    assert len(counts) == limit
    assert stats.chisquare(counts).pvalue > 0.001


def test_continuous_draws_follow_their_distributions():
    assert stats.kstest(stream().uniform(20_000), "uniform").pvalue > 0.001
    assert stats.kstest(stream().normal(20_000), "norm").pvalue > 0.001
