"""How often each test rejects a true null, and each interval covers the truth.

python benchmarks/calibration.py [--studies N] [--example WORKSPACE]

Without a workspace that holds the finished demo, the demo is run first.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import ndtr
from timing import header, row

from lawful_prereg import Workspace
from lawful_prereg.endpoints.verdicts import judge
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats import intervals, permutations, signs
from lawful_prereg.stats.intervals import Scheme
from lawful_prereg.stats.statistics import Accuracy, Auc, Difference, MacroF1, Median, Spearman
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.frames import sorted_by_key

SIZES, ALPHA, LEVEL = (6, 10, 30), 0.05, 0.95
NULL_DRAWS, RESAMPLES, STRUCTURED_DRAWS, MEMBERS = 199, 999, 119, 5


def normal(rng, n):
    return rng.normal(size=n)


def skewed(rng, n):
    return rng.exponential(size=n) - 1


def families(rng, n):
    """n families of five. The family explains half of the variance."""
    return rng.normal(size=(n, 1)) + rng.normal(size=(n, MEMBERS))


def family_means(rng, n):
    return families(rng, n).mean(axis=1)


def halves(n):
    return np.arange(n) % 2


def flip(data, alternative="greater"):
    return lambda rng, n, stream: signs.sign_flip(
        np.atleast_2d(data(rng, n)), alternative, NULL_DRAWS, stream
    )


def permute(statistic, alternative="greater", blocks=None, clusters=None):
    def test(rng, n, stream):
        groups = [ids and ids(n) for ids in (blocks, clusters)]
        return permutations.permutation(
            [statistic(rng, n)], alternative, NULL_DRAWS, stream, *groups
        )

    return test


def two_groups(data, kind=Difference):
    return lambda rng, n: kind(data(rng, n), halves(n))


def unequal(rng, n):
    """The smaller group, a third, has three times the standard deviation."""
    small = (np.arange(n) < n // 3).astype(np.int64)
    return Difference(rng.normal(size=n) * (1 + 2 * small), small)


def members(n):
    return np.repeat(np.arange(n), MEMBERS)


def layers(rng, n):
    return rng.normal(size=n) + rng.normal(size=(8, n))


def guesses(kind):
    return lambda rng, n: kind(rng.integers(3, size=n), np.arange(n) % 3)


def mcnemar(rng, n, stream):
    change = np.subtract(*rng.integers(2, size=(2, n)))
    return signs.mcnemar(int((change > 0).sum()), int((change < 0).sum()), n, "greater")


def shift(rng, n, stream):
    smooth = [x + np.roll(x, 1) + np.roll(x, 2) for x in rng.normal(size=(2, n))]
    return permutations.circular_shift(Spearman(*smooth), "two_sided", reverse=True)


TESTS = {
    "Sign-flip, normal": flip(normal),
    "Sign-flip, normal, two-sided": flip(normal, "two_sided"),
    "Sign-flip, families as clusters": flip(family_means),
    "Sign-flip, maximum of 8 correlated layers": flip(layers),
    "Permutation, difference": permute(two_groups(normal)),
    "Permutation, difference, skewed": permute(two_groups(skewed)),
    "Permutation, within pairs that differ": permute(
        two_groups(lambda rng, n: rng.normal(size=n) + 3 * (np.arange(n) // 2)),
        blocks=lambda n: np.arange(n) // 2,
    ),
    "Permutation, AUC": permute(two_groups(normal, Auc)),
    "Permutation, AUC, families as clusters": permute(
        lambda rng, n: Auc(families(rng, n).ravel(), members(n) % 2), clusters=members
    ),
    "Permutation, Spearman, two-sided": permute(
        lambda rng, n: Spearman(*rng.normal(size=(2, n))), "two_sided"
    ),
    "Permutation, accuracy": permute(guesses(Accuracy)),
    "Permutation, macro-F1": permute(guesses(MacroF1)),
    "Circular shift, smooth curves, two-sided": shift,
    "McNemar": mcnemar,
    "*Null broken:* sign-flip, skewed, upper tail": flip(skewed),
    "*Null broken:* sign-flip, skewed, lower tail": flip(skewed, "less"),
    "*Null broken:* permutation, unequal variances": permute(unequal),
    "*Null broken:* sign-flip, family members as units": flip(
        lambda rng, n: families(rng, n).ravel()
    ),
}


def mean_interval(data, studentized=True):
    def interval(rng, n, stream):
        drawing = Scheme(n), LEVEL, RESAMPLES, stream
        return intervals.mean_bootstrap(data(rng, n), None, *drawing, studentized), 0

    return interval


def two_stages(rng, n, stream):
    drawing = Scheme(n * MEMBERS, members(n), stages=2), LEVEL, RESAMPLES, stream
    return intervals.mean_bootstrap(families(rng, n).ravel(), None, *drawing, True), 0


def difference_interval(data):
    def interval(rng, n, stream):
        groups = data(rng, n)
        drawing = Scheme(n, strata=groups.labels), LEVEL, RESAMPLES, stream
        return intervals.mean_bootstrap(groups.values, groups.labels, *drawing, True), 0

    return interval


def percentile(statistic, truth, strata=None):
    def interval(rng, n, stream):
        drawing = Scheme(n, strata=strata and strata(n)), LEVEL, RESAMPLES, stream
        return intervals.percentile_bootstrap(statistic(rng, n), *drawing), truth

    return interval


INTERVALS = {
    "Mean, studentized (default), normal": mean_interval(normal),
    "Mean, percentile, normal": mean_interval(normal, studentized=False),
    "Mean, studentized, skewed": mean_interval(skewed),
    "Mean, studentized, families as clusters": mean_interval(family_means),
    "Mean, studentized, two stages": two_stages,
    "Difference, studentized, normal": difference_interval(two_groups(normal)),
    "Difference, studentized, unequal variances": difference_interval(unequal),
    "Median, percentile, normal": percentile(lambda rng, n: Median(normal(rng, n)), 0),
    "AUC of 0.76, stratified percentile": percentile(
        lambda rng, n: Auc(normal(rng, n) + halves(n), halves(n)), ndtr(0.5**0.5), halves
    ),
    "Share of 0.8, Clopper-Pearson": lambda rng, n, _: (
        intervals.clopper_pearson(int(rng.binomial(n, 0.8)), n, LEVEL),
        0.8,
    ),
}


def rejects(tested):
    return tested.p <= ALPHA


def covers(found):
    """A limit that is null excludes nothing."""
    limits, truth = found
    return (limits.lower is None or limits.lower <= truth) and (
        limits.upper is None or truth <= limits.upper
    )


def rate(name, method, event, studies, n):
    rng = np.random.default_rng([n, *name.encode()])
    return np.mean([event(method(rng, n, Stream(name, n, study))) for study in range(studies)])


def structured(studies, n):
    """Through a frozen study, with one point of a curve for each simulated study. Two receivers
    see the same n donors, so the receivers' contrasts are dependent."""
    keys = {"study": list(range(studies)), "receiver": [0, 1], "donor": list(range(n))}
    table = {"id": "d", "kind": "table", "keys": keys}
    table["columns"] = dict.fromkeys(keys, "integer") | {"y": "number"}
    table["labels"] = {"donor": {str(donor): {"sign": donor % 2} for donor in range(n)}}
    endpoint = {"id": "e", "role": "secondary", "from": "d", "value": "y", "over": "study"}
    endpoint |= {
        "steps": [{"step": "contrast", "column": "sign", "high": 1, "low": 0, "by": ["receiver"]}],
        "unit": "receiver",
        "statistic": {"method": "mean"},
        "test": {"method": "structured", "relabel": "sign", "entity": "donor"}
        | {"alternative": "greater", "resamples": STRUCTURED_DRAWS},
    }
    protocol = {"kind": "protocol", "title": "Null", "hypothesis": "None.", "role": "exploratory"}
    protocol |= {"seed": n, "measurements": [table]}
    files = {
        "protocols/s.json": protocol | {"manifests": {"endpoints": ["manifests/s.json"]}},
        "manifests/s.json": {"kind": "endpoints", "items": [endpoint]},
    }
    rng = np.random.default_rng(n)
    y = rng.normal(size=(studies, 1, n)) + rng.normal(size=(studies, 2, n))
    rows = dict(zip(keys, np.indices(y.shape).reshape(3, -1), strict=True)) | {"y": y.ravel()}
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace.init(folder)
        for name, content in files.items():
            Path(folder, name).write_text(json.dumps(content | {"format": 1}))
        pl.DataFrame(rows).write_parquet(Path(folder, "rows.parquet"))
        workspace.freeze("s")
        workspace.attach("s", "d", Path(folder, "rows.parquet"))
        curve = workspace.analyze("s")["endpoints"]["e"]["curve"]
    return np.mean([point["p"] <= ALPHA for point in curve])


def impostors(workspace):
    """The example's frozen analysis, with each random direction in place of its own."""
    text = (workspace.root / "protocols/heat.frozen/0001.lock.json").read_text(encoding="utf-8")
    lock = Lock.model_validate_json(text)
    rows = sorted_by_key(workspace.rows("heat", "steering"), lock.tables["steering"])
    rows = rows.filter(pl.col("direction.control") == "random")
    results = []
    for name in rows["direction"].unique():
        label = pl.when(pl.col("direction") == name).then(pl.lit("own")).otherwise(pl.lit("random"))
        swapped = {"steering": rows.with_columns(label.alias("direction.control"))}
        results.append(judge(lock, swapped.__getitem__))
    header("With a random direction as the example's own", "Passes")
    verdicts = {
        name: [result["endpoints"][name]["verdict"] for result in results]
        for name in ("moves-the-answer", "beats-random")
    }
    for name, found in (verdicts | {"The study": [r["verdict"] for r in results]}).items():
        row(name, f"{found.count('pass')} of {len(found)} ({found.count('pass') / len(found):.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=5000)
    parser.add_argument("--example", type=Path, help="a workspace that holds the finished demo")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not given.example:
            Workspace.demo(Path(folder, "demo"))
        impostors(Workspace(given.example or Path(folder, "demo")))
    for title, methods, event in (("Interval", INTERVALS, covers), ("Test", TESTS, rejects)):
        print()
        header(title, *(f"{n} units" for n in SIZES))
        cells = {name: partial(rate, name, method, event) for name, method in methods.items()}
        if methods is TESTS:
            cells["Structured, shared donors"] = structured
        for name, cell in cells.items():
            row(name, *(f"{cell(given.studies, n):.1%}" for n in SIZES))


if __name__ == "__main__":
    main()
