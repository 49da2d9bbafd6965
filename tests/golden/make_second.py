"""Make the frozen study that pins the methods which make.py's lacks, and the second versions of
the bootstrap and the permutation: python tests/golden/make_second.py

Its values are synthetic. Once a release has written this format, it must keep its results.
"""

import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from endpoints.kit import endpoint, groups, rows, table  # noqa: E402
from golden.make import DRAWS, against, store, tested  # noqa: E402
from studies import finish, table_study  # noqa: E402

from lawful_prereg.stats.random_generator import RandomGenerator  # noqa: E402

DESIGN = table(
    {"y": "number", "gap": "number", "hit": "boolean"},
    {"u": lambda u: {"side": int(u % 3 == 0), "site": u // 3, "donor": u % 4}},
    u=24,
)


def manifest():
    limits, sites = {"interval": DRAWS}, {"cluster": "site"}
    share = {"statistic": {"method": "share"}, "value": "hit"}
    t, score = ({"method": name, "alternative": "greater", "null": 0.5} for name in ("t", "score"))
    cases = {
        "auto": limits | tested("bootstrap_t", null=0.5),
        "few": limits | sites | {"pass_if": {"lower": {"gt": 1}}, "smallest_effect": 1.1},
        "two-way": limits | tested("sign_flip") | {"cluster": ["site", "donor"]},
        "percentile": sites | {"interval": DRAWS | {"method": "percentile"}},
        "welch": limits
        | tested("permutation", relabel="side")
        | {"statistic": groups("difference", "side")},
        "ratio": limits | against("ratio", "gap") | {"test": t},
        "share": limits | sites | share | {"test": score},
        "auc": limits | {"statistic": groups("auc", "side")},
        "spearman": limits | against("spearman", "gap"),
        "median": limits | sites | {"statistic": {"method": "median"}},
    }
    return {"items": [endpoint(id=name, role="secondary") | case for name, case in cases.items()]}


def data():
    gap, noise = RandomGenerator("golden").normal(48).reshape(2, -1).round(2)
    y = (0.5 * gap + noise + 0.6 + (np.arange(24) % 3 == 0)).round(2)
    return rows(DESIGN, y=y, gap=gap + 2, hit=y > 0)


def make(workspace, endpoints, values):
    return finish(workspace, table_study(workspace, DESIGN, endpoints, "golden"), values)


if __name__ == "__main__":
    store("second", make, manifest(), data())
