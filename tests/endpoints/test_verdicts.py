import numpy as np
import pytest
from endpoints.kit import GREATER, SIGNIFICANT, analyse, contrast, endpoint, groups, step, table
from scipy import stats
from sklearn import metrics

RNG = np.random.default_rng(1)
CURVES = RNG.normal(size=(8, 3)) + np.array([0, 3, 1])
LAYERS = table(u=8, layer=[2, 10, 30])


def at(layer, **fields):
    return endpoint(step("where", match={"layer": layer}), id=f"at{layer}", **fields)


def flip(*columns, statistic=np.mean):
    options = {"permutation_type": "samples", "alternative": "greater"}
    return stats.permutation_test(columns, statistic, **options).pvalue


def test_each_statistic_reads_its_columns(workspace):
    y, z = RNG.integers(6, size=(2, 12)) / 10
    said, truth, side = RNG.choice(list("abc"), 12), np.array(list("abc") * 4), np.arange(12) % 2
    design = table(
        {"y": "number", "z": "number", "said": list("abc"), "hit": "boolean"},
        {"u": lambda u: {"side": u % 2, "truth": "abc"[u % 3]}},
        u=12,
    )
    cases = {
        "median": ("y", {}, np.median(y)),
        "share": ("hit", {}, np.mean(y > 0.1)),
        "difference": ("y", groups("difference", "side"), y[1::2].mean() - y[::2].mean()),
        "auc": ("y", groups("auc", "side"), metrics.roc_auc_score(side, y)),
        "spearman": ("y", {"column": "z"}, stats.spearmanr(y, z).statistic),
        "accuracy": ("said", {"column": "truth"}, metrics.accuracy_score(truth, said)),
        "macro_f1": ("said", {"column": "truth"}, metrics.f1_score(truth, said, average="macro")),
    }
    endpoints = [
        endpoint(id=name, value=value, statistic=fields | {"method": name}, interval={})
        for name, (value, fields, _) in cases.items()
    ]
    results = analyse(workspace, design, endpoints, y=y, z=z, said=said, hit=y > 0.1)
    assert (results["verdict"], results["evidence"]) == ("descriptive", "provenance unverified")
    for name, found in results["endpoints"].items():
        assert found["estimate"] == pytest.approx(cases[name][2])
        assert found["lower"] <= found["estimate"] <= found["upper"]
    share, exact = results["endpoints"]["share"], stats.binomtest(int((y > 0.1).sum()), 12)
    assert (share["lower"], share["upper"]) == pytest.approx(exact.proportion_ci())


def test_two_raters_give_scotts_pi_and_mcnemars_test(workspace):
    y = RNG.random((20, 2)) < [0.3, 0.7]
    endpoints = [
        endpoint(id="kappa", statistic={"method": "fleiss_kappa", "rater": "r"}),
        endpoint(contrast("r", "u"), test={"method": "mcnemar", "alternative": "two_sided"}),
    ]
    found = analyse(workspace, table({"y": "boolean"}, u=20, r=2), endpoints, y=y)["endpoints"]
    pi = metrics.cohen_kappa_score(y.ravel(), y[:, ::-1].ravel())
    assert found["kappa"]["estimate"] == pytest.approx(pi)
    discordant = y[y[:, 0] != y[:, 1], 0]
    assert found["e"]["p"] == pytest.approx(
        stats.binomtest(discordant.sum(), len(discordant)).pvalue
    )


def test_clusters_count_once_whatever_their_size(workspace):
    y, family = RNG.normal(0.4, size=20), np.arange(20) % 7
    design = table(labels={"u": lambda u: {"family": u % 7}}, u=20)
    clustered = endpoint(cluster="family", test=GREATER, leave_out="family")
    found = analyse(workspace, design, [clustered], y=y)["endpoints"]["e"]
    means = np.array([y[family == f].mean() for f in range(7)])
    assert (found["units"], found["clusters"], found["draws"]) == (20, 7, 128)
    assert (found["estimate"], found["p"]) == pytest.approx((means.mean(), flip(means)))
    without = {entry["without"]: entry["estimate"] for entry in found["leave_out"]}
    assert without == pytest.approx({f: np.delete(means, f).mean() for f in range(7)})


def test_a_curve_must_pass_everywhere_and_a_maximum_pays_for_its_choice(workspace):
    curve = endpoint(over="layer", test=GREATER, pass_if=SIGNIFICANT)
    best = curve | {"id": "best", "test": GREATER | {"maximum": True}}
    found = analyse(workspace, LAYERS, [curve, best], y=CURVES)["endpoints"]
    points, p = found["e"]["curve"], [flip(column) for column in CURVES.T]
    assert [point["at"] for point in points] == [2, 10, 30]
    assert [point["estimate"] for point in points] == pytest.approx(CURVES.mean(0))
    assert [point["p"] for point in points] == pytest.approx(p)
    assert (found["e"]["verdict"], found["e"]["p"]) == ("fail", max(p))
    signs = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
    null = (signs @ CURVES).max(1) / 8
    assert (found["best"]["best"], found["best"]["verdict"]) == (10, "pass")
    assert found["best"]["p"] == np.mean(null >= null[0])
    assert found["best"]["null_mean"] == pytest.approx(null.mean())


def test_a_family_is_judged_on_adjusted_p_values(workspace):
    p = np.array([flip(column) for column in CURVES.T])
    rule = {"test": GREATER, "pass_if": {"p": {"le": p[2] * 1.2}}}
    manifest = {
        "items": [endpoint(over="layer", test=GREATER), at(30, **rule)],
        "families": [{"id": "f", "method": "benjamini_hochberg", "endpoints": ["e", "at30"]}],
    }
    found = analyse(workspace, LAYERS, manifest, y=CURVES)["endpoints"]
    adjusted = [point["p_adjusted"] for point in (*found["e"]["curve"], found["at30"])]
    assert adjusted == pytest.approx(stats.false_discovery_control([*p, p[2]]))
    assert (found["at30"]["p"], found["at30"]["verdict"]) == (p[2], "fail")


@pytest.mark.parametrize(
    ("roles", "verdict", "rules"),
    [
        (("secondary", "primary"), "pass", ("fail", "pass")),
        (("primary", "primary"), "fail", ("fail", "pass")),
        (("primary", "validity"), "fail", ("fail", "pass")),
        (("validity", "primary"), "void", ("void", "void")),
        (("exploratory", "secondary"), "descriptive", ("fail", "pass")),
    ],
)
def test_roles_and_rules_decide_the_verdict(workspace, roles, verdict, rules):
    rule = {"estimate": {"gt": 2}}  # Layer 2 fails it and layer 10 passes.
    manifest = {
        "items": [at(n, role=role, pass_if=rule) for n, role in zip((2, 10), roles, strict=True)],
        "rules": [
            {"id": "strong", "all": ["at2", "at10"]},
            {"id": "weak", "any": ["strong", "at10"]},
        ],
    }
    results = analyse(workspace, LAYERS, manifest, y=CURVES)
    assert (results["verdict"], *results["rules"].values()) == (verdict, *rules)


def test_constant_data_never_passes_an_interval_rule(workspace):
    rule = endpoint(interval={}, pass_if={"lower": {"gt": 0}})
    found = analyse(workspace, table(u=8), [rule], y=np.full(8, 0.7))["endpoints"]["e"]
    assert (found["verdict"], found["degenerate"], found["lower"]) == ("fail", True, None)


def test_the_default_interval_suits_the_statistic(workspace):
    design = table({"y": "boolean"}, {"u": lambda u: {"side": u % 2, "site": u % 9}}, u=36)
    share = {"statistic": {"method": "share"}}
    cases = [
        ({}, "auto"),
        (share, "clopper_pearson"),
        (share | {"cluster": "site"}, "score"),
        ({"statistic": groups("auc", "side")}, "score"),
    ]
    y, found = RNG.random(36) < 0.5, []
    for name, written in (("implied", False), ("written", True)):
        endpoints = [
            endpoint(id=f"e{i}", interval={"method": method} if written else {}, **fields)
            for i, (fields, method) in enumerate(cases)
        ]
        found.append(analyse(workspace, design, endpoints, name, y=y)["endpoints"])
    assert found[0] == found[1]


def test_selections_define_ties_and_no_candidate(workspace):
    cases = {
        "low": ({"best": "max", "ties": "lowest"}, 10),
        "high": ({"best": "max", "ties": "highest"}, 30),
        "tied": ({"best": "max", "ties": "none"}, None),
        "least": ({"best": "min", "ties": "none"}, 2),
        "bounded": ({"best": "max", "ties": "none", "require": {"lt": 0.3}}, 2),
        "nobody": ({"best": "max", "ties": "lowest", "require": {"gt": 0.3}}, None),
    }
    common = {"from": "d", "value": "y", "steps": [step("mean", "layer")], "choose": "layer"}
    manifest = {"selections": [common | {"id": name} | rule for name, (rule, _) in cases.items()]}
    y = np.tile([0.1, 0.3, 0.1 + 0.2], (8, 1))
    found = analyse(workspace, LAYERS, manifest, y=y)["selections"]
    assert {n: s["chosen"] for n, s in found.items()} == {n: c for n, (_, c) in cases.items()}
    assert found["tied"]["tied"] == [10, 30]
