"""Steps on ranks and texts, and the comparison of fits."""

import numpy as np
import pytest
from endpoints.kit import analyse, endpoint, step, table
from scipy import stats


def test_the_area_under_pass_at_k(workspace):
    endpoints = [
        endpoint(step("log_k_auc"), id="area"),
        endpoint(step("pass_at"), id="curve", over="k"),
    ]
    found = analyse(workspace, table(u=3), endpoints, y=[1, 8, 201])["endpoints"]
    assert found["area"]["estimate"] == pytest.approx(0.525086, abs=5e-7)
    curve = {point["at"]: 3 * point["estimate"] for point in found["curve"]["curve"]}
    assert curve == pytest.approx({1: 1, 2: 1, 5: 1, 10: 2, 20: 2, 50: 2, 100: 2})


def test_leaks_are_left_out_and_counted_before_fits_are_compared(workspace):
    ranks = np.random.default_rng(0).integers(1, 300, (12, 2))
    leaked = np.repeat(np.arange(12) == 5, 2)
    design = table(
        {"y": "integer", "leaked": "boolean"}, {"u": lambda u: {"family": u % 4}}, u=12, fit=2
    )
    fit = [[step("where", match={"leaked": False, "fit": number})] for number in (0, 1)]
    rival = {"from": "d", "value": "y", "steps": fit[1], "on": ["u"], "as": "rival"}
    agreement = endpoint(
        *fit[0],
        step("join", **rival),
        statistic={"method": "spearman", "column": "rival"},
        leave_out="family",
    )
    found = analyse(workspace, design, [agreement], y=ranks, leaked=leaked)["endpoints"]["e"]
    kept = np.arange(12) != 5
    assert found["excluded_rows"] == {"steps[0]": 1, "steps[1].steps[0]": 1}
    assert found["estimate"] == pytest.approx(stats.spearmanr(ranks[kept]).statistic)
    assert [entry["estimate"] for entry in found["leave_out"]] == pytest.approx(
        [stats.spearmanr(ranks[kept & (np.arange(12) % 4 != f)]).statistic for f in range(4)]
    )


def test_contains_ignores_case(workspace):
    given = endpoint(step("contains", any=["RUST", "oxide"]))
    texts = ["It rusts.", "An Oxide", "ruts"]
    found = analyse(workspace, table({"y": "string"}, u=3), [given], y=texts)["endpoints"]["e"]
    assert found["unit_values"]["value"] == [1, 1, 0]


def test_votes_tie_by_confidence_and_then_by_alphabet(workspace):
    labels = {"u": lambda u: {"truth": "a"}}
    design = table({"y": ["a", "b", "c"], "sure": "number"}, labels, u=3, rater=5)
    given = endpoint(
        step("vote", "u", confidence="sure"), statistic={"method": "accuracy", "column": "truth"}
    )
    votes = [list("cccaa"), list("aabbc"), list("ccbba")]
    sure = [[0, 0, 0, 1, 1], [0.9, 0.1, 0.6, 0.6, 1], [0.1, 0.2, 0.3, 0.0, 1]]
    found = analyse(workspace, design, [given], y=votes, sure=sure)["endpoints"]["e"]
    assert found["unit_values"]["value"] == ["c", "b", "b"]
