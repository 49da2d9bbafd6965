"""Make the frozen study that pins every method: python tests/golden/make.py

Its values are synthetic. Remake it only for a change of file format that leaves every number as
it was; a lock that a release has written must keep its results.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from endpoints.kit import contrast, endpoint, groups, rows, step, table  # noqa: E402
from studies import finish, table_study  # noqa: E402

from lawful_prereg import Workspace  # noqa: E402
from lawful_prereg.stats.random_generator import RandomGenerator  # noqa: E402

DESIGN = table(
    {"y": "number", "hit": "boolean", "said": ["a", "b", "c"]},
    {
        "u": lambda u: {
            "side": u % 2,
            "site": u // 6,
            "truth": "abc"[u % 3],
            "s": 1 - u % 4 // 2 * 2,
        }
    },
    u=48,
    layer=3,
    arm=2,
)
EFFECT, BY_LAYER = contrast("arm", "u"), contrast("arm", "u layer")
FIRST, ONE = step("where", match={"layer": 0}), step("where", match={"layer": 0, "arm": 1})
FEW = step("where", match={"u": {"lt": 8}})
DRAWS, RULE = {"resamples": 2000}, {"p": {"le": 0.05}}
AGGREGATES = ("median", "sum", "min", "max", "sd", "population_sd", "count")


def tested(method, **fields):
    draws = {} if method in ("mcnemar", "circular_shift") else DRAWS
    return {"test": {"method": method, "alternative": "greater"} | draws | fields}


def against(method, column):
    return {"statistic": {"method": method, "column": column}}


def manifest():
    flip, boot = tested("sign_flip"), {"interval": DRAWS}
    sides, classes = (tested("permutation", relabel=label) for label in ("side", "truth"))
    auc, difference = ({"statistic": groups(name, "side")} for name in ("auc", "difference"))
    join = {
        "from": "d",
        "value": "y",
        "steps": [step("max", "layer")],
        "on": ["layer"],
        "as": "top",
    }
    cases = {
        "effect": ([EFFECT], flip | boot | {"role": "primary", "pass_if": RULE}),
        "valid": ([EFFECT], {"role": "validity", "pass_if": {"estimate": {"lt": 5}}}),
        "exact": ([FEW, EFFECT], tested("sign_flip", alternative="two_sided") | {"pass_if": RULE}),
        "percentile": (
            [EFFECT],
            {"interval": DRAWS | {"method": "percentile", "strata": ["side"]}},
        ),
        "clustered": ([EFFECT], flip | boot | {"cluster": "site", "leave_out": "site"}),
        "two-stages": ([EFFECT], {"cluster": "site", "interval": DRAWS | {"stages": 2}}),
        "median": ([EFFECT], boot | {"statistic": {"method": "median"}}),
        "share": ([EFFECT, step("threshold", gt=0)], boot | {"statistic": {"method": "share"}}),
        "difference": ([EFFECT], difference | sides | boot),
        "enumerated": ([FEW, EFFECT], difference | sides),
        "auc": ([EFFECT], auc | boot | tested("permutation", relabel="side", within=["site"])),
        "auc-stages": ([EFFECT], auc | {"cluster": "site", "interval": DRAWS | {"stages": 2}}),
        "spearman": ([EFFECT], against("spearman", "site") | tested("permutation", relabel="site")),
        "shift": ([EFFECT], against("spearman", "u") | boot | tested("circular_shift")),
        "accuracy": ([ONE], against("accuracy", "truth") | classes | boot | {"value": "said"}),
        "f1": ([ONE], against("macro_f1", "truth") | classes | boot | {"value": "said"}),
        "kappa": (
            [FIRST],
            boot | {"statistic": {"method": "fleiss_kappa", "rater": "arm"}, "value": "said"},
        ),
        "mcnemar": ([FIRST, EFFECT], tested("mcnemar") | {"value": "hit"}),
        "curve": ([FEW, BY_LAYER], flip | {"over": "layer"}),
        "maximum": ([BY_LAYER], tested("sign_flip", maximum=True) | {"over": "layer"}),
        "structured": (
            [ONE, contrast("side", "site")],
            tested("structured", relabel="side", entity="u", within=["site"]) | {"unit": "site"},
        ),
        "slope": ([FEW, step("multiply", column="s"), step("slope", "u", column="layer")], {}),
        "rises": ([FEW, BY_LAYER, step("differences", "u", column="layer"), step("min", "u")], {}),
        "calibrated": ([FEW, EFFECT, step("calibrate", match={"side": 0})], {}),
        "indicated": ([FEW, step("indicator", match={"said": {"same_as": "truth"}}), EFFECT], {}),
        "joined": (
            [FEW, step("join", **join), step("arithmetic", op="divide", right="top"), EFFECT],
            {},
        ),
        "paired": (
            [step("pair", columns=["side", "arm"], **{"as": "p"}), step("mean", "p")],
            {"unit": "p"},
        ),
    } | {f"by-{name}": ([FEW, step(name, "u")], {}) for name in AGGREGATES}
    choice = {"from": "d", "value": "y", "steps": [contrast("arm", "layer")], "choose": "layer"}
    return {
        "items": [
            endpoint(*steps, id=name, role="secondary") | fields
            for name, (steps, fields) in cases.items()
        ],
        "families": [
            {"id": "holm", "method": "holm", "endpoints": ["effect", "difference", "auc"]},
            {"id": "fdr", "method": "benjamini_hochberg", "endpoints": ["curve", "mcnemar"]},
        ],
        "rules": [
            {"id": "strong", "all": ["effect", "exact"]},
            {"id": "partial", "any": ["effect", "exact"]},
        ],
        "selections": [choice | {"id": "layer", "best": "max", "ties": "lowest"}],
    }


def data():
    unit, layer, arm = np.indices((48, 3, 2)).reshape(3, -1)
    stream = RandomGenerator("golden")
    y = (stream.normal(len(unit)) + arm * (0.2 * layer + 0.3 * (unit % 2))).round(2)
    guess = np.where(stream.uniform(len(unit)) < 0.3, unit % 3, stream.below(3, unit.shape))
    return rows(DESIGN, y=y, hit=y > 0, said=np.array(["a", "b", "c"])[guess])


def make(workspace, endpoints, values):
    study = table_study(workspace, DESIGN, endpoints, "golden", role="exploratory")
    return finish(workspace, study, values)


def store(name, make, endpoints, values):
    with tempfile.TemporaryDirectory() as folder:
        made = Workspace.init(Path(folder, "workspace"))
        make(made, endpoints, values)
        shutil.rmtree(HERE / name, ignore_errors=True)
        shutil.copytree(made.root, HERE / name, ignore=shutil.ignore_patterns(".lawful"))


if __name__ == "__main__":
    store("workspace", make, manifest(), data())
