"""One value for each unit, as a statistic that can be resampled."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from lawful_prereg.endpoints.matching import among, require_comparable
from lawful_prereg.endpoints.sheet import VALUE, Sheet, codes, first_rows, group_ids
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.spec import inference
from lawful_prereg.spec.endpoints import LEAST, Endpoint
from lawful_prereg.spec.steps import listed
from lawful_prereg.stats import statistics
from lawful_prereg.stats.arrays import Floats, Ints, dense, group_means, per_group
from lawful_prereg.stats.dependence import Dependence, OneWay, TwoWay


@dataclass(frozen=True)
class Sample:
    sheet: Sheet
    """One row for each unit."""
    statistic: statistics.Statistic
    clusters: Ints | None
    sides: Ints | None = None
    """Of each unit, where two groups are compared."""
    of_clusters: bool = False
    """Whether the statistic's units are the clusters' means."""
    members: Ints | None = None
    """With two cluster columns, [units, 2]: each unit's levels, in codes that the columns share.
    `clusters` are then the pairs of levels."""
    bounded: bool = False
    """Whether the statistic lies between `statistic.least` and 1."""

    @property
    def independent(self) -> int:
        """The units, the clusters, or the levels of the cluster column that has fewer."""
        if self.members is not None:
            return min(len(np.unique(column)) for column in self.members.T)
        return len(self.sheet.frame) if self.clusters is None else int(self.clusters.max()) + 1

    def ids(self, names: list[str]) -> Ints:
        """The units' groups by some columns."""
        return group_ids(self.sheet.frame, self.sheet.keys(names))

    def for_statistic(self, ids: Ints, what: str) -> Ints:
        """Codes of the units, as codes of whatever the statistic is computed on."""
        return _by_cluster(ids, self.clusters, what) if self.of_clusters else ids

    def dependence(self, strata: list[str]) -> Dependence:
        """How the statistic's units depend on each other, for a method in closed form."""
        sides = None if self.sides is None else self.for_statistic(self.sides, "the group")
        if self.members is not None:
            columns = [self.for_statistic(column, "cluster") for column in self.members.T]
            return TwoWay(np.column_stack(columns), sides)
        clusters = self.clusters
        if clusters is None or self.of_clusters:
            clusters = np.arange(self.statistic.units)
        layers = self.for_statistic(self.ids(strata), "interval.strata") if strata else None
        return OneWay(clusters, sides, layers)


def draw_sample(sheet: Sheet, endpoint: Endpoint) -> Sample:
    """`sheet` has one row for each unit (and rater), in the order of the units."""
    spec, votes = endpoint.statistic, None
    if isinstance(spec, inference.Kappa):
        units, choices = (
            group_ids(sheet.frame, sheet.keys(endpoint.units)),
            codes(sheet.frame[VALUE]),
        )
        votes = np.zeros((units.max() + 1, choices.max() + 1), dtype=np.int64)
        np.add.at(votes, (units, choices), 1)
        sheet = replace(sheet, frame=sheet.frame[first_rows(units)])
    clusters, members = _clusters(sheet, endpoint.clusters)
    sample = partial(
        Sample, sheet, clusters=clusters, members=members, bounded=spec.method in LEAST
    )

    def pooled(values: Floats) -> Floats:
        return values if clusters is None else group_means(values, clusters)

    if votes is not None:
        return sample(statistics.FleissKappa(votes))
    if isinstance(spec, inference.TwoGroups):
        sides = _sides(sheet, spec)
        if spec.method == "auc":
            return sample(statistics.Auc(sheet.numbers(), sides), sides=sides)
        labels = _by_cluster(sides, clusters, spec.column)
        difference = statistics.Difference(pooled(sheet.numbers()), labels)
        return sample(difference, sides=sides, of_clusters=True)
    if isinstance(spec, inference.Against):
        return sample(_against(sheet, spec))
    values = sheet.numbers()
    if spec.method == "median":
        return sample(statistics.Median(values))
    if spec.method == "share" and not np.isin(values, (0, 1)).all():
        raise InvalidInput(
            "a share needs values that are 0 or 1: end with a threshold or indicator step, or "
            "take a boolean column"
        )
    return sample(statistics.Mean(pooled(values)), of_clusters=True)


def _clusters(sheet: Sheet, names: list[str]) -> tuple[Ints | None, Ints | None]:
    """`Sample.clusters` and `Sample.members`. Equal levels of two columns are one member."""
    columns = [sheet.complete(column) for column in sheet.keys(names)]
    if len(columns) < len(names):
        raise InvalidInput(f"cluster names {columns[0].name} twice")
    if len(columns) < 2:
        return codes(columns[0]) if columns else None, None
    frames = [column.to_frame("member") for column in columns]
    first, second = codes(pl.concat(frames, how="vertical_relaxed").to_series()).reshape(2, -1)
    return dense(first * (second.max() + 1) + second), np.column_stack([first, second])


def _sides(sheet: Sheet, spec: inference.TwoGroups) -> Ints:
    series = sheet.frame[sheet.column(spec.column)]
    high, low = (among(series, listed(side)) for side in (spec.high, spec.low))
    if len(others := series.filter(~(high | low))):
        raise InvalidInput(
            f"some units have {series.name} = {show(others[0])}, which is neither high nor low; "
            "name it in one of them, or leave it out with a where step"
        )
    return np.asarray(high.to_numpy(), dtype=np.int64)


def _against(sheet: Sheet, spec: inference.Against) -> statistics.Statistic:
    column = sheet.column(spec.column)
    if spec.method == "spearman":
        return statistics.Spearman(sheet.numbers(), sheet.numbers(column))
    if spec.method == "ratio":
        return statistics.Ratio(sheet.numbers(), sheet.numbers(column))
    truth = sheet.complete(column)
    truth = truth if truth.dtype == pl.String else truth.cast(pl.Float64)
    require_comparable(sheet.frame[VALUE], truth)
    predicted, true = codes(pl.concat([sheet.frame[VALUE], truth])).reshape(2, -1)
    return (statistics.Accuracy if spec.method == "accuracy" else statistics.MacroF1)(
        predicted, true
    )


def _by_cluster(ids: Ints, clusters: Ints | None, what: str) -> Ints:
    if clusters is None:
        return ids
    if (shared := per_group(ids, clusters)) is None:
        raise InvalidInput(
            f"{what} varies within a cluster; take a contrast by the cluster, and then the mean"
        )
    return shared
