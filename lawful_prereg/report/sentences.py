"""Endpoints in plain sentences, generated from their definitions."""

from collections.abc import Mapping
from typing import assert_never

from lawful_prereg.spec import inference
from lawful_prereg.spec.conditions import describe_match as describe_match
from lawful_prereg.spec.endpoints import LEAST, Endpoint, Selection
from lawful_prereg.spec.steps import describe_pipeline
from lawful_prereg.text import after

_STATISTICS = {
    "difference": "the difference of means",
    "ratio": "the ratio of its mean to the mean of",
    "auc": "the ROC AUC",
    "spearman": "Spearman's correlation with",
    "accuracy": "the accuracy against",
    "macro_f1": "the macro-F1 against",
}
_TESTS = {
    "sign_flip": "a sign-flip test",
    "t": "a t test",
    "bootstrap_t": "a bootstrap-t test",
    "score": "a score test",
    "permutation": "a permutation test",
    "structured": "a structured permutation test",
    "shuffle": "a test that shuffles the values",
    "circular_shift": "a circular-shift test",
    "mcnemar": "an exact McNemar test",
}
_SIDES = {"greater": "one-sided (greater)", "less": "one-sided (less)", "two_sided": "two-sided"}
_QUANTITIES = {"estimate": "the estimate", "lower": "the lower limit", "upper": "the upper limit"}


def describe_endpoint(endpoint: Endpoint, methods: Mapping[str, int] | None = None) -> str:
    """An endpoint's steps, statistic, interval and test, as sentences. `methods` are a lock's
    versions of the methods, which can change what an interval or test does."""
    revised = {name for name, version in (methods or {}).items() if version > 1}
    over = f", separately for each {endpoint.over}" if endpoint.over else ""
    cluster = f" (clustered by {' and '.join(endpoint.clusters)})" if endpoint.clusters else ""
    parts = [
        f"{describe_pipeline(endpoint)}.",
        f"With one value for each {' and '.join(endpoint.units)}{cluster}, report "
        f"{_statistic(endpoint.statistic)}{over}.",
    ]
    if interval := endpoint.interval:
        parts.append(f"Give a {100 * interval.level:g}% {_interval(endpoint, interval, revised)}.")
    if test := endpoint.test:
        maximum = f", on the maximum over {endpoint.over}" if endpoint.maximum else ""
        parts.append(f"Use {_test(endpoint, test, revised)}{maximum}, {_SIDES[test.alternative]}.")
    return " ".join(parts)


def _closed_form(endpoint: Endpoint) -> str:
    """The method that needs no resampling for this endpoint's statistic: "score" or "t"."""
    return "score" if endpoint.statistic.method in (*LEAST, "median") else "t"


def _interval(endpoint: Endpoint, interval: inference.Interval, revised: set[str]) -> str:
    """The interval in words. `revised` names the methods that are past their first version."""
    if interval.method == "clopper_pearson":
        return "Clopper-Pearson interval"
    strata = after("stratified by", interval.strata)
    closed = f"{_closed_form(endpoint)} interval"
    if interval.method in ("t", "score") or endpoint.two_way:
        return closed + strata
    stages = " two-stage" if interval.stages == 2 else ""
    resamples = f"{interval.resamples:,} resamples"
    settings = f"{resamples},{strata}" if strata else resamples
    bootstrap = f"{stages} bootstrap interval ({settings})"
    if interval.method == "auto":
        enough = f"{inference.BOOTSTRAP_FROM} or more independent units in each group"
        return f"{closed} or, with {enough}, a studentized{bootstrap}"
    if "bootstrap" in revised and interval.method == "percentile":
        return f"percentile{bootstrap}, widened to the {closed}"
    if "bootstrap" in revised and endpoint.statistic.method == "share":
        return closed + strata
    return f"{interval.method}{bootstrap}"


def _test(endpoint: Endpoint, test: inference.Test, revised: set[str]) -> str:
    """The test in words. `revised` names the methods that are past their first version."""
    method: str = test.method
    if endpoint.two_way and method in ("sign_flip", "permutation"):
        method = _closed_form(endpoint)
    if method == "sign_flip":
        return f"{_TESTS[method]} of whether the values are symmetric about {endpoint.null:g}"
    if method in ("t", "bootstrap_t", "score"):
        return f"{_TESTS[method]} against {endpoint.null:g}"
    moved = f" of {endpoint.relabelled}" if endpoint.relabelled else ""
    if isinstance(test, inference.Structured):
        followers = [f"{other.relabel} of {other.entity}" for other in test.also]
        moved += f" between the levels of {test.entity}{after('along with', followers)}"
    if isinstance(test, inference.Shuffle):
        moved += f" before {test.before}"
    moved += after("within", endpoint.blocks)
    if method == "permutation" and method in revised and endpoint.statistic.method == "difference":
        moved += " (on Welch's t, unless a group has one unit)"
    return _TESTS[method] + moved


def describe_rule(endpoint: Endpoint) -> str:
    """When an endpoint passes, fails and is inconclusive, as sentences."""
    rules = [f"{_QUANTITIES.get(name, name)} {bounds}" for name, bounds in endpoint.pass_if.items()]
    everywhere = f" at every {endpoint.over}" if endpoint.over and not endpoint.maximum else ""
    if not rules:
        return "It has no rule."
    passes = f"It passes if {' and '.join(rules)}{everywhere}."
    effect = endpoint.smallest_effect
    if effect is None:
        return passes
    (direction,) = endpoint.directions
    beyond = {"greater": "and above", "less": "and below", "two_sided": "in either direction"}
    points = "every" if endpoint.maximum else "such a"
    where = f" at {points} {endpoint.over}" if endpoint.over else ""
    return (
        f"{passes} Where that does not hold, it fails if the interval rules out an effect of "
        f"{effect:g} {beyond[direction]}{where}, and is inconclusive otherwise."
    )


def describe_selection(selection: Selection) -> str:
    """A selection's steps and its choice, as sentences."""
    among = f" among those {selection.require}" if selection.require else ""
    ties = "nothing" if selection.ties == "none" else f"the {selection.ties}"
    best = "largest" if selection.best == "max" else "smallest"
    return (
        f"{describe_pipeline(selection)}. Choose the {selection.choose} with the "
        f"{best} value{among}; a tie chooses {ties}."
    )


def _statistic(statistic: inference.Statistic) -> str:
    """A statistic in words, such as "the accuracy against family"."""
    match statistic:
        case inference.TwoGroups():
            return f"{_STATISTICS[statistic.method]} of {statistic.describe_sides('against')}"
        case inference.Against():
            return f"{_STATISTICS[statistic.method]} {statistic.column}"
        case inference.Kappa():
            return f"Fleiss' kappa across {statistic.rater}"
        case inference.Location():
            return f"the {statistic.method}"
    assert_never(statistic)
