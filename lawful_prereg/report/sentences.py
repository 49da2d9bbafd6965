"""Endpoints in plain sentences, generated from their definitions."""

from collections.abc import Mapping

from lawful_prereg.report import array_sentences, word_sentences
from lawful_prereg.spec import array_steps, inference, steps
from lawful_prereg.spec.conditions import Match, as_condition
from lawful_prereg.spec.endpoints import LEAST, Endpoint, Selection
from lawful_prereg.spec.prompts import as_text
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
    """With a lock's `methods`, also what their versions add to the definition."""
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
        maximum = f", on the maximum over {endpoint.over}" * endpoint.maximum
        parts.append(f"Use {_test(endpoint, test, revised)}{maximum}, {_SIDES[test.alternative]}.")
    return " ".join(parts)


def _closed_form(endpoint: Endpoint) -> str:
    return "score" if endpoint.statistic.method in (*LEAST, "median") else "t"


def _interval(endpoint: Endpoint, interval: inference.Interval, revised: set[str]) -> str:
    if interval.method == "clopper_pearson":
        return "Clopper-Pearson interval"
    strata = after("stratified by", interval.strata)
    closed = f"{_closed_form(endpoint)} interval"
    if interval.method in ("t", "score") or endpoint.two_way:
        return closed + strata
    bootstrap = (
        f"{' two-stage' * (interval.stages == 2)} bootstrap interval "
        f"({interval.resamples:,} resamples{',' * bool(strata)}{strata})"
    )
    if interval.method == "auto":
        enough = f"{inference.BOOTSTRAP_FROM} or more independent units in each group"
        return f"{closed} or, with {enough}, a studentized{bootstrap}"
    if "bootstrap" in revised and interval.method == "percentile":
        return f"percentile{bootstrap}, widened to the {closed}"
    if "bootstrap" in revised and endpoint.statistic.method == "share":
        return closed + strata
    return f"{interval.method}{bootstrap}"


def _test(endpoint: Endpoint, test: inference.Test, revised: set[str]) -> str:
    method: str = test.method
    if endpoint.two_way and method in ("sign_flip", "permutation"):
        method = _closed_form(endpoint)
    if method == "sign_flip":
        return f"{_TESTS[method]} of whether the values are symmetric about {endpoint.null:g}"
    if method in ("t", "bootstrap_t", "score"):
        return f"{_TESTS[method]} against {endpoint.null:g}"
    moved = f" of {test.relabel}" if hasattr(test, "relabel") else ""
    if isinstance(test, inference.Structured):
        followers = [f"{other.relabel} of {other.entity}" for other in test.also]
        moved += f" between the levels of {test.entity}{after('along with', followers)}"
    moved += f" before {test.before}" if hasattr(test, "before") else ""
    moved += after("within", getattr(test, "within", []))
    if method == "permutation" and method in revised and endpoint.statistic.method == "difference":
        moved += " (on Welch's t, unless a group has one unit)"
    return _TESTS[method] + moved


def describe_rule(endpoint: Endpoint) -> str:
    rules = [f"{_QUANTITIES.get(name, name)} {bounds}" for name, bounds in endpoint.pass_if.items()]
    everywhere = f" at every {endpoint.over}" * bool(endpoint.over and not endpoint.maximum)
    if not rules:
        return "It has no rule."
    passes = f"It passes if {' and '.join(rules)}{everywhere}."
    if (effect := endpoint.smallest_effect) is None:
        return passes
    (direction,) = endpoint.directions
    beyond = {"greater": "and above", "less": "and below", "two_sided": "in either direction"}
    where = f" at {'every' if endpoint.maximum else 'such a'} {endpoint.over}" * bool(endpoint.over)
    return (
        f"{passes} Where that does not hold, it fails if the interval rules out an effect of "
        f"{effect:g} {beyond[direction]}{where}, and is inconclusive otherwise."
    )


def describe_selection(selection: Selection) -> str:
    among = f" among those {selection.require}" if selection.require else ""
    ties = "nothing" if selection.ties == "none" else f"the {selection.ties}"
    best = "largest" if selection.best == "max" else "smallest"
    return (
        f"{describe_pipeline(selection)}. Choose the {selection.choose} with the "
        f"{best} value{among}; a tie chooses {ties}."
    )


def describe_pipeline(pipeline: steps.Pipeline) -> str:
    return "; ".join([f"Take {pipeline.value} from {pipeline.from_}", *map(_step, pipeline.steps)])


def describe_match(match: Match) -> str:
    parts = []
    for column, entry in match.items():
        condition = as_condition(entry)
        parts += [f"{column} {limit}" for limit in condition.spelt()]
        for words, levels in (("is", condition.in_), ("is not", condition.not_in)):
            parts += [f"{column} {words} {' or '.join(map(as_text, levels))}"] if levels else []
        for words, other in (
            ("equals", condition.same_as),
            ("differs from", condition.differs_from),
        ):
            parts += [f"{column} {words} {other}"] if other else []
    return " and ".join(parts)


def _sides(sides: steps.Sides, word: str) -> str:
    high, low = (" or ".join(map(as_text, steps.listed(s))) for s in (sides.high, sides.low))
    return f"{sides.column} = {high} {word} {sides.column} = {low}"


def _statistic(statistic: inference.Statistic) -> str:
    match statistic:
        case inference.TwoGroups():
            return f"{_STATISTICS[statistic.method]} of {_sides(statistic, 'against')}"
        case inference.Against():
            return f"{_STATISTICS[statistic.method]} {statistic.column}"
        case inference.Kappa():
            return f"Fleiss' kappa across {statistic.rater}"
    return f"the {statistic.method}"


def _step(step: steps.Step) -> str:
    by = after("for each", getattr(step, "by", []))
    match step:
        case steps.Where():
            return f"keep rows where {describe_match(step.match)}"
        case steps.Indicator():
            return f"set {step.as_} to 1 where {describe_match(step.match)} and to 0 elsewhere"
        case steps.Threshold():
            return f"count 1 where it is {step} and 0 elsewhere"
        case steps.Aggregate():
            return f"take the {step.step.replace('_', ' ')}{by}"
        case steps.Contrast():
            return f"take {_sides(step, 'minus')}{by}"
        case steps.Along():
            return f"take the {step.step} along {step.column}{by}"
        case steps.Multiply():
            factors = ", ".join(f"{level}: {k:g}" for level, k in (step.factors or {}).items())
            return f"multiply by {step.column}" + f" ({factors})" * bool(factors)
        case steps.Arithmetic():
            operands = ", ".join(as_text(v) for v in (step.left, step.right) if v is not None)
            return f"set {step.as_} to {step.op}({operands})"
        case steps.Calibrate():
            return (
                f"standardise by the median and MAD of rows where {describe_match(step.match)}{by}"
            )
        case steps.Pair():
            return f"call each unordered pair of {' and '.join(step.columns)} {step.as_}"
        case steps.Join():
            return f"join as {step.as_}{after('on', step.on)} ({describe_pipeline(step)})"
        case steps.Best():
            end = "highest" if step.best == "max" else "lowest"
            return (
                f"keep{after('for each', step.on)} the {step.choose} at which another value is "
                f"{end} ({describe_pipeline(step)})"
            )
        case steps.Project():
            return (
                f"project on the mean vector of {_sides(step, 'minus that of')}"
                f"{after('for each', step.on)} ({describe_pipeline(step)})"
            )
        case steps.Stack():
            others = (f"{name} ({describe_pipeline(p)})" for name, p in sorted(step.others.items()))
            return f"call these rows {step.as_} {step.name}, and add {', '.join(others)}"
    if isinstance(step, array_steps.ArrayStep):
        return array_sentences.describe(step, describe_match) + by
    return word_sentences.describe(step)
