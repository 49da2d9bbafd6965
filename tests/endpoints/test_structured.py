from itertools import combinations, product

import numpy as np
import pytest
from endpoints.kit import analyse, contrast, endpoint, groups, step, table
from sklearn.metrics import roc_auc_score

PATTERNS = np.array([[i in high for i in range(4)] for high in combinations(range(4), 2)])
"""The six ways to call two of four cases positive. The first is the observed one."""
NULL = {"method": "structured", "relabel": "donor.sign", "entity": "donor"}
NULL |= {"within": ["donor.group"], "alternative": "greater"}


def case(number):
    return {"group": number // 4, "sign": int(number % 4 < 2)}


def assignments(blocks):
    return np.array(list(product(range(6), repeat=blocks)))


def test_all_46656_relabellings_of_cross_mechanism_donors(workspace):
    y = np.random.default_rng(0).normal(size=(6, 6, 4)) + 0.3 * PATTERNS[0]
    pairs = endpoint(
        step("where", match={"receiver": {"differs_from": "donor.group"}}),
        contrast("donor.sign", "receiver donor.group"),
        step("pair", columns=["receiver", "donor.group"], **{"as": "u"}),
        step("mean", "u"),
        test=NULL | {"alternative": "two_sided"},
    )
    design = table(labels={"donor": case}, receiver=6, donor=24)
    found = analyse(workspace, design, [pairs], y=y)["endpoints"]["e"]
    effects = (y @ (PATTERNS.T - 0.5) * (1 - np.eye(6))[..., None]).sum(0) / 30
    null = effects[np.arange(6), assignments(6)].sum(1)
    assert (found["units"], found["draws"], found["exact"]) == (15, 46_656, True)
    assert found["estimate"] == pytest.approx(null[0])
    assert found["p"] == np.mean(np.abs(null) >= abs(null[0]) - 1e-12)


def test_both_ends_of_an_edge_follow_one_relabelling(workspace):
    """Among the other three cases of a group, one shares the label, not half."""
    y = np.random.default_rng(1).random((12, 12))
    edges = endpoint(
        step(
            "where", match={"u.group": {"same_as": "donor.group"}, "u": {"differs_from": "donor"}}
        ),
        step("indicator", match={"u.sign": {"same_as": "donor.sign"}}),
        step("arithmetic", op="multiply", right="y"),
        step("sum", "u"),
        test=NULL | {"also": [{"relabel": "u.sign", "entity": "u"}]},
    )
    design = table(labels={"donor": case, "u": case}, u=12, donor=12)
    found = analyse(workspace, design, [edges], y=y)["endpoints"]["e"]
    linked = y * (np.kron(np.eye(3), np.ones((4, 4))) - np.eye(12))
    signs = PATTERNS[assignments(3)].reshape(-1, 12)
    null = np.array([linked[s[:, None] == s].sum() / 12 for s in signs])
    assert found["p"] == np.mean(null >= null[0] - 1e-12)
    assert found["null_mean"] == pytest.approx(linked.sum() / 12 / 3)


def test_curves_maxima_and_other_statistics_redo_their_steps(workspace):
    y = np.random.default_rng(2).normal(size=(2, 3, 8))
    curve = endpoint(contrast("sign", "u"), over="layer", test=NULL)
    endpoints = [
        curve,
        curve | {"id": "best", "test": NULL | {"maximum": True}},
        curve | {"id": "median", "statistic": {"method": "median"}},
        curve
        | {"id": "auc", "steps": [step("mean", "donor")], "unit": "donor"}
        | {"statistic": groups("auc", "sign")},
    ]
    design = table(labels={"donor": case}, layer=2, u=3, donor=8)
    found = analyse(workspace, design, endpoints, y=y)["endpoints"]
    signs = PATTERNS[assignments(2)].reshape(-1, 8)
    effects = y @ (signs.T - 0.5) / 2
    aucs = np.array([[roc_auc_score(s, layer.mean(0)) for s in signs] for layer in y])
    for name, null in (("e", effects.mean(1)), ("median", np.median(effects, 1)), ("auc", aucs)):
        expected = np.mean(null >= null[:, :1] - 1e-12, axis=1)
        assert [point["p"] for point in found[name]["curve"]] == pytest.approx(expected)
    best = effects.mean(1).max(0)
    assert found["best"]["p"] == np.mean(best >= best[0] - 1e-12)
