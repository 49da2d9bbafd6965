"""From numbers to verdicts."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.evaluate import Evaluation, Point, evaluate, select, unit_values
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec.conditions import Bounds
from lawful_prereg.spec.endpoints import Endpoint, EndpointSet, Rule
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats.intervals import Limits
from lawful_prereg.stats.multiplicity import adjust
from lawful_prereg.text import Json

_NO_NUMBERS: Json = dict.fromkeys(("estimate", "lower", "upper", "p", "units"))
_ALL = ("fail", "void", "inconclusive", "descriptive", "pass")
_ANY = ("pass", "void", "inconclusive", "fail")
"""Where all parts must pass, or any may, the whole has the first of these that a part has."""


def judge(lock: Lock, load: Callable[[str], pl.DataFrame]) -> Json:
    """Every endpoint, rule and selection of a lock, and its verdict.

    What the data leaves undefined (a zero divisor, an emptied group) is `void`, with the cause.
    """
    spec = lock.endpoints
    done: dict[str, Evaluation] = {}
    selections: Json = {}
    errors: dict[str, str] = {}
    for item in spec.pipelines:
        context = Context.of(lock, load, item.id)
        try:
            if isinstance(item, Endpoint):
                done[item.id] = evaluate(item, context, lock.protocol.seed)
            else:
                selections[item.id] = select(item, context)
        except InvalidInput as error:
            errors[item.id] = str(error)
    adjust_families(spec, done)
    endpoints = {
        e.id: {"role": e.role}
        | (_result(e, done[e.id]) if e.id in done else _NO_NUMBERS | _void(errors[e.id]))
        for e in sorted(spec.items, key=lambda endpoint: endpoint.id)
    }
    selections |= {
        s.id: {"chosen": None, "error": errors[s.id]} for s in spec.selections if s.id in errors
    }
    verdicts = {name: result["verdict"] for name, result in endpoints.items()}
    valid = all(verdicts[e.id] == "pass" for e in spec.items if e.role == "validity")
    for rule in spec.rules:
        verdicts[rule.id] = _combine(rule, verdicts) if valid else "void"
    primaries = [verdicts[e.id] for e in spec.items if e.role == "primary"] or ["descriptive"]
    return {
        "verdict": _first(primaries, _ALL) if valid else "void",
        "endpoints": endpoints,
        "rules": {rule.id: verdicts[rule.id] for rule in spec.rules},
        "selections": dict(sorted(selections.items())),
    }


def adjust_families(spec: EndpointSet, done: dict[str, Evaluation], best: bool = False) -> None:
    """Set each point's adjusted p: of the p found or, with `best`, of the least attainable."""
    for family in spec.families:
        points = [point for name in family.endpoints if name in done for point in done[name].judged]
        p = [t.smallest if best else t.p for point in points if (t := point.tested)]
        lost = [1.0 for name in family.endpoints if name not in done]  # These still count.
        for point, adjusted in zip(points, adjust(np.array(p + lost), family.method), strict=False):
            point.p_adjusted = float(adjusted)


def _void(error: str) -> Json:
    return {"verdict": "void", "error": error}


def _first(verdicts: Iterable[str], precedence: tuple[str, ...]) -> str:
    return min(verdicts, key=precedence.index)


def _combine(rule: Rule, verdicts: dict[str, str]) -> str:
    order = _ALL if rule.all else _ANY
    return _first((verdicts[name] for name in rule.all or rule.any or ()), order)


def _result(endpoint: Endpoint, evaluation: Evaluation) -> Json:
    judged = [_numbers(endpoint, point) for point in evaluation.judged]
    result = dict(judged[0])
    if endpoint.over:
        if endpoint.maximum:
            result["best"] = evaluation.judged[0].level
            if result["verdict"] != "pass" and endpoint.pass_if:
                result["verdict"] = _unmet(endpoint, evaluation.points, evaluation.judged[0])
        else:  # The rule must hold at every point, so the largest p speaks for the curve.
            result = _NO_NUMBERS | {"units": min(point["units"] for point in judged)}
            result["p"] = max(point["p"] for point in judged) if endpoint.test else None
            result["verdict"] = _first((point["verdict"] for point in judged), _ALL)
        unjudged = endpoint.model_copy(update={"pass_if": {}}) if endpoint.maximum else endpoint
        result["curve"] = [{"at": p.level} | _numbers(unjudged, p) for p in evaluation.points]
    if evaluation.excluded:
        result["excluded_rows"] = evaluation.excluded
    return result | {
        "unit_values": unit_values(endpoint, evaluation.curve).to_dict(as_series=False)
    }


def _numbers(endpoint: Endpoint, point: Point) -> Json:
    numbers = _NO_NUMBERS | {"estimate": point.estimate, "units": point.units}
    if endpoint.clusters:
        numbers["clusters"] = point.independent
    if limits := point.limits:
        numbers |= {"lower": limits.lower, "upper": limits.upper, "degenerate": limits.degenerate}
        numbers["undefined_resamples"] = limits.undefined
    if tested := point.tested:
        numbers |= {"p": tested.p, "null_mean": tested.null_mean, "exact": tested.exact}
        numbers |= {"draws": tested.draws, "monte_carlo_error": tested.monte_carlo_error}
    if point.p_adjusted is not None:
        numbers["p_adjusted"] = point.p_adjusted
    if point.without is not None:
        numbers["leave_out"] = point.without
    judged = numbers | {"p": numbers.get("p_adjusted", numbers["p"])}
    met = all(bounds.holds(judged[name]) for name, bounds in endpoint.pass_if.items())
    verdict = "pass" if met else _unmet(endpoint, [point], point)
    return numbers | {"verdict": verdict if endpoint.pass_if else "descriptive"}


def _unmet(endpoint: Endpoint, points: list[Point], judged: Point) -> str:
    """The verdict on a rule that is not met: `inconclusive` while the interval of any of these
    points leaves room for the smallest effect."""
    if (effect := endpoint.smallest_effect) is None:
        return "fail"
    (direction,) = endpoint.directions
    floor, ceiling = (effect, math.inf) if direction == "less" else (-math.inf, effect)
    if direction == "two_sided" and judged.tested:
        null = judged.tested.null_mean if endpoint.null is None else endpoint.null
        floor, ceiling = sorted((effect, 2 * null - effect))

    def rules_out(limits: Limits | None) -> bool:
        if limits is None:
            return False
        above = floor == -math.inf or Bounds(gt=floor).holds(limits.lower)
        below = ceiling == math.inf or Bounds(lt=ceiling).holds(limits.upper)
        return above and below

    return "fail" if all(rules_out(point.limits) for point in points) else "inconclusive"
