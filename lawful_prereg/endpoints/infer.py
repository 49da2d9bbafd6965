"""An endpoint's intervals and tests."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.curve import Curve
from lawful_prereg.endpoints.sample import Sample
from lawful_prereg.endpoints.structured import shuffled_null, structured_null
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import inference
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.stats import METHODS, intervals, permutations, scores, signs, student
from lawful_prereg.stats.arrays import per_group, snapped
from lawful_prereg.stats.intervals import Limits
from lawful_prereg.stats.statistics import Labelled, Mean, Median
from lawful_prereg.stats.stream import Stream
from lawful_prereg.stats.tails import Alternative, Tested, tail

_COARSE = ("share", "accuracy", "macro_f1", "fleiss_kappa", "median")
"""Statistics whose draws often tie by chance, so that their ties say nothing of the design."""


def interval_of(
    sample: Sample, spec: inference.Interval, stream: Stream, methods: Mapping[str, int] = METHODS
) -> Limits:
    """The limits by the method that `Endpoint.with_defaults` wrote out, at a lock's versions."""
    if spec.method == "clopper_pearson":
        units = len(sample.sheet.frame)
        hits = round(sample.statistic.estimate() * units)
        return intervals.clopper_pearson(hits, units, spec.level)
    if spec.method in ("t", "score") or sample.members is not None:
        return _closed_form(sample, spec)
    if spec.method == "auto":
        return _auto(sample, spec, stream)
    if methods.get("bootstrap", 1) == 1:
        return _bootstrap(sample, spec, stream)
    if spec.method == "percentile":
        return _widened(_bootstrap(sample, spec, stream), _closed_form(sample, spec))
    # A share near 0 or 1 has many resamples with no variance, which leave its pivot unbounded.
    return _closed_form(sample, spec) if sample.bounded else _bootstrap(sample, spec, stream)


def _closed_form(sample: Sample, spec: inference.Interval) -> Limits:
    statistic, dependence = sample.statistic, sample.dependence(spec.strata)
    if isinstance(statistic, Median):
        return scores.median_interval(statistic, dependence, spec.level)
    method = scores.score_interval if sample.bounded else student.t_interval
    return method(statistic, dependence, spec.level)


def _auto(sample: Sample, spec: inference.Interval, stream: Stream) -> Limits:
    """Few units cannot show their skew, and give the bootstrap's pivot wild tails."""
    statistic = sample.statistic
    sizes = np.bincount(statistic.labels) if isinstance(statistic, Labelled) else [statistic.units]
    if min(sizes) >= inference.BOOTSTRAP_FROM:
        limits = _bootstrap(sample, spec, stream)
        if limits.lower is not None and limits.upper is not None:
            return limits
    return _closed_form(sample, spec)


def _widened(resampled: Limits, closed: Limits) -> Limits:
    """Percentile limits are too narrow with few clusters, and vanish where the data agree."""
    if closed.lower is None or closed.upper is None:
        return closed
    if resampled.lower is None or resampled.upper is None:
        return closed
    lower, upper = min(resampled.lower, closed.lower), max(resampled.upper, closed.upper)
    return replace(closed, lower=lower, upper=upper, undefined=resampled.undefined)


def _bootstrap(sample: Sample, spec: inference.Interval, stream: Stream) -> Limits:
    units = len(sample.sheet.frame)
    strata, sides = sample.ids(spec.strata), sample.sides
    if sides is not None and sample.clusters is not None:
        sides = per_group(sides, sample.clusters)  # None where a cluster holds both groups.
    if sample.sides is not None and sides is not None:
        strata = 2 * strata + sample.sides
    scheme = intervals.Scheme(units, sample.clusters, strata, spec.stages)
    drawing = scheme, spec.level, spec.resamples, stream
    if sample.of_clusters:
        studentized = spec.method != "percentile"
        return intervals.mean_bootstrap(sample.sheet.numbers(), sides, *drawing, studentized)
    return intervals.percentile_bootstrap(sample.statistic, *drawing)


def tests_of(
    endpoint: Endpoint, test: inference.Test, curve: Curve, context: Context, seed: int
) -> list[Tested]:
    """One result for each point of the curve, or one for its maximum."""
    everything = list(range(len(curve.samples)))
    groups = [everything] if endpoint.maximum else [[point] for point in everything]

    def stream() -> Stream:
        return Stream(seed, endpoint.id, "test")

    if isinstance(test, inference.Structured):
        null, exact = structured_null(endpoint, test, curve, context, stream())
    elif isinstance(test, inference.Shuffle):
        null, exact = shuffled_null(endpoint, test, curve, context, stream())
    else:
        tested = ([curve.samples[point] for point in group] for group in groups)
        return [_test(test, endpoint, samples, stream(), context) for samples in tested]
    statistics = [sample.statistic for sample in curve.samples]
    observed = np.array([statistic.estimate() for statistic in statistics])
    centre = (
        None if endpoint.statistic.method in ("share", "fleiss_kappa") else statistics[0].centre
    )
    scale = max(float(np.abs(null).max()), *(statistic.scale for statistic in statistics))
    centre = None if _chance_unknown(endpoint) else centre
    mirrored = False if endpoint.statistic.method in _COARSE else None
    return [
        tail(observed[g], null[g], test.alternative, exact, scale, centre, mirrored) for g in groups
    ]


def _chance_unknown(endpoint: Endpoint) -> bool:
    """Whether "no effect" may not be the statistic's usual value, as after an `auc` step."""
    shuffled = isinstance(endpoint.test, inference.Shuffle)
    return shuffled or not all(step.traits.centred for step in endpoint.steps)


def _test(
    test: inference.Test,
    endpoint: Endpoint,
    samples: list[Sample],
    stream: Stream,
    context: Context,
) -> Tested:
    first = samples[0]
    shared = first.sheet.keys(endpoint.units)
    if isinstance(test, inference.Permutation):
        shared.append(first.sheet.column(test.relabel))
        if shared[-1] != first.sheet.column(endpoint.statistic_column or ""):
            raise InvalidInput(
                "test.relabel must be the statistic's column; for a label that the steps read, "
                "use the structured test"
            )
    if not all(s.sheet.frame[c].equals(first.sheet.frame[c]) for s in samples for c in shared):
        raise InvalidInput("a maximum needs the same units and labels at every point of the curve")
    if endpoint.two_way or isinstance(test, inference.StudentT | inference.Score):
        return _closed_form_test(samples, endpoint.null or 0.0, test.alternative)
    means = [s.statistic.values for s in samples if isinstance(s.statistic, Mean)]
    labelled = [s.statistic for s in samples if isinstance(s.statistic, Labelled)]
    match test:
        case inference.SignFlip():
            centred = snapped(np.stack(means) - test.null, abs(test.null))
            exact_units = 20 if context.quick else signs.EXACT_UNITS
            flipped = signs.sign_flip(
                centred, test.alternative, test.resamples, stream, exact_units
            )
            return replace(flipped, null_mean=flipped.null_mean + test.null)
        case inference.BootstrapT():
            return student.bootstrap_t_test(
                Mean(means[0]), test.null, test.alternative, test.resamples, stream
            )
        case inference.Permutation():
            blocks = first.for_statistic(first.ids(test.within), "test.within")
            clusters = None if first.of_clusters else first.clusters
            studentized = context.methods.get("permutation", 1) > 1
            return permutations.permutation(
                labelled, test.alternative, test.resamples, stream, blocks, clusters, studentized
            )
        case inference.CircularShift():
            return permutations.circular_shift(labelled[0], test.alternative, test.reverse)
    if not np.isin(means[0], (-1, 0, 1)).all():
        raise InvalidInput("mcnemar needs each unit's contrast of two single 0/1 outcomes")
    gains, losses = int((means[0] > 0).sum()), int((means[0] < 0).sum())
    return signs.mcnemar(gains, losses, len(means[0]), test.alternative)


def _closed_form_test(samples: list[Sample], null: float, alternative: Alternative) -> Tested:
    """A t or score test. It also stands in for signing or relabelling under two cluster columns,
    since no such draw keeps both kinds of dependence. Several points pay Bonferroni's price."""
    method = scores.score_test if samples[0].bounded else student.t_test
    points = [method(s.statistic, s.dependence([]), null, alternative) for s in samples]
    best = int(np.argmin([point.p for point in points]))
    p, smallest = (min(len(points) * x, 1.0) for x in (points[best].p, points[best].smallest))
    return replace(points[best], p=p, smallest=smallest, best=best)
