"""An endpoint's intervals and tests."""

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.curve import Curve
from lawful_prereg.endpoints.sample import Sample
from lawful_prereg.endpoints.structured import shuffled_null, structured_null
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import inference
from lawful_prereg.spec.array_steps import Classifier, GraphSimilarity, Nearest, Retrieval, Split
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.stats import intervals, permutations, signs
from lawful_prereg.stats.arrays import per_group
from lawful_prereg.stats.statistics import Labelled, Mean
from lawful_prereg.stats.stream import Stream
from lawful_prereg.stats.tails import Tested, tail

_COARSE = ("share", "accuracy", "macro_f1", "fleiss_kappa", "median")
"""Statistics whose draws often tie by chance, so that their ties say nothing of the design."""


def interval_of(sample: Sample, spec: inference.Interval, stream: Stream) -> intervals.Limits:
    units = len(sample.sheet.frame)
    if spec.method == "clopper_pearson":
        hits = round(sample.statistic.estimate() * units)
        return intervals.clopper_pearson(hits, units, spec.level)
    strata, sides = sample.ids(spec.strata), sample.sides
    if sides is not None and sample.clusters is not None:
        sides = per_group(sides, sample.clusters)  # None where a cluster holds both groups.
    if sample.sides is not None and sides is not None:
        strata = 2 * strata + sample.sides
    scheme = intervals.Scheme(units, sample.clusters, strata, spec.stages)
    drawing = scheme, spec.level, spec.resamples, stream
    if sample.of_clusters:
        studentized = spec.method == "studentized"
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
        return [_test(test, endpoint, [curve.samples[p] for p in g], stream()) for g in groups]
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
    """Whether a step leaves values whose null is not centred on 0, as an AUC's is not."""
    uncentred = Retrieval | Classifier | Split | GraphSimilarity | Nearest
    return isinstance(endpoint.test, inference.Shuffle) or any(
        isinstance(step, uncentred) for step in endpoint.steps
    )


def _test(
    test: inference.Test, endpoint: Endpoint, samples: list[Sample], stream: Stream
) -> Tested:
    first = samples[0]
    shared = first.sheet.keys(endpoint.units)
    if isinstance(test, inference.Permutation):
        shared.append(first.sheet.column(test.relabel))
        if shared[-1] != first.sheet.column(getattr(endpoint.statistic, "column", "")):
            raise InvalidInput(
                "test.relabel must be the statistic's column; for a label that the steps read, "
                "use the structured test"
            )
    if not all(s.sheet.frame[c].equals(first.sheet.frame[c]) for s in samples for c in shared):
        raise InvalidInput("a maximum needs the same units and labels at every point of the curve")
    means = [s.statistic.values for s in samples if isinstance(s.statistic, Mean)]
    labelled = [s.statistic for s in samples if isinstance(s.statistic, Labelled)]
    match test:
        case inference.SignFlip():
            return signs.sign_flip(np.stack(means), test.alternative, test.resamples, stream)
        case inference.Permutation():
            blocks = first.for_statistic(first.ids(test.within), "test.within")
            clusters = None if first.of_clusters else first.clusters
            return permutations.permutation(
                labelled, test.alternative, test.resamples, stream, blocks, clusters
            )
        case inference.CircularShift():
            return permutations.circular_shift(labelled[0], test.alternative, test.reverse)
    if not np.isin(means[0], (-1, 0, 1)).all():
        raise InvalidInput("mcnemar needs each unit's contrast of two single 0/1 outcomes")
    gains, losses = int((means[0] > 0).sum()), int((means[0] < 0).sum())
    return signs.mcnemar(gains, losses, len(means[0]), test.alternative)
