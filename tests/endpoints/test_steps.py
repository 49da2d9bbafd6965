import numpy as np
import pytest
from endpoints.kit import GREATER, SIGNIFICANT, analyse, contrast, endpoint, step, table
from scipy import stats

from lawful_prereg import Workspace

DOSES, SIGNS = [-4, 0, 1, 4], np.array([1, -1, 1, -1, 1, -1])
RNG = np.random.default_rng(0)
Y, Z = RNG.integers(-5, 9, size=(6, 4)) / 10, RNG.uniform(1, 2, size=(6, 4))
DESIGN = table(
    {"y": "number", "z": "number"},
    {"u": lambda u: {"s": int(SIGNS[u]), "kind": "ab"[u % 2]}},
    u=6,
    dose=DOSES,
)
MEAN, TOTAL = step("mean", "u"), step("sum", "u")
REFERENCE = Z[:, :3]
JOINED = {"from": "d", "value": "z", "steps": [step("max", "dose")], "on": ["dose"], "as": "top"}


def arithmetic(op, **fields):
    return step("arithmetic", op=op, **fields)


def calibrated(by):
    return step("calibrate", by, match={"dose": {"lt": 4}})


CASES = {
    "mean": ([MEAN], Y.mean(1)),
    "median": ([step("median", "u")], np.median(Y, 1)),
    "sum": ([TOTAL], Y.sum(1)),
    "min": ([step("min", "u")], Y.min(1)),
    "max": ([step("max", "u")], Y.max(1)),
    "sd": ([step("sd", "u")], Y.std(1, ddof=1)),
    "population": ([step("population_sd", "u")], Y.std(1)),
    "count": ([step("where", match={"y": {"gt": -0.3}}), step("count", "u")], (Y > -0.3).sum(1)),
    "where": ([step("where", match={"kind": "b", "dose": 0})], Y[1::2, 1]),
    "not-in": ([step("where", match={"dose": {"not_in": [0], "le": 1}}), MEAN], Y[:, ::2].mean(1)),
    "same": ([step("where", match={"dose": {"same_as": "s"}})], Y[::2, 2]),
    "differs": (
        [step("indicator", match={"dose": {"differs_from": "s"}}), TOTAL],
        4 - (SIGNS == 1),
    ),
    "threshold": ([step("threshold", ge=0.1, lt=0.6), MEAN], ((Y >= 0.1) & (Y < 0.6)).mean(1)),
    "contrast": ([contrast("dose", "u", [1, 4], -4)], Y[:, 2:].mean(1) - Y[:, 0]),
    "slope": ([step("slope", "u", column="dose")], np.polyfit(DOSES, Y.T, 1)[0]),
    "differences": ([step("differences", "u", column="dose"), step("min", "u")], np.diff(Y).min(1)),
    "carried": ([MEAN, step("multiply", column="s")], Y.mean(1) * SIGNS),
    "factors": (
        [step("multiply", column="dose", factors={"-4": 2, "0": 0, "1": 1, "4": 3}), TOTAL],
        Y @ [2, 0, 1, 3],
    ),
    "add": ([arithmetic("add", right=2), MEAN], Y.mean(1) + 2),
    "subtract": ([arithmetic("subtract", left=1, right="value"), MEAN], 1 - Y.mean(1)),
    "times": ([arithmetic("multiply", right="z"), MEAN], (Y * Z).mean(1)),
    "divide": ([arithmetic("divide", right="z"), MEAN], (Y / Z).mean(1)),
    "floor": ([arithmetic("max", right=0), MEAN], Y.clip(0).mean(1)),
    "ceiling": ([arithmetic("min", right=0), MEAN], Y.clip(None, 0).mean(1)),
    "abs": ([arithmetic("abs"), MEAN], np.abs(Y).mean(1)),
    "sign": ([arithmetic("sign"), MEAN], np.sign(Y).mean(1)),
    "exp": ([arithmetic("exp"), MEAN], np.exp(Y).mean(1)),
    "log": ([arithmetic("log", left="z"), MEAN], np.log(Z).mean(1)),
    "join": (
        [step("join", **JOINED), arithmetic("divide", right="top"), MEAN],
        (Y / Z.max(0)).mean(1),
    ),
    "calibrate": (
        [arithmetic("abs", left="z"), calibrated("u"), step("where", match={"dose": 4})],
        (Z[:, 3] - np.median(REFERENCE, 1)) / (1.4826 * stats.median_abs_deviation(REFERENCE, 1)),
    ),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    endpoints = [endpoint(*steps, id=name) for name, (steps, _) in CASES.items()]
    return analyse(Workspace.init(tmp_path_factory.mktemp("w")), DESIGN, endpoints, y=Y, z=Z)


@pytest.mark.parametrize("name", CASES)
def test_a_step_agrees_with_numpy(results, name):
    found, expected = results["endpoints"][name], CASES[name][1]
    assert found["unit_values"]["value"] == pytest.approx(expected)
    assert (found["estimate"], found["units"]) == pytest.approx((expected.mean(), len(expected)))


def test_rows_dropped_for_their_data_are_counted(results):
    assert results["endpoints"]["count"]["excluded_rows"] == {"steps[0]": (Y <= -0.3).sum()}


def test_a_pair_is_unordered_and_never_confuses_two_pairs(workspace):
    names, y = ["a", "a|b", "b|c", "c"], RNG.normal(size=(4, 4))
    steps = (
        step("where", match={"p": {"differs_from": "q"}}),
        step("pair", columns=["p", "q"], **{"as": "u"}),
        MEAN,
    )
    found = analyse(workspace, table(p=names, q=names), [endpoint(*steps)], y=y)["endpoints"]["e"]
    expected = ((y + y.T) / 2)[np.triu_indices(4, 1)]
    assert sorted(found["unit_values"]["value"]) == pytest.approx(sorted(expected))


def test_rounding_is_no_effect_in_any_step(workspace):
    """0.1 + 0.2 exceeds 0.3 in every unit, and a sign-flip would call that certain."""
    cases = {
        "contrast": [contrast("dose", "u", 4, -4)],
        "slope": [step("slope", "u", column="dose")],
        "differences": [step("differences", "u", column="dose"), MEAN],
        "subtract": [arithmetic("subtract", right=0.3), MEAN],
        "sd": [step("sd", "u")],
        "sum": [
            step("multiply", column="dose"),
            step("where", match={"dose": {"in": [-4, 4]}}),
            TOTAL,
        ],
        "threshold": [step("threshold", gt=0.3), MEAN],
    }
    endpoints = [endpoint(*s, id=n, test=GREATER, pass_if=SIGNIFICANT) for n, s in cases.items()]
    y = np.tile([0.3, 0.3, 0.3, 0.1 + 0.2], (6, 1))
    found = analyse(workspace, DESIGN, endpoints, y=y, z=Z)["endpoints"]
    assert {n: (e["estimate"], e["p"]) for n, e in found.items()} == dict.fromkeys(cases, (0, 1))


def test_what_the_data_leaves_undefined_is_void_with_its_cause(workspace):
    cases = {
        "finite": [arithmetic("divide", left="z", right="value"), MEAN],
        "MAD": [calibrated(""), MEAN],
        "matches": [step("where", match={"y": {"gt": 0}}), MEAN],
    }
    endpoints = [endpoint(*s, id=n, test=GREATER, pass_if=SIGNIFICANT) for n, s in cases.items()]
    results = analyse(workspace, DESIGN, endpoints, y=Y * 0, z=Z)
    assert results["verdict"] == "void"
    for cause, found in results["endpoints"].items():
        assert (found["verdict"], found["p"]) == ("void", None)
        assert cause in found["error"]
