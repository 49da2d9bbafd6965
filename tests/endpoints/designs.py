"""Designs whose soundness is known, as (table, endpoints) for a study with no model."""

from endpoints.kit import GREATER, SIGNIFICANT, contrast, endpoint, groups, step, table

FLIP = {"test": GREATER, "pass_if": SIGNIFICANT}


def above(bound, **interval):
    return {"interval": interval, "pass_if": {"lower": {"gt": bound}}}


def tested(method, **fields):
    return {"test": {"method": method, "alternative": "greater"} | fields, "pass_if": SIGNIFICANT}


def pairs_of(count):
    rows = [{"a": f"m{a}", "b": f"m{b}"} for a in range(count) for b in range(a + 1, count)]
    return {"columns": {"a": "string", "b": "string", "y": "number"}, "rows": rows}


ONE = table(u=20)
PAIRED = table(u=20, arm=2)
LAYERS = table(u=16, layer=5)
HITS = table({"y": "boolean"}, u=30)
RETEST = table({"y": "number", "before": "number"}, u=60)
DONORS = table(p=[f"p{n}" for n in range(12)], donor=[f"d{n}" for n in range(12)])
TEMPLATES = table(u=30, template=list("abcd"), arm=2)
MECHANISMS = table(a=[f"m{n}" for n in range(6)], b=[f"m{n}" for n in range(6)])
FAMILIES = table(labels={"u": lambda u: {"family": u // 5, "side": u // 10, "odd": u % 2}}, u=20)
SIDES = table(labels={"u": lambda u: {"side": u % 2, "mass": u * u}}, u=24)
RUNS = table(labels={"u": lambda u: {"run": u // 10, "side": u // 30}}, u=60)
DEPTHS = table(labels={"u": lambda u: {"side": u // 40, "deep": (u + 8) % 80 // 40}}, u=80)
SERIES = table({"y": "number", "before": "number"}, training_step=60)
DIFFERENCE = {"statistic": groups("difference", "side")}
TOGETHER = {"unit": "training_step", "statistic": {"method": "spearman", "column": "before"}}
CHANGE = step("arithmetic", op="subtract", right="before")
POSITIVE = step("threshold", gt=0)
SHARE, AUC = {"statistic": {"method": "share"}}, {"statistic": groups("auc", "side")}
AS_PAIRS = [
    step("where", match={"a": {"differs_from": "b"}}),
    step("pair", columns=["a", "b"], **{"as": "pair"}),
    step("mean", "pair"),
]
BY_TEMPLATE = contrast("arm", "u template")
WITHIN = {"interval": {"level": 0.9}, "pass_if": {"lower": {"gt": -0.2}, "upper": {"lt": 0.2}}}


def five(**fields):
    """Five tests, of which any may pass."""
    each = [
        endpoint(step("where", match={"layer": n}), id=f"e{n}", role="secondary", **FLIP)
        for n in range(5)
    ]
    names = [one["id"] for one in each]
    holm = [{"id": "f", "method": "holm", "endpoints": names}] if fields.get("holm") else []
    return {"items": each, "rules": [{"id": "e", "any": names}], "families": holm}


UNSOUND = {
    "a sign-flip of the best layer": (LAYERS, endpoint(step("max", "u"), **FLIP), "maximum"),
    "a limit of the best layer": (LAYERS, endpoint(step("max", "u"), **above(0)), "maximum"),
    "absolute values": (ONE, endpoint(step("arithmetic", op="abs"), **FLIP), "control"),
    "a sign-flip of 0/1 values": (HITS, endpoint(**FLIP), "score test"),
    "a sign-flip of rare hits": (ONE, endpoint(step("threshold", gt=3), **FLIP), "score test"),
    "a sign-flip of ratings": (table({"y": [1, 2, 3, 4, 5]}, u=12), endpoint(**FLIP), "control"),
    "a filter on the outcome": (
        ONE,
        endpoint(step("where", match={"value": {"gt": 0}}), **FLIP),
        "`where` on value",
    ),
    "a filter on a baseline that is subtracted": (
        RETEST,
        endpoint(step("where", match={"before": {"lt": 0}}), CHANGE, **FLIP),
        "`where` on before",
    ),
    "a filter on a proxy of the outcome": (
        RETEST,
        endpoint(step("where", match={"before": {"gt": 0}}), **FLIP),
        "columns that correlate",
    ),
    "prompt by donor cells": (DONORS, endpoint(unit=["p", "donor"], **FLIP), '["donor", "p"]'),
    "cells clustered one way": (
        DONORS,
        endpoint(unit=["p", "donor"], cluster="p", **FLIP),
        '["p", "donor"]',
    ),
    "item by template cells": (
        TEMPLATES,
        endpoint(BY_TEMPLATE, unit=["u", "template"], **FLIP),
        "within each template",
    ),
    "cells against a stated bound": (
        DONORS,
        endpoint(unit=["p", "donor"], **above(0.8)),
        "cluster",
    ),
    "cells in an equivalence test": (DONORS, endpoint(unit=["p", "donor"], **WITHIN), "cluster"),
    "listed pairs": (pairs_of(6), endpoint(unit=["a", "b"], **FLIP), "dependent_units"),
    "pairs made by a step": (MECHANISMS, endpoint(*AS_PAIRS, unit="pair", **FLIP), "in common"),
    "families that trade labels one by one": (
        FAMILIES,
        endpoint(**AUC, **tested("permutation", relabel="side")),
        "u.family",
    ),
    "an AUC of four families": (
        FAMILIES,
        endpoint(cluster="family", **AUC, **above(0.5)),
        "cannot be reached",
    ),
    "groups that are made of a few runs": (RUNS, endpoint(**DIFFERENCE, **tested("t")), "u.run"),
    "groups that lie at different depths": (
        DEPTHS,
        endpoint(**DIFFERENCE, **tested("permutation", relabel="side")),
        "permute `within` it",
    ),
    "two series of one run": (
        SERIES,
        endpoint(**TOGETHER, **tested("permutation", relabel="before")),
        "circular_shift",
    ),
    "any of five tests": (LAYERS, five(), "holm"),
    "a share that chance reaches": (
        table(u=60, arm=2),
        endpoint(contrast("arm", "u"), POSITIVE, **SHARE, **above(0.25)),
        "more than chance",
    ),
    "an AUC that chance reaches": (SIDES, endpoint(**AUC, **above(0.2)), "more than chance"),
    "a large p": (ONE, endpoint(test=GREATER, pass_if={"p": {"gt": 0.05}}), "bound both limits"),
    "a lax p": (ONE, endpoint(test=GREATER, pass_if={"p": {"le": 0.3}}), "p <= 0.05"),
}
"""With the words that the refusal must hold."""

SOUND = {
    "a paired contrast": (PAIRED, endpoint(contrast("arm", "u"), **FLIP)),
    "a paired limit": (PAIRED, endpoint(contrast("arm", "u"), **above(0))),
    "the best layer against the null's best": (
        LAYERS,
        endpoint(over="layer", **tested("sign_flip", maximum=True)),
    ),
    "the best layer less a control's best": (
        table(u=16, layer=5, arm=2),
        endpoint(step("max", "u arm"), contrast("arm", "u"), **FLIP),
    ),
    "a contrast of absolute values": (
        PAIRED,
        endpoint(step("arithmetic", op="abs"), contrast("arm", "u"), **FLIP),
    ),
    "a share against chance": (HITS, endpoint(**SHARE, **tested("score", null=0.25))),
    "a limit on a share": (HITS, endpoint(**SHARE, **above(0.25))),
    "a share of positive effects": (ONE, endpoint(POSITIVE, **SHARE, **above(0.5))),
    "hits less chance": (HITS, endpoint(step("arithmetic", op="subtract", right=0.5), **FLIP)),
    "ratings above their middle": (table({"y": [1, 2, 3, 4, 5]}, u=12), endpoint(**above(3))),
    "a change from a baseline": (RETEST, endpoint(CHANGE, **FLIP)),
    "a filter that both groups pass through": (
        table({"y": "number", "before": "number"}, {"u": lambda u: {"side": u % 2}}, u=60),
        endpoint(
            step("where", match={"before": {"gt": 0}}),
            statistic=groups("difference", "side"),
            **tested("permutation", relabel="side"),
        ),
    ),
    "cells clustered both ways": (
        DONORS,
        endpoint(unit=["p", "donor"], cluster=["p", "donor"], **FLIP),
    ),
    "items and templates as clusters": (
        TEMPLATES,
        endpoint(BY_TEMPLATE, unit=["u", "template"], cluster=["u", "template"], **above(0)),
    ),
    "items averaged over templates": (TEMPLATES, endpoint(contrast("arm", "u"), **FLIP)),
    "pairs clustered by their members": (
        pairs_of(6),
        endpoint(unit=["a", "b"], cluster=["a", "b"], **FLIP),
    ),
    "an AUC of twelve families": (
        table(labels={"u": lambda u: {"family": u // 3, "side": u // 18}}, u=36),
        endpoint(cluster="family", **AUC, **above(0.5)),
    ),
    "labels that move within families": (
        FAMILIES,
        endpoint(
            statistic=groups("difference", "odd"),
            **tested("permutation", relabel="odd", within=["family"]),
        ),
    ),
    "runs as clusters": (RUNS, endpoint(cluster="run", **DIFFERENCE, **tested("t"))),
    "labels that move within depths": (
        DEPTHS,
        endpoint(**DIFFERENCE, **tested("permutation", relabel="side", within=["deep"])),
    ),
    "a label that has nothing to do with the groups": (
        table(labels={"u": lambda u: {"side": u % 2, "topic": u * u % 7}}, u=40),
        endpoint(**DIFFERENCE, **tested("t")),
    ),
    "a label that only one group has": (
        table(labels={"u": lambda u: {"side": u % 2, "kind": u % 4 if u % 2 else 0}}, u=40),
        endpoint(**DIFFERENCE, **tested("t")),
    ),
    "two series, shifted": (SERIES, endpoint(**TOGETHER, **tested("circular_shift"))),
    "any of five tests in a family": (LAYERS, five(holm=True)),
    "an equivalence test": (PAIRED, endpoint(contrast("arm", "u"), **WITHIN)),
    "no worse than a margin": (PAIRED, endpoint(contrast("arm", "u"), **above(-0.1))),
    "a cap on an AUC": (SIDES, endpoint(**AUC, interval={}, pass_if={"upper": {"lt": 0.8}})),
    "a correlation of two measures": (
        RETEST,
        endpoint(
            statistic={"method": "spearman", "column": "before"},
            **tested("permutation", relabel="before"),
        ),
    ),
    "a ratio of means": (
        RETEST,
        endpoint(statistic={"method": "ratio", "column": "before"}, **above(0.5)),
    ),
    "a recovered share": (
        table({"y": "number", "before": "number", "full": "number"}, u=20),
        endpoint(
            step("arithmetic", op="subtract", left="full", right="before", **{"as": "gap"}),
            CHANGE,
            step("arithmetic", op="divide", right="gap"),
            **FLIP,
        ),
    ),
    "a difference of logarithms": (
        PAIRED,
        endpoint(step("arithmetic", op="log"), contrast("arm", "u"), **FLIP),
    ),
}
