"""One value for each unit, as a statistic that can be resampled."""

from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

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
    """One point's units, with the statistic on them and what says how they depend on each other."""

    sheet: Sheet
    """One row for each unit."""
    statistic: statistics.Statistic
    clusters: Ints | None
    """Each unit's cluster; None where the units are independent."""
    sides: Ints | None = None
    """Where two groups are compared, each unit's: 1 for high and 0 for low."""
    of_clusters: bool = False
    """Whether the statistic's units are the clusters' means."""
    members: Ints | None = None
    """With two cluster columns, [units, 2]: each unit's levels, in codes that the columns share.
    `clusters` are then the pairs of levels."""
    bounded: bool = False
    """Whether the statistic lies between `statistic.least` and 1."""

    @property
    def independent(self) -> int:
        """The number of independent things: units, clusters, or with two cluster columns the levels
        of the one that has fewer."""
        if self.members is not None:
            return min(len(np.unique(column)) for column in self.members.T)
        return len(self.sheet.frame) if self.clusters is None else int(self.clusters.max()) + 1

    def ids(self, names: list[str]) -> Ints:
        """Each unit's group number by some keys or labels."""
        return group_ids(self.sheet.frame, self.sheet.keys(names))

    def for_statistic(self, ids: Ints, what: str) -> Ints:
        """Turn a code for each unit into one for each cluster, if the statistic is computed on
        clusters. `what` names the code in the error for a cluster that has several."""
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
    """Set up an endpoint's statistic on unit values; nothing here is random.

    `sheet` has one row for each unit (and rater), in the order of the units. A mean, share or
    difference is taken of the clusters' means, so that each cluster weighs the same.
    """
    spec = endpoint.statistic
    if isinstance(spec, inference.Kappa):
        sheet, votes = _count_votes(sheet, endpoint.units)
    clusters, members = _clusters(sheet, endpoint.clusters)
    sample = partial(
        Sample, sheet, clusters=clusters, members=members, bounded=spec.method in LEAST
    )

    def cluster_means() -> Floats:
        values = sheet.numbers()
        return values if clusters is None else group_means(values, clusters)

    match spec.method:
        case "mean" | "share":
            if spec.method == "share" and not np.isin(sheet.numbers(), (0, 1)).all():
                raise InvalidInput(
                    "a share needs values that are 0 or 1: end with a threshold or indicator "
                    "step, or take a boolean column"
                )
            return sample(statistics.Mean(cluster_means()), of_clusters=True)
        case "median":
            return sample(statistics.Median(sheet.numbers()))
        case "difference":
            sides = _sides(sheet, spec)
            labels = _by_cluster(sides, clusters, spec.column)
            difference = statistics.Difference(cluster_means(), labels)
            return sample(difference, sides=sides, of_clusters=True)
        case "auc":
            sides = _sides(sheet, spec)
            return sample(statistics.Auc(sheet.numbers(), sides), sides=sides)
        case "spearman":
            column = sheet.column(spec.column)
            return sample(statistics.Spearman(sheet.numbers(), sheet.numbers(column)))
        case "ratio":
            column = sheet.column(spec.column)
            return sample(statistics.Ratio(sheet.numbers(), sheet.numbers(column)))
        case "accuracy":
            return sample(statistics.Accuracy(*_predicted_and_true(sheet, spec.column)))
        case "macro_f1":
            return sample(statistics.MacroF1(*_predicted_and_true(sheet, spec.column)))
        case "fleiss_kappa":
            return sample(statistics.FleissKappa(votes))
    assert_never(spec.method)


def _count_votes(sheet: Sheet, unit_columns: list[str]) -> tuple[Sheet, Ints]:
    """From a row for each unit and rater: a row for each unit, and [units, categories] votes."""
    units = group_ids(sheet.frame, sheet.keys(unit_columns))
    choices = codes(sheet.frame[VALUE])
    votes = np.zeros((units.max() + 1, choices.max() + 1), dtype=np.int64)
    np.add.at(votes, (units, choices), 1)
    return replace(sheet, frame=sheet.frame[first_rows(units)]), votes


def _clusters(sheet: Sheet, names: list[str]) -> tuple[Ints | None, Ints | None]:
    """Each unit's cluster, and with two cluster columns also its [units, 2] members. A level that
    occurs in both columns is one member. Either is None where it does not apply."""
    columns = [sheet.complete(column) for column in sheet.keys(names)]
    if len(columns) < len(names):
        raise InvalidInput(f"cluster names {columns[0].name} twice")
    if not columns:
        return None, None
    if len(columns) == 1:
        return codes(columns[0]), None
    frames = [column.to_frame("member") for column in columns]
    first, second = codes(pl.concat(frames, how="vertical_relaxed").to_series()).reshape(2, -1)
    return dense(first * (second.max() + 1) + second), np.column_stack([first, second])


def _sides(sheet: Sheet, spec: inference.TwoGroups) -> Ints:
    """1 for each unit of the high group and 0 for each of the low. Any other is an error."""
    series = sheet.frame[sheet.column(spec.column)]
    high, low = (among(series, listed(side)) for side in (spec.high, spec.low))
    others = series.filter(~(high | low))
    if len(others):
        raise InvalidInput(
            f"some units have {series.name} = {show(others[0])}, which is neither high nor low; "
            "name it in one of them, or leave it out with a where step"
        )
    return np.asarray(high.to_numpy(), dtype=np.int64)


def _predicted_and_true(sheet: Sheet, name: str) -> tuple[Ints, Ints]:
    """The value and the column `name`, in one set of class codes."""
    truth = sheet.complete(sheet.column(name))
    if truth.dtype != pl.String:
        truth = truth.cast(pl.Float64)
    require_comparable(sheet.frame[VALUE], truth)
    predicted, true = codes(pl.concat([sheet.frame[VALUE], truth])).reshape(2, -1)
    return predicted, true


def _by_cluster(ids: Ints, clusters: Ints | None, what: str) -> Ints:
    """Each cluster's code, from its units' codes `ids`, which must agree. With no clusters,
    `ids`."""
    if clusters is None:
        return ids
    shared = per_group(ids, clusters)
    if shared is None:
        raise InvalidInput(
            f"{what} varies within a cluster; take a contrast by the cluster, and then the mean"
        )
    return shared
